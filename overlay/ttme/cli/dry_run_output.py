"""Prints the --dry-run report as JSON or as a one-screen summary."""

from typing import TYPE_CHECKING

from ttme.cli.output import print_json, print_text
from ttme.utils import units
from ttme.utils.text import collapse_whitespace, truncate_text

if TYPE_CHECKING:
    from ttme.runner.estimation import DryRunReport

MAX_DISPLAYED_PROBLEMS = 5


def print_dry_run_report(report: "DryRunReport", as_json: bool) -> None:
    if as_json:
        print_json(report)
        return
    if not report.runs:
        print_text(f"{report.folder} is finished, so there is nothing to run.")
        return
    flops = f", {units.format_flops(report.flops)}" if report.flops else ""
    rows = {
        **_describe_runs(report),
        "Candidates": f"{report.candidates:,}",
        "Time": f"about {units.format_duration(report.seconds)}, on {report.cores} cores",
        "Tokens": f"about {units.format_quantity(float(f'{report.tokens:.2g}'))}, prompts included{flops}",
        "Trainer": "; ".join(report.training.backends) if report.training else "",
        "Training": report.training.format_summary() if report.training else "",
        "Memory": f"up to 1 GB for each search; {report.memory}",
        "Disk": f"about {units.format_bytes(report.disk_bytes)}, in {report.folder}",
        "Command": report.command if any(run.settings["arm"].startswith("ttt") for run in report.runs.values()) else "",
    }
    lines = [f"{name:<11} {text}" for name, text in rows.items() if text]
    lines += ["", "Assumed:", *(f"  {text}" for text in report.assumptions), ""]
    if problems := list(dict.fromkeys(part for problem in report.problems for part in _split_requirements(problem))):
        lines += ["This machine could not start it:"]
        lines += [f"  {_summarize_problem(problem)}" for problem in problems[:MAX_DISPLAYED_PROBLEMS]]
    hidden_count = len(problems) - MAX_DISPLAYED_PROBLEMS
    lines += [f"  and {hidden_count} more"] if hidden_count > 0 else []
    lines += [("" if report.problems else "Every check passed. ") + "Add --json for every setting and figure."]
    print_text("\n".join(lines))


def _split_requirements(problem: str) -> list[str]:
    """Return one line for each item, if `problem` lists an arm's requirements."""
    heading, *items = problem.split("\n  - ")
    return [f"{heading.removesuffix(':')} {item}" for item in items] if heading.endswith(" needs:") else [problem]


def _summarize_problem(problem: str) -> str:
    """Return `problem` on one line without its list of fixes, which --json includes."""
    return truncate_text(collapse_whitespace(problem.partition(" You can:")[0]).replace(": - ", ": "), 230)


def _describe_runs(report: "DryRunReport") -> dict[str, str]:
    def join_values(key: str) -> str:
        return truncate_text(", ".join(dict.fromkeys(str(run.settings[key]) for run in report.runs.values())), 200)

    rows = {"Task": f"{join_values('task')} on {join_values('framework')}", "Model": join_values("model")}
    if report.design:
        return rows | {"Probe": report.design}
    steps = ", ".join(dict.fromkeys(str(run.steps) for run in report.runs.values()))
    sizes = f"{steps} steps of {join_values('parents')} parents and {join_values('candidates')} candidates"
    sizes += f", {join_values('budget')} s a program"
    return rows | {
        "Runs": f"{len(report.runs)}: arm {join_values('arm')}; seed {join_values('seed')}",
        "Each": sizes.replace(".0 s", " s"),
    }
