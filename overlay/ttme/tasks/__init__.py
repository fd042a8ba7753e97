"""Exact scores, construction files, task files and task directories."""
