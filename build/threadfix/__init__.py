"""Turn the patches of the fork into wheels, patched environments and a pull request."""

__version__ = "2.0.0"
