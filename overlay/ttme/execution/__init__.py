"""Runs untrusted programs under resource limits, locally or on a Ray cluster."""
