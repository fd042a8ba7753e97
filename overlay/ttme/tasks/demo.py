"""The demo: the third autocorrelation inequality on a short step function. It is an ordinary task file."""

import numpy as np

DESCRIPTION = """
Find 50 real heights whose autoconvolution has a low peak.
The score is 2 * 50 * max(abs(np.convolve(h, h))) / sum(h) ** 2. Heights may be negative.
"""
MAXIMIZE = False
SEED_PROGRAM = """
def solve(previous):
    best = np.ones(50)
    for step in range(100):
        trial = best + np.random.normal(0, 0.01, 50)
        if score(trial) < score(best):
            best = trial
    return best
"""


def score(construction: list[float]) -> float:
    heights = np.asarray(construction, dtype=float)
    if heights.shape != (50,):
        raise ValueError(f"expected 50 heights, got shape {heights.shape}")
    if not 1e-6 < abs(heights.sum()) < 1e12:
        raise ValueError("the sum of the heights must be between 1e-6 and 1e12 in size")
    return float(100 * np.abs(np.convolve(heights, heights)).max() / heights.sum() ** 2)
