"""The table and section types, and the formatting and look-up functions that several tables share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import floor, inf, log10

from ttme.analysis.comparison.controls import get_base_arm
from ttme.analysis.comparison.results import EqualBudgetResult, ExperimentResult, ScoreStatistics
from ttme.core.arms import get_arm_sort_key
from ttme.utils import units
from ttme.utils.text import collapse_whitespace, escape_control_chars

MISSING_CELL = "-"


@dataclass(frozen=True)
class Table:
    """A titled table of unescaped text."""

    title: str
    columns: list[str]
    rows: list[list[str]]
    notes: list[str] = field(default_factory=list)
    text_columns: tuple[int, ...] = (0,)  # the indices of the non-numeric columns
    best_cells: frozenset[tuple[int, int]] = frozenset()  # row and column indices

    def format_cells(self, escape: Callable[[str], str], best_template: str) -> list[list[str]]:
        """Return the header and the rows after `escape`, with each best cell formatted by `best_template`."""
        cells = [list(map(escape, row)) for row in (self.columns, *self.rows)]
        for row, column in self.best_cells:
            cells[row + 1][column] = best_template.format(cells[row + 1][column])
        return cells

    def drop_empty_columns(self) -> "Table":
        indices = [i for i in range(len(self.columns)) if any(row[i] not in ("", MISSING_CELL) for row in self.rows)]
        rows = [[row[i] for i in indices] for row in self.rows]
        text_columns = tuple(indices.index(i) for i in self.text_columns if i in indices)
        best_cells = frozenset((row, indices.index(column)) for row, column in self.best_cells)
        return Table(self.title, [self.columns[i] for i in indices], rows, self.notes, text_columns, best_cells)


@dataclass(frozen=True)
class Section:
    """The tables of one experiment, or the overview."""

    title: str
    warnings: list[str]
    tables: list[Table]


def to_plain_line(text: str) -> str:
    return collapse_whitespace(escape_control_chars(text))


def format_number(value: float | None, format_spec: str) -> str:
    return MISSING_CELL if value is None else format(value, format_spec)


def format_duration(seconds: float | None) -> str:
    return MISSING_CELL if seconds is None else units.format_duration(seconds)


def choose_score_format(scores: Sequence[float | None]) -> str:
    """Return a format spec with 7 significant digits, or up to 15 if more are needed to distinguish `scores`."""
    numbers = [score for score in scores if score is not None]
    spread = max(numbers, default=0) - min(numbers, default=0)
    digits = floor(log10(max(map(abs, numbers)) / spread)) + 3 if 0 < spread < inf else 0
    return f"#.{min(max(digits, 7), 15)}g"


def format_mean_and_sd(scores: ScoreStatistics, format_spec: str) -> str:
    text = format_number(scores.mean, format_spec) + ("" if scores.sd is None else f" ± {scores.sd:.2g}")
    if scores.seeds_with_score < scores.seeds:
        text += f" ({scores.seeds_with_score} of {scores.seeds} scored)"
    return text


def format_score_cells(scores: ScoreStatistics | None, format_spec: str) -> list[str]:
    """Return the cells "Best" and "Mean ± SD" of `scores`."""
    if not scores:
        return [MISSING_CELL] * 2
    return [format_number(scores.best, format_spec), format_mean_and_sd(scores, format_spec)]


def format_budget(result: EqualBudgetResult) -> str:
    if result.unit == "FLOPs":
        return units.format_flops(result.budget)
    return f"{units.format_quantity(result.budget)} {'uncached tokens' if result.unit == 'tokens' else result.unit}"


def get_paper_metric(experiment: ExperimentResult, arm: str, key: str) -> float | None:
    return experiment.paper.arms.get(get_base_arm(arm), {}).get(key) if experiment.paper else None


def list_table_arms(experiments: list[ExperimentResult]) -> list[str]:
    run_arms = [arm for experiment in experiments for arm in experiment.cost]
    paper_arms = [arm for experiment in experiments if experiment.paper for arm in experiment.paper.arms]
    paper_only_arms = [arm for arm in paper_arms if arm not in map(get_base_arm, run_arms)]
    return sorted(dict.fromkeys(run_arms + paper_only_arms), key=lambda arm: get_arm_sort_key(get_base_arm(arm)))
