"""Whole processes, timed side by side. `python -m benchmarks --help` lists the suites."""
