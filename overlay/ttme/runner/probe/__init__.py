"""Measures the effect of a memory on the parents of one run."""
