"""The `ttme report` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from ttme.cli import options, output


def handle_report(
    runs: options.Runs,
    out: Annotated[Path, Option(metavar="FILE.html", help="The page to write.")] = Path("report.html"),
    figures: Annotated[Path | None, Option(metavar="DIR", help="Also write each figure here, as PDF and PNG.")] = None,
    baseline: options.Baseline = None,
) -> None:
    """Write one offline HTML page: the comparison, its figures, and each run's memory contents."""
    from ttme.api.comparisons import report

    output.print_text(str(report(*runs, out=out, figures=figures, baseline=baseline)))
