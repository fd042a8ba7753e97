"""Compare each pair of arms: the difference of means, its significance test, and a conclusion."""

from dataclasses import dataclass
from itertools import combinations, count
from statistics import mean
from sys import float_info

from ttme.analysis.statistics.significance import (
    MAX_EXACT_PARTITIONS,
    SIGNIFICANCE_LEVEL,
    apply_holm_correction,
    compute_min_p,
    compute_permutation_p,
    compute_welch_interval,
    count_partitions,
    normalize_scores,
)


@dataclass
class PairComparison:
    """The comparison of two arms. A statistic is None if the runs are not sufficient to compute it."""

    arm: str
    against: str
    seeds: list[int]
    difference: float | None = None
    interval: list[float] | None = None
    p: float | None = None
    exact: bool | None = None
    p_holm: float | None = None
    better: str | None = None
    verdict: str = ""


def compare_pairs(
    scores: dict[str, list[float | None]], maximize: bool, requirement: str = "valid candidate"
) -> list[PairComparison]:
    """Compare each arm in `scores` with those before it. The score of a run that has no `requirement` is None."""
    pairs = [_compare_pair(arm, against, scores) for against, arm in combinations(scores, 2)]
    # A pair with too few seeds to reach SIGNIFICANCE_LEVEL cannot be a false positive, so the correction excludes it.
    tested = [pair for pair in pairs if pair.p is not None and compute_min_p(*pair.seeds) < SIGNIFICANCE_LEVEL]
    for pair, p_holm in zip(tested, apply_holm_correction([pair.p or 0.0 for pair in tested]), strict=True):
        pair.p_holm = p_holm
        if p_holm < SIGNIFICANCE_LEVEL and pair.difference is not None:
            pair.better = pair.arm if (pair.difference > 0) == maximize else pair.against
    for pair in pairs:
        pair.verdict = _format_test_result(pair, len(pairs), len(tested), requirement)
    return pairs


def _compare_pair(arm: str, reference_arm: str, scores: dict[str, list[float | None]]) -> PairComparison:
    seeds = [len(scores[arm]), len(scores[reference_arm])]
    pair = PairComparison(arm, reference_arm, seeds)
    first, second = ([score for score in scores[name] if score is not None] for name in (arm, reference_arm))
    if [len(first), len(second)] != seeds:  # excluding a failed run would bias the comparison in its arm's favour
        return pair
    scale, first, second = normalize_scores(first, second)
    pair.difference = _clamp_to_finite((mean(first) - mean(second)) * scale)
    if min(seeds) >= 2:
        bounds = compute_welch_interval(first, second)
        pair.interval = bounds and [_clamp_to_finite(bound * scale) for bound in bounds]
        pair.p = compute_permutation_p(first, second)
        pair.exact = count_partitions(*seeds) <= MAX_EXACT_PARTITIONS
    return pair


def _clamp_to_finite(value: float) -> float:
    return max(min(value, float_info.max), -float_info.max)


def _format_test_result(pair: PairComparison, pair_count: int, tested_count: int, requirement: str) -> str:
    if pair.difference is None:
        return f"Not tested: a run has no {requirement} within this budget."
    if pair.difference == 0 and pair.p == 1 and pair.interval is None:
        return "A tie: every run has the same score."
    if pair.better:
        return f"The arm {pair.better} is better."
    min_seeds = next(seeds for seeds in count(2) if compute_min_p(seeds, seeds) * pair_count < SIGNIFICANCE_LEVEL)
    if pair.p is None or compute_min_p(*pair.seeds) >= SIGNIFICANCE_LEVEL:
        first, second = pair.seeds
        reason = "one seed shows no spread" if pair.p is None else f"no result could give p < {SIGNIFICANCE_LEVEL}"
        return f"Too few seeds to tell: with {first} against {second}, {reason}. Run {min_seeds} or more an arm."
    if compute_min_p(*pair.seeds) * tested_count >= SIGNIFICANCE_LEVEL:
        return f"Too few seeds to tell among {tested_count} pairs. Run {min_seeds} or more an arm."
    if pair.p < SIGNIFICANCE_LEVEL:
        return f"No difference shown once the {tested_count} pairs are allowed for."
    return "No difference shown; one may still exist."
