"""Benchmarks that measure TTME and its baseline in the same run. `python -m benchmarks` runs all of them."""
