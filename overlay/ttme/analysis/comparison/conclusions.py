"""Summarize a comparison in a few sentences: the best arm, its margin, its significance and its cost."""

from collections.abc import Mapping

from ttme.analysis.comparison.cells import format_budget
from ttme.analysis.comparison.results import ExperimentResult, ScoreStatistics
from ttme.analysis.statistics.pairs import PairComparison
from ttme.utils import units
from ttme.utils.text import format_count


def format_conclusion(result: ExperimentResult) -> list[str]:
    """Return one paragraph for each view of `result`."""
    arms = result.equal_candidates.arms
    if all(arm.mean is None for arm in arms.values()):
        return ["No run has a score yet."]
    holdout_arms = result.equal_candidates.holdout_arms
    if len(arms) == 1:
        ((name, arm),) = arms.items()
        cost = f"A run took {_format_run_cost(result, name)}.{' It is unfinished.' * result.unfinished}"
        holdout = f" Its held-out score is {_format_mean(arm.holdout)}." if arm.holdout else ""
        return [f"{name} reached {_format_mean(arm)}.{holdout} {cost}"]
    paragraphs = [f"At equal candidates, {_format_lead(result, arms, result.equal_candidates.pairs)}"]
    if result.unfinished:
        paragraphs[0] += " Some runs are unfinished, so all are cut to the shortest."
    if holdout_arms:
        lead = _format_lead(result, holdout_arms, result.equal_candidates.holdout_pairs)
        paragraphs.append(f"On the holdout, {lead}")
    if compute := result.equal_compute:
        lead = _format_lead(result, compute.arms, compute.pairs)
        paragraphs.append(f"At equal compute ({format_budget(compute)} a run), {lead}")
    else:
        paragraphs.append("There is no comparison at equal compute: an arm trains, and the model's FLOPs are unknown.")
    leader, reference = _choose_pair(result, arms)
    costs = f"{_format_run_cost(result, leader)}, against {_format_run_cost(result, reference)} for {reference}"
    return [*paragraphs, f"At equal candidates, a run of {leader} took {costs}."]


def _choose_pair(result: ExperimentResult, arms: Mapping[str, ScoreStatistics]) -> tuple[str, str]:
    """Return the arm with the best mean, and the baseline. If the baseline is the best, return the second best."""
    means = {name: arm.mean for name, arm in arms.items() if arm.mean is not None}
    ranking = sorted(means, key=means.__getitem__, reverse=result.maximize)
    leader, *others = [*ranking, *(name for name in arms if name not in means)]
    return leader, result.baseline if result.baseline in ranking[1:] else others[0]


def _format_lead(result: ExperimentResult, arms: Mapping[str, ScoreStatistics], pairs: list[PairComparison]) -> str:
    leader, reference = _choose_pair(result, arms)
    pair = next(pair for pair in pairs if {pair.arm, pair.against} == {leader, reference})
    if pair.difference is None:  # a mean without the runs that have no score would favour their arm
        counts = [
            f"{name} has a score in {arms[name].seeds_with_score} of {format_count(arms[name].seeds, 'run')}"
            for name in (leader, reference)
        ]
        return f"no arm can be said to lead: {', and '.join(counts)}."
    score = _format_mean(arms[leader])
    if pair.difference == 0:
        return f"{leader} and {reference} tie at {score}."
    if pair.better:
        significance = f"That is unlikely to be chance (p = {pair.p_holm:.2g})."
    else:
        reason = pair.verdict.partition(". ")[0].rstrip(".")
        significance = f"That could be chance: {reason[0].lower()}{reason[1:]}."
    tied = [name for name, arm in arms.items() if name != leader and arm.mean == arms[leader].mean]
    tie = f" It ties with {', '.join(tied)}." if tied else ""
    return f"{leader} leads {reference} by {abs(pair.difference):.3g}, at {score}. {significance}{tie}"


def _format_mean(scores: ScoreStatistics) -> str:
    if scores.mean is None:
        return "missing"
    if scores.seeds_with_score < scores.seeds:
        return f"{scores.mean:.6g}, the mean of the {scores.seeds_with_score} of {scores.seeds} seeds that have a score"
    return f"{scores.mean:.6g}" + (f", the mean of {scores.seeds} seeds" if scores.seeds > 1 else "")


def _format_run_cost(result: ExperimentResult, arm: str) -> str:
    """Format the cost in the unit of the compute chart, and the time."""
    total = result.cost[arm]["total"]
    tokens = units.format_quantity(total.tokens)
    compute = units.format_flops(total.flops) if total.flops else f"{tokens} tokens"
    if total.cached_tokens and not total.flops:
        compute = f"{units.format_quantity(total.uncached_tokens)} uncached tokens ({tokens} in all)"
    return f"{compute} and {units.format_duration(result.seconds[arm])}"
