"""Monte Carlo estimates of the false positive rate and the power of the significance tests."""

import numpy as np
import pytest

from benchmarks.probe_power import estimate_detection_rate, estimate_secondary_error_rate
from ttme.analysis.statistics.pairs import compare_pairs


def sample_scores(rng, seed_count, shift=0.0):
    """Return scores distributed like those of the Erdős task: equal to five decimals, and skewed."""
    return list(0.38093 + 1e-6 * (rng.exponential(size=seed_count) + shift))


def simulate_comparison(rng, seed_count, shift=0.0, *, maximize=False):
    scores = {"none": sample_scores(rng, seed_count), "ttme": sample_scores(rng, seed_count, shift)}
    return compare_pairs(scores, maximize)[0]


def test_false_positive_rate_is_about_5_percent():
    rng = np.random.default_rng(1)
    pairs = [simulate_comparison(rng, 5) for _ in range(1000)]
    assert 25 <= sum(pair.better is not None for pair in pairs) <= 60  # the expected rate is 12 / 252
    assert sum(pair.interval[0] < 0 < pair.interval[1] for pair in pairs) >= 935


def test_holm_correction_limits_family_wise_error_rate():
    rng = np.random.default_rng(2)
    tables = [compare_pairs({arm: sample_scores(rng, 5) for arm in "abc"}, False) for _ in range(200)]
    assert sum(any(pair.p < 0.05 for pair in table) for table in tables) > 15
    assert sum(any(pair.better for pair in table) for table in tables) <= 10


@pytest.mark.parametrize(("maximize", "expected_arm"), [(False, "ttme"), (True, "none")])
def test_simulated_effect_is_detected(maximize, expected_arm):
    rng = np.random.default_rng(3)
    pairs = [simulate_comparison(rng, 6, -3, maximize=maximize) for _ in range(40)]
    assert sum(pair.better == expected_arm for pair in pairs) >= 36


def test_probe_false_positive_rate_is_at_most_5_percent():
    assert estimate_detection_rate(0.10, parent_count=32, trial_count=400) <= 0.05
    assert estimate_secondary_error_rate(parent_count=12, trial_count=200) <= 0.05


def test_probe_detects_increase_of_five_percentage_points():
    assert estimate_detection_rate(0.15, trial_count=200) >= 0.9
