"""A task file: 26 circles in the unit square, with the largest sum of radii."""

import numpy as np

DESCRIPTION = """
Pack 26 circles in the unit square, with no overlap, so that the sum of their radii is as large as possible.
A construction is a list of 26 rows [x, y, radius].
"""
MAXIMIZE = True
SEED_PROGRAM = """
def solve(previous):
    radius = 0.07
    return [[(i % 6 + 0.5) / 6, (i // 6 + 0.5) / 5, radius] for i in range(26)]
"""


def score(construction):
    circles = np.asarray(construction, dtype=float)
    if circles.shape != (26, 3):
        raise ValueError(f"expected 26 rows of [x, y, radius], got shape {circles.shape}")
    centres, radii = circles[:, :2], circles[:, 2]
    if (radii < 0).any() or (np.minimum(centres, 1 - centres).min(axis=1) < radii).any():
        raise ValueError("a circle leaves the square, or has a negative radius")
    i, j = np.triu_indices(26, 1)
    if (np.linalg.norm(centres[i] - centres[j], axis=1) < radii[i] + radii[j]).any():
        raise ValueError("two circles overlap")
    return radii.sum()
