"""Convert a comparison into titled tables of unescaped text, which all output formats share."""

from itertools import groupby

from ttme.analysis.comparison.cells import (
    MISSING_CELL,
    Section,
    Table,
    choose_score_format,
    format_budget,
    format_number,
    format_score_cells,
    get_paper_metric,
    list_table_arms,
)
from ttme.analysis.comparison.cost_tables import build_cost_tables
from ttme.analysis.comparison.results import Comparison, EqualBudgetResult, ExperimentResult
from ttme.analysis.statistics.pairs import PairComparison
from ttme.analysis.statistics.significance import MAX_EXACT_PARTITIONS
from ttme.utils.text import truncate_text

SCORE_COLUMNS = ("Best", "Mean ± SD", "Held-out of best", "Held-out mean ± SD")
HOLDOUT_NOTE = "Held-out: the held-out score of each run's best program by search score. It selected nothing."


def build_sections(comparison: Comparison) -> list[Section]:
    return build_overview(comparison) + [build_experiment_section(experiment) for experiment in comparison.experiments]


def build_overview(comparison: Comparison) -> list[Section]:
    """Return the overview: a table in the paper's layout for each framework and model that has several tasks."""
    by_model = groupby(comparison.experiments, lambda experiment: f"{experiment.framework}, {experiment.model}")
    groups = {title: list(experiments) for title, experiments in by_model}
    tables = [_build_cross_task_table(title, group) for title, group in groups.items() if len(group) > 1]
    return [Section("Overview", comparison.left_out, tables)] if tables or comparison.left_out else []


def build_main_tables(experiment: ExperimentResult) -> list[Table]:
    """Return the tables of the comparison at equal candidates, which come first in the experiment's section."""
    tables = [_build_confounder_table(experiment), _build_score_table(experiment)]
    tables += _build_pair_tables(experiment.equal_candidates)
    return [table.drop_empty_columns() for table in tables if table.rows]


def build_experiment_section(experiment: ExperimentResult) -> Section:
    tables = build_main_tables(experiment)
    warnings = list(experiment.warnings)
    if len(experiment.cost) > 1 and experiment.equal_compute:
        tables.append(_build_equal_compute_table(experiment.equal_compute, _get_score_format(experiment)))
        tables += _build_pair_tables(experiment.equal_compute)
    elif len(experiment.cost) > 1:
        warnings.append("No comparison at equal compute: an arm trains, and the model's FLOPs are unknown.")
    tables += [*build_cost_tables(experiment), _build_combination_table(experiment)]
    title = f"{experiment.task} on {experiment.framework}, {experiment.model}"
    title += f" ({'higher' if experiment.maximize else 'lower'} is better)"
    return Section(title, warnings, [table.drop_empty_columns() for table in tables if table.rows])


def _get_score_format(experiment: ExperimentResult) -> str:
    arms = experiment.equal_candidates.arms.values()
    return choose_score_format([run.score for arm in arms for run in arm.runs])


def _get_holdout_format(result: EqualBudgetResult) -> str:
    return choose_score_format([run.holdout_score for arm in result.arms.values() for run in arm.runs])


def _get_paper_notes(experiment: ExperimentResult) -> list[str]:
    if not experiment.paper:
        return []
    return [
        f"The paper's figures (Liu et al., 2026) are single runs of {experiment.paper.candidates:,}"
        " candidates, not measured here. It takes its ttt scores from the frameworks' own papers."
    ]


def _format_paper_column(name: str, experiment: ExperimentResult) -> str:
    return f"{name} ({experiment.paper.candidates:,} candidates)" if experiment.paper else name


def _build_cross_task_table(title: str, experiments: list[ExperimentResult]) -> Table:
    arms = list_table_arms(experiments)
    columns = ["Arm"]
    rows = [[arm] for arm in arms]
    for experiment in experiments:
        columns += [f"{experiment.task} {'↑' if experiment.maximize else '↓'}", f"{experiment.task}, held-out"]
        columns.append(_format_paper_column(f"{experiment.task}, paper's", experiment))
        result = experiment.equal_candidates
        for arm, row in zip(arms, rows, strict=True):
            row += format_score_cells(result.arms.get(arm), _get_score_format(experiment))[1:]
            row += format_score_cells(result.holdout_arms.get(arm), _get_holdout_format(result))[1:]
            row += [format_number(get_paper_metric(experiment, arm, "score"), "")]
    notes = ["Mean ± standard deviation over seeds, at equal candidates within each task."]
    notes += dict.fromkeys(note for experiment in experiments for note in _get_paper_notes(experiment))
    return Table(title, columns, rows, notes).drop_empty_columns()


def _build_confounder_table(experiment: ExperimentResult) -> Table:
    rows = [
        [confounder.what, truncate_text(value, 100), ", ".join(runs)]
        for confounder in experiment.uncontrolled
        for value, runs in confounder.values.items()
    ]
    note = "Any of these could explain a difference below. Hardware counts, since programs run against a clock."
    return Table("Uncontrolled: more than the arm differs", ["What", "Value", "Runs"], rows, [note], (0, 1, 2))


