"""Run tests and benchmarks on a stock and a patched torch, side by side."""
