"""Comparisons of runs, as data and as tables."""
