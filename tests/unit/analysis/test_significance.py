from fractions import Fraction
from itertools import combinations

import numpy as np
import pytest
from scipy import stats

from ttme.analysis.statistics.pairs import compare_pairs
from ttme.analysis.statistics.significance import apply_holm_correction, compute_permutation_p, compute_welch_interval


def test_p_value_matches_exact_enumeration_with_ties():
    rng = np.random.default_rng(4)
    for _ in range(30):
        scores = list(0.38093 + 1e-9 * rng.choice([0, 1, 10.5], size=9))
        sums = [sum(subset) for subset in combinations(map(Fraction, scores), 4)]
        tail = min(sum(total <= sums[0] for total in sums), sum(total >= sums[0] for total in sums))
        assert compute_permutation_p(scores[:4], scores[4:]) == pytest.approx(min(1, 2 * tail / len(sums)))


def test_welch_interval_matches_scipy():
    first, second = [1.0, 2.5, 4.0], [0.1, 0.3, 0.2, 0.9]
    expected = stats.ttest_ind(first, second, equal_var=False).confidence_interval()
    assert compute_welch_interval(first, second) == pytest.approx(list(expected))
    assert compute_welch_interval([0.1] * 3, [0.2] * 3) is None


def test_holm_correction_adjusts_p_values():
    assert apply_holm_correction([0.04, 0.01, 0.03, 0.9]) == pytest.approx([0.09, 0.04, 0.09, 0.9])


@pytest.mark.parametrize(
    ("scores", "message"),
    [
        ({"a": [1], "b": [2]}, "one seed shows no spread. Run 4 or more"),
        ({"a": [1, 2, 3], "b": [7, 8, 9]}, "with 3 against 3, no result could give p < 0.05"),
        ({"a": [1, 2, 3, 4], "b": [5, 6, 7, 8], "c": [9, 10, 11, 12]}, "among 3 pairs. Run 5 or more"),
        ({"a": [1, 2, 3, 4, None], "b": [5, 6, 7, 8, 9]}, "Not tested: a run has no valid candidate"),
        ({"a": [1] * 5, "b": [1] * 5}, "A tie"),
    ],
)
def test_inconclusive_comparison_states_reason(scores, message):
    pair = compare_pairs(scores, True)[0]
    assert message in pair.verdict
    assert pair.better is None


def test_sampled_permutation_test_is_deterministic():
    scores = {"a": list(range(10)), "b": list(range(4, 14))}
    [pair] = compare_pairs(scores, True)
    assert (pair.exact, pair.better) == (False, "b")
    assert compare_pairs(scores, True) == [pair]


def test_scores_that_differ_by_one_ulp_are_a_tie():
    (pair,) = compare_pairs({"none": [0.3] * 5, "ttme": [0.1 + 0.2] * 5}, maximize=True)
    assert (pair.difference, pair.p, pair.better) == (0, 1, None) and "tie" in pair.verdict


@pytest.mark.parametrize("scale", [1e-200, 1e300])
def test_comparison_is_scale_invariant(scale):
    scores = {"none": [1, 2, 3, 4, 5], "ttme": [6, 7, 8, 9, 11]}
    (unscaled,) = compare_pairs(scores, maximize=True)
    (scaled,) = compare_pairs({arm: [x * scale for x in values] for arm, values in scores.items()}, maximize=True)
    assert (scaled.p, scaled.better) == (unscaled.p, "ttme")
    assert [bound / scale for bound in scaled.interval] == pytest.approx(unscaled.interval)
