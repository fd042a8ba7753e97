"""Compare arms at equal candidate counts, at equal compute, and by cost."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import mean, stdev

import numpy as np

from ttme.analysis.accounting import sort_operations
from ttme.analysis.comparison.controls import find_confounders, get_base_arm, list_shared_server_factors
from ttme.analysis.comparison.experiments import Experiment
from ttme.analysis.comparison.paper import get_paper_results
from ttme.analysis.comparison.results import (
    ArmCombinationRates,
    ArmScores,
    Comparison,
    EqualBudgetResult,
    ExperimentResult,
    PaperResults,
    RunScore,
    ScoreStatistics,
)
from ttme.analysis.comparison.run_statistics import RunStatistics
from ttme.analysis.cost.flops import FloatArray
from ttme.analysis.cost.resource_usage import Cost
from ttme.analysis.ideas.combination import compute_combination_rates
from ttme.analysis.statistics.pairs import compare_pairs
from ttme.exceptions import UsageError
from ttme.utils.text import format_count

StepCounts = dict[RunStatistics, int]  # the number of steps of each run that fit the budget


def compare_experiments(experiments: Sequence[Experiment], exclusions: list[str], baseline: str | None) -> Comparison:
    arms = dict.fromkeys(arm for experiment in experiments for arm in experiment.arms)
    if baseline is not None and baseline not in (*arms, *map(get_base_arm, arms)):
        raise UsageError(f"--baseline {baseline}: no such arm among the runs. They have: {', '.join(arms)}.")
    return Comparison([_compare_arms(experiment, baseline) for experiment in experiments], exclusions)


def _compare_arms(experiment: Experiment, requested_baseline: str | None) -> ExperimentResult:
    arms = experiment.arms
    choices = (requested_baseline, "ttt", *arms)
    baseline = next(name for choice in choices for name in arms if choice in (name, get_base_arm(name)))
    budget, step_counts = _truncate_to_budget(experiment, "candidates")
    unit = experiment.compute_unit
    combination_rates = {arm: _aggregate_combination_rates(runs, step_counts) for arm, runs in arms.items()}
    return ExperimentResult(
        framework=experiment.framework,
        model=experiment.model,
        task=experiment.task_name,
        maximize=experiment.task.maximize,
        baseline=baseline,
        equal_candidates=_compare_at_equal_budget(experiment, baseline, "candidates"),
        equal_compute=_compare_at_equal_budget(experiment, baseline, unit) if unit else None,
        cost={arm: _compute_mean_costs(runs, step_counts) for arm, runs in arms.items()},
        seconds={arm: mean(run.get_elapsed_seconds(step_counts[run]) for run in runs) for arm, runs in arms.items()},
        unfinished=any(run.is_unfinished for run in experiment.runs),
        cache_assumed=any(run.usage.is_cache_assumed for run in experiment.runs),
        idea_combination={arm: rates for arm, rates in combination_rates.items() if rates},
        paper=_find_paper_results(experiment),
        uncontrolled=find_confounders(arms),
        left_to_server=list_shared_server_factors(experiment.runs),
        warnings=_collect_warnings(experiment, budget, step_counts),
    )


def _find_paper_results(experiment: Experiment) -> PaperResults | None:
    if experiment.initial_solution_digest:  # the paper's runs all started from the task's seed
        return None
    return get_paper_results(experiment.framework, experiment.model, experiment.task)


def _truncate_to_budget(experiment: Experiment, unit: str) -> tuple[float, StepCounts]:
    costs = {run: run.get_cumulative_cost(unit) for run in experiment.runs}
    budget = min(float(cost[-1]) for cost in costs.values())
    return budget, {run: int((cost <= budget).sum()) for run, cost in costs.items()}


def _compare_at_equal_budget(experiment: Experiment, baseline: str, unit: str) -> EqualBudgetResult:
    budget, step_counts = _truncate_to_budget(experiment, unit)
    maximize = experiment.task.maximize
    scores = {arm: [run.get_best_score(step_counts[run]) for run in runs] for arm, runs in experiment.arms.items()}
    baseline_mean = _compute_mean(scores[baseline])
    paper = _find_paper_results(experiment)
    paper_ttt_score = paper.arms["ttt"]["score"] if paper else None

    def score_run(run: RunStatistics) -> RunScore:
        step_count = step_counts[run]
        total = run.candidate_counts[:step_count].sum()
        holdout = experiment.get_holdout(run, step_count)
        return RunScore(
            folder=str(run.directory),
            seed=run.settings["seed"],
            steps=step_count,
            score=run.get_best_score(step_count),
            holdout_score=holdout.score,
            holdout_error=holdout.error if experiment.has_holdout and holdout.score is None else None,
            validity=float(run.valid_counts[:step_count].sum() / total) if total else None,
            passes_baseline_at=_find_first_better_step(run.best_scores[:step_count], baseline_mean, maximize),
            passes_papers_ttt_at=_find_first_better_step(run.best_scores[:step_count], paper_ttt_score, maximize),
        )

    arms = {arm: _aggregate_scores(list(map(score_run, runs)), experiment) for arm, runs in experiment.arms.items()}
    pairs = compare_pairs({baseline: scores[baseline]} | scores, maximize)
    holdout_scores = {name: [run.holdout_score for run in arms[name].runs] for name in (baseline, *arms)}
    holdout_pairs = compare_pairs(holdout_scores, maximize, "held-out score") if experiment.has_holdout else []
    return EqualBudgetResult(unit=unit, budget=budget, arms=arms, pairs=pairs, holdout_pairs=holdout_pairs)


def _aggregate_scores(runs: list[RunScore], experiment: Experiment) -> ArmScores:
    scored = [(run.score, run.holdout_score) for run in runs if run.score is not None]
    select_best = max if experiment.task.maximize else min
    best_score, its_holdout_score = select_best(scored, key=lambda pair: pair[0]) if scored else (None, None)
    holdout = _compute_statistics([run.holdout_score for run in runs], its_holdout_score)
    return ArmScores(
        **vars(_compute_statistics([run.score for run in runs], best_score)),
        holdout=holdout if experiment.has_holdout else None,
        validity=_compute_mean([run.validity for run in runs]),
        runs=runs,
    )


def _compute_statistics(values: list[float | None], best: float | None) -> ScoreStatistics:
    scores = [value for value in values if value is not None]
    sd = stdev(scores) if len(scores) > 1 else None
    return ScoreStatistics(
        seeds=len(values), seeds_with_score=len(scores), best=best, mean=_compute_mean(scores), sd=sd
    )


def _compute_mean(values: Sequence[float | None]) -> float | None:
    numbers = [value for value in values if value is not None]
    return mean(numbers) if numbers else None


def _find_first_better_step(best_scores: FloatArray, target_score: float | None, maximize: bool) -> int | None:
    if target_score is None:
        return None
    steps = np.flatnonzero(best_scores > target_score if maximize else best_scores < target_score)
    return int(steps[0]) if len(steps) else None


def _compute_mean_costs(runs: list[RunStatistics], step_counts: StepCounts) -> dict[str, Cost]:
    """Return the mean cost over `runs` of each operation, and of the "total"."""
    means = {}
    for operation in (*sort_operations(name for run in runs for name in run.usage.rows_by_operation), "total"):
        costs = [run.usage.get_cost(operation, step_counts[run]) for run in runs]
        flops = [cost.flops for cost in costs]
        if operation == "total" or any(cost.calls for cost in costs):
            means[operation] = Cost(
                calls=mean(cost.calls for cost in costs),
                prompt_tokens=mean(cost.prompt_tokens for cost in costs),
                cached_tokens=mean(cost.cached_tokens for cost in costs),
                reply_tokens=mean(cost.reply_tokens for cost in costs),
                flops=None if None in flops else _compute_mean(flops),
                seconds=mean(cost.seconds for cost in costs),
            )
    return means


def _aggregate_combination_rates(runs: list[RunStatistics], step_counts: StepCounts) -> ArmCombinationRates | None:
    histories = {run: run.selection_history for run in runs if run.selection_history}
    run_rates = [compute_combination_rates(history, step_counts[run]) for run, history in histories.items()]
    if not run_rates:
        return None
    return ArmCombinationRates(
        model_labelled_by=sorted({rates.model_labelled_by for rates in run_rates}),
        seeds=len(run_rates),
        share=_compute_mean([rates.share for rates in run_rates]),
        share_with_gain=_compute_mean([rates.share_with_gain for rates in run_rates]),
        selections=sum(rates.selections for rates in run_rates),
        undecided=sum(rates.undecided for rates in run_rates),
        programs=sum(rates.programs for rates in run_rates),
        unlabelled=sum(rates.unlabelled for rates in run_rates),
    )


def _collect_warnings(experiment: Experiment, budget: float, step_counts: StepCounts) -> list[str]:
    runs = experiment.runs
    warnings = []
    if any(steps < run.step_count for run, steps in step_counts.items()):
        shortest = min(step_counts, key=lambda run: run.candidate_counts.sum())
        warnings.append(f"Longer runs are truncated to the {budget:,.0f} candidates of {shortest.directory}.")
    for run in runs:
        if stop := run.metadata.stopped:
            duration = format_count(run.step_count, "step")
            warnings.append(f"{run.directory} was ended by stop.{stop['rule']} after {duration}.")
        if run.is_unfinished:
            warnings.append(f"{run.directory} is unfinished: {run.step_count} of {run.settings['steps']} steps.")
    directories_by_warning = defaultdict(list)
    for run in runs:
        holdout = experiment.get_holdout(run, step_counts[run])
        is_missing = experiment.has_holdout and holdout.score is None
        for warning in [*run.warnings, *[f"No held-out score ({holdout.error})."] * is_missing]:
            directories_by_warning[warning].append(str(run.directory))
    for warning, directories in directories_by_warning.items():
        warnings.append(f"{'Every run' if len(directories) == len(runs) > 1 else ', '.join(directories)}: {warning}")
    if len({run.selection_history.labeller for run in runs if run.selection_history}) > 1:
        warnings.append("Different labellers named these runs' ideas, so the shares may not be comparable.")
    return warnings
