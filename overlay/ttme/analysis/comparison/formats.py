"""Render a comparison or its summary in each output format. Names are arbitrary text, so every format escapes."""

import csv
import io
import json
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

import rich.table
from rich import box
from rich.console import Console, JustifyMethod
from rich.text import Text
from tabulate import tabulate

from ttme.analysis.comparison.cells import Section, Table, to_plain_line
from ttme.analysis.comparison.latex import PREAMBLE_COMMENT, escape_latex, render_latex_table
from ttme.analysis.comparison.results import Comparison
from ttme.analysis.comparison.summary import Summary
from ttme.analysis.comparison.summary_table import build_summary_table
from ttme.analysis.comparison.tables import build_sections
from ttme.exceptions import UsageError

NON_TTY_WIDTH = 120
NON_TTY_SUMMARY_WIDTH = 1000  # a summary has columns for each task, and folding them would split its numbers

type Result = Comparison | Summary


def _build_sections(result: Result, best_mark: str) -> list[Section]:
    if isinstance(result, Comparison):
        return build_sections(result)
    return [Section("Summary", result.warnings, [build_summary_table(result, best_mark)])]


def render_sections(sections: list[Section], non_tty_width: int = NON_TTY_WIDTH) -> str:
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else non_tty_width
    buffer = io.StringIO()
    console = Console(file=buffer, width=width, color_system=None, markup=False, emoji=False, highlight=False)
    for section in sections:
        title = to_plain_line(section.title)
        console.print(title, "=" * min(len(title), width), sep="\n")
        for warning in section.warnings:
            console.print(f"Warning: {to_plain_line(warning)}")
        for table in section.tables:
            notes = map(to_plain_line, table.notes)
            console.print(f"\n{to_plain_line(table.title)}", _build_rich_table(table), *notes, sep="\n")
        console.print()
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines()).rstrip()


def render_terminal(result: Result) -> str:
    width = NON_TTY_SUMMARY_WIDTH if isinstance(result, Summary) else NON_TTY_WIDTH
    return render_sections(_build_sections(result, "*"), width)


def _build_rich_table(table: Table) -> rich.table.Table:
    rich_table = rich.table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    headers, *rows = table.format_cells(to_plain_line, "*{}")
    for index, name in enumerate(headers):
        justify: JustifyMethod = "left" if index in table.text_columns else "right"
        rich_table.add_column(Text(name), justify=justify, overflow="fold")
    for row in rows:
        rich_table.add_row(*map(Text, row))
    return rich_table


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_{}\[\]<>|&$~#]", r"\\\g<0>", to_plain_line(text))


def render_markdown(result: Result) -> str:
    blocks = []
    for section in _build_sections(result, "Bold"):
        blocks.append(f"## {_escape_markdown(section.title)}")
        blocks += [f"**Warning:** {_escape_markdown(warning)}" for warning in section.warnings]
        for table in section.tables:
            headers, *rows = table.format_cells(_escape_markdown, "**{}**")
            alignments = ["left" if index in table.text_columns else "right" for index in range(len(headers))]
            body = tabulate(rows, headers, tablefmt="pipe", colalign=alignments, disable_numparse=True)
            blocks += [f"### {_escape_markdown(table.title)}", body, *map(_escape_markdown, table.notes)]
    return "\n\n".join(blocks)


def render_latex(result: Result) -> str:
    if isinstance(result, Summary):
        table = build_summary_table(result, "Bold")
        comments = [f"% Warning: {escape_latex(warning)}" for warning in result.warnings]
        return "\n".join([PREAMBLE_COMMENT, *comments, render_latex_table(table, table.title)])
    blocks = [PREAMBLE_COMMENT]
    for section in build_sections(result):
        blocks += [rf"\noindent\textbf{{Warning:}} {escape_latex(warning)}\par" for warning in section.warnings]
        blocks += [render_latex_table(table, f"{section.title}: {table.title}") for table in section.tables]
    return "\n\n".join(blocks)


def render_csv(result: Result) -> str:
    rows = _list_summary_rows(result) if isinstance(result, Summary) else _list_comparison_rows(result)
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(map(_escape_csv_cell, row) for row in rows)
    return buffer.getvalue().rstrip("\n")


def _list_comparison_rows(comparison: Comparison) -> list[list[Any]]:
    """Return one row for each value, at full precision, named by its path in the JSON output."""
    keys = ("framework", "model", "task")
    rows: list[list[Any]] = [[*keys, "measure", "value"]]
    for experiment in map(asdict, comparison.experiments):
        results = {key: value for key, value in experiment.items() if key not in keys}
        rows += [[*(experiment[key] for key in keys), *leaf] for leaf in _iter_leaves(results)]
    return rows + [["", "", "", *leaf] for leaf in _iter_leaves(comparison.left_out, "left_out")]


def _list_summary_rows(summary: Summary) -> list[list[Any]]:
    """Return one row for each arm, at full precision, with a column for each task and measure."""
    notes = " ".join([*summary.caveats, *summary.warnings])
    records = [
        {"framework": row.framework, "model": row.model, "arm": row.arm} | dict(_iter_leaves(asdict(row)["tasks"]))
        for row in summary.rows
    ]
    names = list(dict.fromkeys(name for record in records for name in record))
    names = [name for name in names if not name.endswith("/holdout")]  # None for a task that has no holdout
    return [[*names, "notes"], *([*map(record.get, names), notes] for record in records)]


def _iter_leaves(value: Any, *path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _iter_leaves(child, *path, str(key))
    else:
        yield "/".join(path), value


def _escape_csv_cell(value: Any) -> Any:
    """Quote a string that starts like a formula, which a spreadsheet would otherwise execute."""
    return re.sub(r"^(?=[=+@-])", "'", to_plain_line(value)) if isinstance(value, str) else value


_RENDERERS: dict[str, Callable[[Result], str]] = {
    "terminal": render_terminal,
    "json": lambda result: json.dumps(asdict(result), indent=2, allow_nan=False),
    "csv": render_csv,
    "markdown": render_markdown,
    "latex": render_latex,
}


def get_renderer(output_format: str) -> Callable[[Result], str]:
    if output_format not in _RENDERERS:
        raise UsageError(f"There is no format {output_format!r}. Choose from {', '.join(_RENDERERS)}.")
    return _RENDERERS[output_format]
