"""Comparing runs from Python: `ttme.compare` and `ttme.report`."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Literal, overload

from ttme.analysis.comparison.arm_comparison import compare_experiments
from ttme.analysis.comparison.experiments import load_experiments
from ttme.analysis.comparison.formats import get_renderer
from ttme.analysis.comparison.results import Comparison
from ttme.analysis.comparison.summary import Summary, summarize_comparison
from ttme.exceptions import TtmeError, UsageError

type PathArgument = str | PathLike[str]


@overload
def compare(
    *runs: PathArgument, baseline: str | None = None, summary: Literal[False] = False, format: None = None
) -> Comparison: ...
@overload
def compare(
    *runs: PathArgument, baseline: str | None = None, summary: Literal[True], format: None = None
) -> Summary: ...
@overload
def compare(*runs: PathArgument, baseline: str | None = None, summary: bool = False, format: str) -> str: ...
def compare(
    *runs: PathArgument, baseline: str | None = None, summary: bool = False, format: str | None = None
) -> Comparison | Summary | str:
    """Compare arms across seeds. Each of `runs` is a `Run`, a `Study`, a run directory, or a directory of runs.

    `summary` gives one table of arms by tasks. With a `format` of `ttme compare`, return the command's output.
    """
    render = None if format is None else get_renderer(format)
    experiments, exclusions = load_experiments(_expand_paths(runs))
    if not experiments:
        raise TtmeError("There is nothing to compare yet: no run has finished a step.")
    comparison = compare_experiments(experiments, exclusions, baseline)
    result = summarize_comparison(experiments, comparison) if summary else comparison
    return render(result) if render else result


def report(
    *runs: PathArgument,
    out: PathArgument = "report.html",
    figures: PathArgument | None = None,
    baseline: str | None = None,
) -> Path:
    """Write the HTML report of `runs` to `out`, and its figures to the directory `figures`. Return the page's path."""
    from ttme.analysis.report.page import write_report  # Matplotlib is slow to import

    output_path = Path(out).expanduser()
    write_report(_expand_paths(runs), output_path, Path(figures).expanduser() if figures else None, baseline)
    return output_path


def _expand_paths(runs: Sequence[PathArgument]) -> list[Path]:
    if not runs or not all(isinstance(run, str | PathLike) for run in runs):
        raise UsageError("Pass one or more runs, studies or directories, each as a separate argument.")
    return [Path(run).expanduser() for run in runs]