def _build_score_table(experiment: ExperimentResult) -> Table:
    result = experiment.equal_candidates
    score_format = _get_score_format(experiment)
    baseline = experiment.baseline
    has_target = result.arms[baseline].mean is not None
    against_paper = experiment.paper and "ttt" not in result.arms
    rows = []
    for name in list_table_arms([experiment]):
        cells = ["not run", *[MISSING_CELL] * 7]
        if arm := result.arms.get(name):
            baseline_steps = _format_crossover_steps([run.passes_baseline_at for run in arm.runs])
            paper_steps = _format_crossover_steps([run.passes_papers_ttt_at for run in arm.runs])
            cells = [str(arm.seeds), *format_score_cells(arm, score_format)]
            cells += format_score_cells(arm.holdout, _get_holdout_format(result))
            cells.append(format_number(arm.validity, ".1%"))
            cells.append(baseline_steps if has_target and name != baseline else MISSING_CELL)
            cells.append(paper_steps if against_paper else MISSING_CELL)
        rows.append([name, *cells, format_number(get_paper_metric(experiment, name, "score"), "")])
    notes = _get_paper_notes(experiment)
    if result.holdout_arms:
        notes.insert(0, HOLDOUT_NOTE)
    if len(result.arms) > 1 or against_paper:
        target = "mean so far, since some runs are unfinished" if experiment.unfinished else "final mean"
        notes.insert(0, f"Passes: for each seed, the first step (from 0) better than that arm's {target}.")
    if len(result.arms) > 1 and not experiment.uncontrolled:
        notes.append(
            "Apart from what the arms' names say, the recorded settings, prompts, model, source, commit, versions and "
            "kind of hardware all agree. "
            "The machines' load is not recorded, and programs run against a clock."
        )
    if experiment.left_to_server:
        notes.append(f"Left to the chat server, and not recorded: {'; '.join(experiment.left_to_server)}.")
    columns = ["Arm", "Seeds", *SCORE_COLUMNS, "Valid", f"Passes {baseline}", "Passes paper's ttt"]
    columns.append(_format_paper_column("Paper's", experiment))
    return Table(f"Scores at equal candidates ({result.budget:,.0f} a run)", columns, rows, notes)


def _format_crossover_steps(steps_by_seed: list[int | None]) -> str:
    steps = ["never" if step is None else str(step) for step in steps_by_seed]
    return "never" if set(steps) == {"never"} else ", ".join(steps)


def _build_equal_compute_table(result: EqualBudgetResult, format_spec: str) -> Table:
    rows = []
    for name, arm in result.arms.items():
        steps = ", ".join(str(run.steps) for run in arm.runs)
        holdout_cells = format_score_cells(arm.holdout, _get_holdout_format(result))
        rows.append([name, steps, *format_score_cells(arm, format_spec), *holdout_cells])
    notes = ["Each run keeps the whole steps that fit in what the cheapest run spent."]
    if result.unit != "FLOPs":
        notes.append("The model's FLOPs are unknown, so tokens that were not cached stand in for them.")
    title = f"Scores at equal compute ({format_budget(result)} a run)"
    return Table(title, ["Arm", "Steps kept", *SCORE_COLUMNS], rows, notes)


def _build_pair_tables(result: EqualBudgetResult) -> list[Table]:
    measure = "candidates" if result.unit == "candidates" else "compute"
    return [
        _build_pair_table("Differences", result.pairs, measure),
        _build_pair_table("Held-out differences", result.holdout_pairs, measure),
    ]


def _build_pair_table(subject: str, pairs: list[PairComparison], measure: str) -> Table:
    rows = [
        [
            f"{pair.arm} - {pair.against}",
            format_number(pair.difference, "+.3g"),
            "{:+.3g} to {:+.3g}".format(*pair.interval) if pair.interval else MISSING_CELL,
            format_number(pair.p, ".3g") + (" (sampled)" if pair.exact is False else ""),
            format_number(pair.p_holm, ".3g"),
            pair.verdict,
        ]
        for pair in pairs
    ]
    notes = []
    if measure == "compute":
        notes.append("A second view of the same runs, not further evidence.")
    elif any(pair.p is not None for pair in pairs):
        notes.append(
            "The verdict rests on a two-sided exact permutation test over seeds, with Holm's correction for"
            " the pairs in this table, not for other tasks. The interval is Welch's, for one pair alone,"
            " and assumes roughly normal scores."
        )
    if any(pair.exact is False for pair in pairs):
        limit = MAX_EXACT_PARTITIONS
        notes.append(f"Sampled: too many divisions of the seeds to list, so p is from {limit:,} random ones.")
    columns = ["Pair", "Difference", "95% interval", "p", "Holm p", "Verdict"]
    return Table(f"{subject} at equal {measure}", columns, rows, notes, (0, 5))


def _build_combination_table(experiment: ExperimentResult) -> Table:
    arms = experiment.idea_combination
    keys = ("share", "share_with_gain")
    rows = [
        [
            name,
            str(arm.seeds),
            *(format_number(getattr(arm, key), ".1%") for key in keys),
            f"{arm.unlabelled:,} of {arm.programs:,}",
            f"{arm.undecided:,} of {arm.selections:,}",
            *(format_number(get_paper_metric(experiment, name, key), ".1%") for key in keys),
        ]
        for name, arm in arms.items()
    ]
    labellers = sorted({name for arm in arms.values() for name in arm.model_labelled_by})
    note = (
        "The share of parent selections that combine ideas, and that also gained more than 1e-5."
        f" Model-labelled by {', '.join(labellers)}. A selection that lacks labels is left out."
    )
    columns = ["Arm", "Seeds", "Share", "With gain", "Programs unlabelled", "Selections left out"]
    columns += [_format_paper_column(name, experiment) for name in ("Paper's", "Paper's with gain")]
    return Table("Idea combination (model-labelled)", columns, rows, [note])
