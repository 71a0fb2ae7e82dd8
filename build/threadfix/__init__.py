"""Turn the patches of the fork into wheels, patched environments and a pull request."""

__version__ = "1.0.0"
