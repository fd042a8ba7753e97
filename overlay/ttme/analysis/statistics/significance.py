"""Significance tests and intervals: between arms, with one final score per seed, and within a probe, by parent."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, comb, frexp, isclose, sqrt
from warnings import catch_warnings

import numpy as np
from scipy import stats

from ttme.analysis.cost.flops import FloatArray
from ttme.store.probe import MIN_PARENT_COUNT

SIGNIFICANCE_LEVEL = 0.05
MAX_EXACT_PARTITIONS = 50_000  # partitions of the seeds into two arms; 9 against 9 has 48,620
RELATIVE_TOLERANCE = 1e-15  # a relative difference up to this is rounding error
RESAMPLE_COUNT = 20_000  # the sign-flip test is exact for up to 14 non-zero differences
STATISTICAL_POWER = 0.9


def normalize_scores(first: Sequence[float], second: Sequence[float]) -> tuple[float, list[float], list[float]]:
    """Return a scale, and `first` and `second` divided by it so that their squares neither underflow nor overflow."""
    scale = 2.0 ** (frexp(max(map(abs, [*first, *second])))[1] - 1)
    canonical: dict[float, float] = {}  # maps the scores that are within RELATIVE_TOLERANCE to one value
    for score in sorted({*first, *second}):
        matches = (other for other in canonical.values() if isclose(other, score, rel_tol=RELATIVE_TOLERANCE))
        canonical[score] = next(matches, score)
    return scale, [canonical[score] / scale for score in first], [canonical[score] / scale for score in second]


def count_partitions(first_count: int, second_count: int) -> int:
    return comb(first_count + second_count, first_count)


def compute_min_p(first_count: int, second_count: int) -> float:
    """Return the smallest possible two-sided p-value, at which all scores of one arm exceed those of the other."""
    return min(1, 2 / count_partitions(first_count, second_count))


def compute_permutation_p(first: Sequence[float], second: Sequence[float]) -> float:
    """Return the two-sided p-value: exact up to MAX_EXACT_PARTITIONS partitions, else from that many seeded samples."""
    # The first arm's sum orders the partitions as the difference of means does. Measured from the lowest
    # score it has no cancellation error, so SciPy detects ties among scores that agree to many decimals.
    lowest = min(*first, *second)
    result = stats.permutation_test(
        (np.subtract(first, lowest), np.subtract(second, lowest)),
        lambda sample, _, axis: sample.sum(axis=axis),
        vectorized=True,
        n_resamples=MAX_EXACT_PARTITIONS,
        rng=0,
    )
    return float(result.pvalue)


def compute_welch_interval(first: Sequence[float], second: Sequence[float]) -> list[float] | None:
    """Return Welch's interval for the difference of means, or None if both `first` and `second` are constant."""
    arms = [np.subtract(arm, first[0]) for arm in (first, second)]
    if not any(np.ptp(arm) for arm in arms):
        return None
    with catch_warnings(action="ignore", category=RuntimeWarning):  # SciPy warns if one arm is constant
        bounds = stats.ttest_ind(*arms, equal_var=False).confidence_interval(1 - SIGNIFICANCE_LEVEL)
    return [float(bound) for bound in bounds]


def apply_holm_correction(p_values: Sequence[float]) -> list[float]:
    """Return `p_values` adjusted to control the family-wise error rate."""
    order = np.argsort(p_values)
    adjusted = np.maximum.accumulate(np.sort(p_values) * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1)[np.argsort(order)].tolist()


@dataclass(frozen=True)
class MeanEstimate:
    """A mean over parents and its 95% confidence interval, which is None if all values are equal."""

    mean: float
    interval: list[float] | None


def estimate_mean(values: FloatArray, lower_bound: float = -np.inf, upper_bound: float = np.inf) -> MeanEstimate:
    mean = float(values.mean())
    if not np.ptp(values):
        return MeanEstimate(mean, None)
    scale = np.abs(values).max()  # so that squares neither underflow nor overflow
    bounds = np.multiply(stats.ttest_1samp(values / scale, 0).confidence_interval(1 - SIGNIFICANCE_LEVEL), scale)
    return MeanEstimate(mean, np.clip(bounds, lower_bound, upper_bound).tolist())


def compute_sign_flip_p(differences: FloatArray) -> float:
    """Return the two-sided p-value under the null hypothesis that each difference is equally likely to be negated."""
    nonzero = differences[differences != 0]
    if len(nonzero) < 2:
        return 1.0
    scaled = nonzero / np.abs(nonzero).max()
    if 2 ** len(scaled) <= RESAMPLE_COUNT:
        flips = np.arange(2 ** len(scaled))[:, None] >> np.arange(len(scaled)) & 1
    else:  # SciPy's permutation_test draws these one at a time, and takes 100 times as long
        flips = np.random.default_rng(0).integers(0, 2, (RESAMPLE_COUNT, len(scaled)), dtype=np.int8)
        flips[0] = 0  # the observed signs count as one sample
    sums = scaled.sum() - 2 * (flips @ scaled)
    return float(np.mean(np.abs(sums) >= abs(scaled.sum()) - 1e-9))


def estimate_sample_size(differences: FloatArray, candidate_count: int, effect_size: float) -> int:
    """Return the number of parents needed to detect a rate difference of `effect_size` with STATISTICAL_POWER."""
    min_sd = sqrt((0.1 * 0.9 + 0.15 * 0.85) / candidate_count)  # a small sample can underestimate the deviation
    sd = float(differences.std(ddof=1)) if len(differences) > 1 else 0.0
    sd = sd if sd and len(differences) >= 30 else max(sd, min_sd)
    z_sum = stats.norm.ppf(1 - SIGNIFICANCE_LEVEL / 2) + stats.norm.ppf(STATISTICAL_POWER)
    return max(ceil((z_sum * sd / effect_size) ** 2) + 2, MIN_PARENT_COUNT)
