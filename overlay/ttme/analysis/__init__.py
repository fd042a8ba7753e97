"""Summaries, costs, statistics and reports of run directories. This package never writes to a store."""
