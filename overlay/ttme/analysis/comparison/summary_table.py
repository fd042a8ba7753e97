"""Convert a summary into one table of unescaped text."""

from collections.abc import Iterable

from ttme.analysis.comparison.cells import (
    MISSING_CELL,
    Table,
    choose_score_format,
    format_duration,
    format_mean_and_sd,
)
from ttme.analysis.comparison.summary import RankedScores, Summary, SummaryRow
from ttme.utils import units

SIGNIFICANCE_MARK = "†"


def build_summary_table(summary: Summary, best_mark: str) -> Table:
    """Return the table. `best_mark` says how the output format marks its `best_cells`."""
    rows = summary.rows
    labels = {"Framework": [row.framework for row in rows], "Model": [row.model for row in rows]}
    shared_labels = [values[0] for values in labels.values() if len(set(values)) == 1]
    columns = [("Arm", [row.arm for row in rows]), *(item for item in labels.items() if len(set(item[1])) > 1)]
    text_columns = tuple(range(len(columns)))
    columns.append(("Seeds", [_format_seed_counts(summary, row) for row in rows]))
    best_cells: set[tuple[int, int]] = set()
    for name, scores in _iter_score_columns(summary):
        best_cells |= {(index, len(columns)) for index, score in enumerate(scores) if score and score.is_best}
        score_format = choose_score_format([score.mean for score in scores if score])
        columns.append((name, [_format_scores(score, score_format) for score in scores]))
    costs = [_format_costs(summary, row) for row in rows]
    columns += [
        (name, [cost[name] for cost in costs]) for name in costs[0] if {cost[name] for cost in costs} != {"unknown"}
    ]
    return Table(
        title=" with ".join(["Best score of a run", *[", ".join(shared_labels)] * bool(shared_labels)]),
        columns=[name for name, _ in columns],
        rows=[list(cells) for cells in zip(*(cells for _, cells in columns), strict=True)],
        notes=[*_list_notes(summary, best_mark if best_cells else None), *summary.caveats],
        text_columns=text_columns,
        best_cells=frozenset(best_cells),
    )


def _iter_score_columns(summary: Summary) -> Iterable[tuple[str, list[RankedScores | None]]]:
    for task, maximize in summary.maximize.items():
        arrow = "↑" if maximize else "↓"
        cells = [row.tasks.get(task) for row in summary.rows]
        yield f"{task} {arrow}", [cell.search if cell else None for cell in cells]
        if any(cell and cell.holdout for cell in cells):
            yield f"{task}, held-out {arrow}", [cell.holdout if cell else None for cell in cells]


def _format_scores(scores: RankedScores | None, format_spec: str) -> str:
    return (
        format_mean_and_sd(scores, format_spec) + SIGNIFICANCE_MARK * scores.beats_baseline if scores else MISSING_CELL
    )


def _format_seed_counts(summary: Summary, row: SummaryRow) -> str:
    if len(counts := {cell.search.seeds for cell in row.tasks.values()}) == 1:
        return str(*counts)
    return ", ".join(str(row.tasks[task].search.seeds) if task in row.tasks else "0" for task in summary.maximize)


def _format_costs(summary: Summary, row: SummaryRow) -> dict[str, str]:
    """Return the costs of one run on each of the row's tasks, summed."""
    cells = row.tasks.values()
    flops = [cell.flops for cell in cells]
    scope = f" ({len(cells)} of {len(summary.maximize)} tasks)" * (len(cells) < len(summary.maximize))
    return {
        "Tokens": units.format_quantity(sum(cell.tokens for cell in cells)) + scope,
        "Compute": "unknown" if None in flops else units.format_flops(sum(filter(None, flops))) + scope,
        "Time": format_duration(sum(cell.seconds for cell in cells)) + scope,
    }


def _list_notes(summary: Summary, best_mark: str | None) -> list[str]:
    cells = [(row, task, cell) for row in summary.rows for task, cell in row.tasks.items()]
    models = {(row.framework, row.model) for row in summary.rows}

    def format_values(values: list[str]) -> str:
        """Format `values`, one for each of `cells` or "", with their experiments unless all are equal."""
        labelled = {
            task + f" with {row.framework}, {row.model}" * (len(models) > 1): value
            for (row, task, _), value in zip(cells, values, strict=True)
            if value
        }
        distinct = set(labelled.values())
        return str(*distinct) if len(distinct) == 1 else "; ".join(f"{v} on {label}" for label, v in labelled.items())

    counts = format_values([f"{cell.candidates:,}" for _, _, cell in cells])
    notes = [f"Mean ± standard deviation over seeds. Candidates in a run: {counts}."]
    if any(cell.holdout for _, _, cell in cells):
        notes.append("Held-out: the held-out score of each run's best program by search score.")
    if best_mark:
        scope = " for each framework and model" * (len(models) > 1)
        notes.append(f"{best_mark}: the best mean{scope}, of the arms with every seed scored. It may be due to chance.")
    if any(scores and scores.beats_baseline for _, _, cell in cells for scores in (cell.search, cell.holdout)):
        baselines = format_values([row.arm * cell.is_baseline for row, _, cell in cells])
        notes.append(
            f"{SIGNIFICANCE_MARK}: better than the baseline ({baselines}) at p < 0.05, by a permutation test with"
            " Holm's correction within a column."
        )
    notes.append(f"Cost is the mean of a run{', summed over tasks' * (len(summary.maximize) > 1)}.")
    return notes
