"""Arrange a comparison as arms by tasks. `ttme compare --summary --json` prints these types."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ttme.analysis.comparison.controls import find_variant_differences, split_into_variants
from ttme.analysis.comparison.experiments import Experiment
from ttme.analysis.comparison.results import Comparison, ExperimentResult, ScoreStatistics
from ttme.analysis.comparison.run_statistics import RunStatistics
from ttme.analysis.statistics.pairs import PairComparison
from ttme.core.arms import get_arm_sort_key

# A difference in one of these makes another row, even between tasks. Others, such as `budget`, belong to the task.
ARM_SETTING_PREFIXES = ("memory.", "method.", "training.", "history", "file")


@dataclass(frozen=True, kw_only=True)
class RankedScores(ScoreStatistics):
    """An arm's score statistics, and its standing among the arms of one task, framework and model."""

    is_best: bool  # it has the best mean of the arms with a score for every seed, and some arm has a worse one
    beats_baseline: bool  # Holm's p is under 0.05


@dataclass(frozen=True, kw_only=True)
class SummaryCell:
    """The runs of one arm on one task, at equal candidates. Each cost is the mean over those runs."""

    search: RankedScores
    holdout: RankedScores | None  # None if the task has no holdout
    is_baseline: bool
    candidates: int
    tokens: float
    flops: float | None
    seconds: float


@dataclass(frozen=True, kw_only=True)
class SummaryRow:
    """One arm, or one variant of it, on one framework and model."""

    framework: str
    model: str
    arm: str
    tasks: dict[str, SummaryCell]


@dataclass(frozen=True, kw_only=True)
class Summary:
    """One table of arms by tasks."""

    maximize: dict[str, bool]  # by task, in column order
    rows: list[SummaryRow]
    caveats: list[str]  # to be printed with the table
    warnings: list[str]  # about single runs, which they name by path


def summarize_comparison(experiments: Sequence[Experiment], comparison: Comparison) -> Summary:
    results = dict(zip(_name_columns(experiments), comparison.experiments, strict=True))
    by_model = defaultdict(list)
    for experiment, (key, result) in zip(experiments, results.items(), strict=True):
        by_model[experiment.framework, experiment.model].append((key[-1], experiment, result))
    rows = []
    for (framework, model), entries in by_model.items():
        cells = {
            experiment.arms[name][0]: (task, cell)
            for task, experiment, result in entries
            for name, cell in _build_cells(result).items()
        }
        for name, runs in _group_into_rows([experiment for _, experiment, _ in entries]).items():
            rows.append(
                SummaryRow(framework=framework, model=model, arm=name, tasks=dict(map(cells.__getitem__, runs)))
            )
    labelled = {(", ".join(key[::-1]) if len(by_model) > 1 else key[-1]): result for key, result in results.items()}
    warnings = [warning for result in comparison.experiments for warning in result.warnings]
    return Summary(
        maximize={key[-1]: result.maximize for key, result in results.items()},
        rows=rows,
        caveats=_list_caveats(labelled),
        warnings=[*comparison.left_out, *dict.fromkeys(warnings)],
    )


def _name_columns(experiments: Sequence[Experiment]) -> list[tuple[str, str, str]]:
    """Return each experiment's framework, model and column. A column has the task's hash only if it needs it."""
    versions = {experiment.task_name: experiment.task.name for experiment in experiments}
    counts = Counter(versions.values())
    return [
        (
            experiment.framework,
            experiment.model,
            experiment.task_name
            if counts[experiment.task.name] > 1 or experiment.initial_solution_digest
            else experiment.task.name,
        )
        for experiment in experiments
    ]


def _group_into_rows(experiments: Sequence[Experiment]) -> dict[str, list[RunStatistics]]:
    """Return the first run of each variant in `experiments`, by row name. A row has at most one for each experiment."""
    runs_by_arm: dict[str, list[RunStatistics]] = defaultdict(list)
    swept_keys: dict[str, set[str]] = defaultdict(set)
    for experiment in experiments:
        for arm in {run.settings["arm"] for run in experiment.runs}:
            variants = [runs[0] for runs in experiment.arms.values() if runs[0].settings["arm"] == arm]
            runs_by_arm[arm] += variants
            swept_keys[arm] |= set(find_variant_differences([r for r in experiment.runs if r.settings["arm"] == arm]))
    rows: dict[str, list[RunStatistics]] = {}
    for arm in sorted(runs_by_arm, key=get_arm_sort_key):
        keys = {key for key in find_variant_differences(runs_by_arm[arm]) if key.startswith(ARM_SETTING_PREFIXES)}
        rows |= split_into_variants(arm, runs_by_arm[arm], keys | swept_keys[arm])
    return rows


def _build_cells(result: ExperimentResult) -> dict[str, SummaryCell]:
    equal = result.equal_candidates
    search = _rank_arms(result, equal.arms, equal.pairs)
    holdout = _rank_arms(result, equal.holdout_arms, equal.holdout_pairs)
    return {
        name: SummaryCell(
            search=search[name],
            holdout=holdout.get(name),
            is_baseline=name == result.baseline,
            candidates=int(equal.budget),
            tokens=result.cost[name]["total"].tokens,
            flops=result.cost[name]["total"].flops,
            seconds=result.seconds[name],
        )
        for name in equal.arms
    }


def _rank_arms(
    result: ExperimentResult, arms: Mapping[str, ScoreStatistics], pairs: list[PairComparison]
) -> dict[str, RankedScores]:
    means = {name: arm.mean for name, arm in arms.items() if arm.mean is not None and arm.seeds_with_score == arm.seeds}
    leader = (max if result.maximize else min)(means, key=means.__getitem__, default=None)
    ties = [{pair.arm, pair.against} for pair in pairs if pair.difference == 0]
    best_arms = {name for name in means if name == leader or {name, leader} in ties}
    return {
        name: RankedScores(
            **{key: getattr(arm, key) for key in ("seeds", "seeds_with_score", "best", "mean", "sd")},
            is_best=name in best_arms and len(best_arms) < len(means),
            beats_baseline=any(pair.better == name == pair.arm and pair.against == result.baseline for pair in pairs),
        )
        for name, arm in arms.items()
    }


def _list_caveats(results: dict[str, ExperimentResult]) -> list[str]:
    caveats = []
    if unfinished := [label for label, result in results.items() if result.unfinished]:
        caveats.append(f"Some runs are unfinished: {'; '.join(unfinished)}.")
    for label, result in results.items():
        if result.uncontrolled:
            names = ", ".join(confounder.what for confounder in result.uncontrolled)
            caveats.append(f"Uncontrolled on {label}: the runs also differ in {names}.")
    return caveats
