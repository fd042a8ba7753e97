"""Analysis of a probe's results."""
