"""Runs and scores the programs of user-defined tasks."""
