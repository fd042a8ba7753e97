"""Test-Time Memory Evolution: two text memories instead of an RL update."""
