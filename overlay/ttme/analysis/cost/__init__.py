"""Measured and estimated costs in tokens, FLOPs and time."""
