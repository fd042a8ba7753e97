"""The tables of an experiment's cost."""

from ttme.analysis.comparison.cells import Table, format_budget, format_duration
from ttme.analysis.comparison.results import ExperimentResult
from ttme.utils import units


def build_cost_tables(experiment: ExperimentResult) -> list[Table]:
    builders = (_build_total_cost_table, _build_paper_cost_table, _build_operation_cost_table)
    return [build_table(experiment) for build_table in builders]


def _format_flops(value: float | None) -> str:
    return "unknown" if value is None else units.format_flops(value)


def _format_relative_change(value: float | None, baseline_value: float | None) -> str:
    return f" ({value / baseline_value - 1:+.1%})" if value and baseline_value else ""


def _build_total_cost_table(experiment: ExperimentResult) -> Table:
    baseline = experiment.baseline
    rows = []
    baseline_total = experiment.cost[baseline]["total"]
    for name, operations in experiment.cost.items():
        total = operations["total"]
        flops, model_time = _format_flops(total.flops), format_duration(total.seconds)
        if name != baseline:
            flops += _format_relative_change(total.flops, baseline_total.flops)
            model_time += _format_relative_change(total.seconds, baseline_total.seconds)
        tokens = map(units.format_quantity, (total.tokens, total.uncached_tokens))
        rows.append([name, *tokens, flops, format_duration(experiment.seconds[name]), model_time])
    notes = ["Model time is the part with a call or training under way. It leaves out evaluation."]
    if len(experiment.cost) > 1:
        notes[0] += f" Runs that shared a server slowed each other. Percentages are against {baseline}."
    if experiment.cache_assumed:
        notes.append(
            "Where the server did not report its cache, a prompt repeated within a step counts as cached,"
            " and any other as computed in full."
        )
    columns = ["Arm", "Tokens", "Uncached tokens", "Compute", "Time", "Model time"]
    return Table(f"Mean cost of a run of {format_budget(experiment.equal_candidates)}", columns, rows, notes)


def _build_paper_cost_table(experiment: ExperimentResult) -> Table:
    if not (paper := experiment.paper):
        return Table("", [], [])
    rows = [
        [arm, units.format_flops(metrics["flops"]), format_duration(metrics["seconds"])]
        for arm, metrics in paper.arms.items()
        if "flops" in metrics
    ]
    note = "Reported by Liu et al. (2026), not measured here."
    if experiment.equal_candidates.budget != paper.candidates:
        note += f" The runs above have {format_budget(experiment.equal_candidates)}, so the totals are not comparable."
    title = f"The paper's cost of a run of {paper.candidates:,} candidates"
    return Table(title, ["Arm", "Compute", "Model time"], rows, [note])


def _build_operation_cost_table(experiment: ExperimentResult) -> Table:
    count_fields = ("calls", "prompt_tokens", "cached_tokens", "reply_tokens")
    rows = []
    for arm, operations in experiment.cost.items():
        for name, cost in operations.items():
            if name != "total":
                counts = [units.format_quantity(getattr(cost, field)) for field in count_fields]
                rows.append([arm, name, *counts, _format_flops(cost.flops), format_duration(cost.seconds)])
    notes = ["Operations overlap, so their times do not add up."]
    if any(row[1] == "train" for row in rows):
        notes[0] += " For train, a call is an update and the prompt is the tokens trained on."
    columns = ["Arm", "Operation", "Calls", "Prompt", "Of it cached", "Reply", "Compute", "Time"]
    return Table("Cost by operation", columns, rows, notes, (0, 1))
