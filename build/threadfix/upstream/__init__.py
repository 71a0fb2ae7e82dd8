"""Prepare the series as a pull request to PyTorch."""
