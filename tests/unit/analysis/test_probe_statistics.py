import numpy as np
import pytest
from scipy import stats

from ttme.analysis.statistics.significance import compute_sign_flip_p, estimate_mean, estimate_sample_size


@pytest.mark.parametrize("sample_size", [3, 9, 14, 40])
def test_sign_flip_p_value_matches_scipy(sample_size):
    differences = np.random.default_rng(sample_size).integers(-2, 5, sample_size) / 8
    expected = stats.permutation_test((differences,), np.sum, permutation_type="samples", n_resamples=2**14, rng=0)
    assert compute_sign_flip_p(differences) == pytest.approx(expected.pvalue, abs=1e-9 if sample_size < 15 else 0.005)


def test_constant_or_tiny_differences_produce_no_nan():
    assert (compute_sign_flip_p(np.zeros(9)), estimate_mean(np.zeros(9)).interval) == (1, None)
    assert compute_sign_flip_p(np.ones(2)) == 0.5
    assert estimate_mean(np.array([1e-200, 3e-200, 2e-200])).interval == pytest.approx(
        [-4.84e-201, 4.484e-200], rel=0.01, abs=0
    )
    assert 110 < estimate_sample_size(np.zeros(5), 8, 0.05) < 128


def test_sample_size_is_at_least_the_minimum_for_significance():
    parent_count = estimate_sample_size(np.zeros(3), 2048, 0.05)
    assert compute_sign_flip_p(np.ones(parent_count)) < 0.05 <= compute_sign_flip_p(np.ones(parent_count - 1))
