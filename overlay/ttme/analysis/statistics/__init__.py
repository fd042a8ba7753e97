"""Significance tests for comparisons and probes."""
