"""The `ttme compare` command."""

from enum import StrEnum
from typing import Annotated

from typer import Option

from ttme.cli import options, output
from ttme.exceptions import UsageError


class OutputFormat(StrEnum):
    """The values of --format."""

    TERMINAL = "terminal"
    JSON = "json"
    CSV = "csv"
    MARKDOWN = "markdown"
    LATEX = "latex"


def handle_compare(
    runs: options.Runs,
    baseline: options.Baseline = None,
    summary: Annotated[bool, Option("--summary", help="Print one table: arms by tasks, with cost.")] = False,
    output_format: Annotated[OutputFormat | None, Option("--format", help="Default: terminal.")] = None,
    as_json: Annotated[bool, Option("--json", help="Short for --format json.")] = False,
) -> None:
    """Compare arms across seeds: scores, tests and cost."""
    if as_json and output_format not in (None, OutputFormat.JSON):
        raise UsageError(f"--json and --format {output_format} ask for different outputs. Give one of them.")
    from ttme.api.comparisons import compare

    output_format = output_format or (OutputFormat.JSON if as_json else OutputFormat.TERMINAL)
    output.print_text(compare(*runs, baseline=baseline, summary=summary, format=output_format))
