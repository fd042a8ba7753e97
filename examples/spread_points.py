"""A task file: 12 charges on a sphere, with the least energy. Every result has a score, so a small model gets on."""

import numpy as np

DESCRIPTION = """
Place 12 points on the unit sphere so that they repel each other as little as possible.
A construction is a list of 12 rows [x, y, z]. Each row is scaled to length 1, and must not be all zeros.
The score is the sum, over all pairs of points, of 1 / distance.
"""
MAXIMIZE = False
SEED_PROGRAM = """
def solve(previous):
    best = np.random.normal(size=(12, 3))
    for attempt in range(20):
        trial = np.random.normal(size=(12, 3))
        if score(trial) < score(best):
            best = trial
    return best
"""


def score(construction):
    points = np.asarray(construction, dtype=float)
    if points.shape != (12, 3):
        raise ValueError(f"expected 12 rows of [x, y, z], got shape {points.shape}")
    lengths = np.linalg.norm(points, axis=1, keepdims=True)
    if not ((lengths > 1e-100) & (lengths < 1e100)).all():
        raise ValueError("a row is all zeros, or too large")
    points = points / lengths
    first, second = np.triu_indices(12, 1)
    distances = np.linalg.norm(points[first] - points[second], axis=1)
    if not distances.all():
        raise ValueError("two points are in the same place")
    return (1 / distances).sum()
