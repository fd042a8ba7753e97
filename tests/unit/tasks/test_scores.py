from fractions import Fraction
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from ttme.tasks import scores
from ttme.tasks.catalog import PAPER_TASKS
from ttme.tasks.construction_file import read_construction

PUBLISHED_DIRECTORY = Path(__file__).parents[4] / "shared/constructions"


def build_heights_strategy(low, high):
    boundary_values = st.sampled_from([0.0, 5e-324, 1e-300, 2.0**-53, 1 - 2.0**-53, 1])
    return st.lists(st.floats(low, high) | boundary_values, min_size=1, max_size=8)


def compute_convolution(left, right):
    terms = [Fraction(0)] * (len(left) + len(right) - 1)
    for i, x in enumerate(left):
        for j, y in enumerate(right):
            terms[i + j] += Fraction(x) * Fraction(y)
    return terms


def compute_reference_peak_ratio(heights):
    return 2 * len(heights) * max(map(abs, compute_convolution(heights, heights))) / sum(map(Fraction, heights)) ** 2


def compute_reference_ac2_score(heights):
    terms, width = compute_convolution(heights, heights), Fraction(1, 2 * len(heights))
    segments = list(pairwise([0, *terms, 0]))
    squared = sum(width / 3 * (u * u + u * v + v * v) for u, v in segments)
    return squared / (sum(width * (u + v) / 2 for u, v in segments) * max(terms))


def compute_reference_erdos_score(h):
    h, n = list(map(Fraction, h)), len(h)
    half, total = Fraction(n, 2), sum(h)
    h = [x * half / total if total > half else 1 - (1 - x) * half / (n - total) for x in h]
    assert sum(h) == half and 0 <= min(h) <= max(h) <= 1
    return max(sum(h[i] * (1 - h[i + k]) for i in range(n) if 0 <= i + k < n) for k in range(1 - n, n)) / half


@given(build_heights_strategy(0, 1e308))
def test_ac1_and_ac2_are_correctly_rounded(heights):
    assume(any(heights))
    assert scores.ac1(heights) == float(compute_reference_peak_ratio(heights))
    assert scores.compute_ac2_score(heights) == float(compute_reference_ac2_score(heights))


@given(build_heights_strategy(-1e308, 1e308))
def test_ac3_is_correctly_rounded(heights):
    assume(sum(map(Fraction, heights)) and compute_reference_peak_ratio(heights) < 1e308)
    assert scores.compute_ac3_score(heights) == float(compute_reference_peak_ratio(heights))


@given(build_heights_strategy(0, 1), st.floats(-4e-7, 4e-7), st.randoms(use_true_random=False))
def test_erdos_scores_the_rescaled_heights(half, drift, random):
    h = [min(1, max(0, x + drift)) for x in half + [1 - x for x in half]]
    random.shuffle(h)
    assert scores.compute_erdos_score(h) == float(compute_reference_erdos_score(h))


def test_subnormal_height_breaks_rounding_tie():
    # Without the last height the score is 8 * top**2, whose 54 bits end in 1: exactly between two floats.
    top = (2**27 - 1) / 2**27
    above, below = ([top, 1 - top, 0.0, tiny] for tiny in (-5e-324, 5e-324))
    expected_above = float(compute_reference_peak_ratio(above))
    expected_below = float(compute_reference_peak_ratio(below))
    assert scores.compute_ac3_score(above) == expected_above > expected_below == scores.compute_ac3_score(below)


def test_long_input_with_wide_exponent_range_matches_fft():
    heights = np.random.default_rng(0).random(65_536)
    heights[::7], heights[3] = 1e-300, 5e-324
    peak = np.fft.irfft(np.fft.rfft(heights, 2 * heights.size) ** 2).max()
    assert scores.ac1(heights.tolist()) == pytest.approx(2 * heights.size * peak / heights.sum() ** 2, rel=1e-12)


def test_ac3_takes_the_absolute_value_before_the_maximum():
    heights = [2, 1, -1.5, 0, -1]
    assert scores.compute_ac3_score(heights) == float(compute_reference_peak_ratio(heights)) == 200


def test_low_height_sum_does_not_lower_erdos_score():
    assert scores.compute_erdos_score([0.5 - 4e-7] * 10) == scores.compute_erdos_score([0.5 + 4e-7] * 10) == 0.5


def test_hadamard_is_the_exact_determinant_over_the_bound():
    matrix = (np.ones((29, 29)) - 2 * np.eye(29)).tolist()
    assert scores.compute_hadamard_score(matrix) == 27 / (7**12 * 342)
    assert scores.compute_hadamard_score([[1] * 29] * 29) == 0


@pytest.mark.parametrize(
    ("task", "construction", "reason"),
    [
        ("ac1", [1, -5e-324], r"item \[1\].*negative"),
        ("ac2", [1, -1e-9], "negative"),
        ("ac1", [0, 0.0], "sum to 0"),
        ("ac2", [[1.0], [2.0]], "not a flat list"),
        ("ac3", 1.0, "not a flat list"),
        ("ac3", [1, -1], "sum to 0"),
        ("ac3", [1, -1, 1e-300], "overflows"),
        ("erdos", [0, 1 + 2**-52], "above 1"),
        ("erdos", [1, -1e-17], "negative"),
        ("erdos", [0.5, 0.499998], "not to n/2"),
        ("erdos", [0.5, 0.500002], "not to n/2"),
        ("hadamard", [[1] * 28] * 28, "needs 29 rows"),
        ("hadamard", [1] * 29, r"row \[0\]"),
        ("hadamard", [[1] * 28 + [0.999]] * 29, r"item \[0\]\[28\]"),
    ],
)
def test_invalid_construction_error_names_reason(task, construction, reason):
    with pytest.raises(ValueError, match=reason):
        PAPER_TASKS[task].compute_exact_score(construction)


def test_only_ac2_and_hadamard_are_maximized():
    assert [name for name, task in PAPER_TASKS.items() if task.maximize] == ["ac2", "hadamard"]


def test_hadamard_bound_reproduces_paper_and_record_scores():
    assert round(736926518386354028544 / scores.HADAMARD_BOUND, 10) == 0.5799382051
    assert Fraction(2**28 * 7**12 * 320, scores.HADAMARD_BOUND) == Fraction(320, 342)


@pytest.mark.skipif(not PUBLISHED_DIRECTORY.is_dir(), reason="the published constructions are not in ../shared")
@pytest.mark.parametrize(
    ("task", "name", "entry", "score"),
    [
        ("ac1", "ttt_ac1_sequence", None, 1.5028628983),
        ("ac2", "ttt_ac2_sequence", None, 0.9591797711),
        ("erdos", "ttt_erdos_sequence", None, 0.3808753232),
        ("ac2", "thetaevolve_ac2_data", "8B-w_RL@65", 0.9468970132),
        ("ac2", "thetaevolve_ac2_data", "AlphaEvolve-v1", 0.8962799442),
        ("ac3", "thetaevolve_ac3_data", "8B-w_RL@65", 1.4930012022),
        ("ac3", "thetaevolve_ac3_data", "Init", 3.1585504614),
        ("ac3", "alphaevolve_ac3_both_variants", "height_sequence_4", 1.4687620697),
        ("ac3", "alphaevolve_ac3_both_variants", "height_sequence_3", 4.3340465244),
        ("erdos", "hyra_erdos", None, 0.3808594224),
    ],
)
def test_published_constructions_reproduce_their_scores(task, name, entry, score):
    construction = read_construction(PUBLISHED_DIRECTORY / f"{name}.json", entry)
    assert round(PAPER_TASKS[task].compute_exact_score(construction), 10) == score
