"""Benchmarks: `python -m bench detection | latency | monitoring`."""
