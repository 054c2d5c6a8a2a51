"""This package measures accuracy, speed and memory. Run `python -m benchmarks --help` in a clone."""
