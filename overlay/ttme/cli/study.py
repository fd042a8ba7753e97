"""The `ttme study` command."""

import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ttme.cli import options
from ttme.cli.output import print_text


def handle_study(
    file: Annotated[str, Argument(help="A study file, or one that comes with TTME: small, one_gpu, table1 to table5.")],
    out: Annotated[Path | None, Option(metavar="DIR", help="The study directory. Reuse it to resume.")] = None,
    arm: Annotated[list[str] | None, Option(help="Run only this arm of the study. Repeatable.")] = None,
    model: Annotated[list[str] | None, Option(metavar="ID", help="Run only this model of the study.")] = None,
    endpoint: options.Endpoint = None,
    api: options.Api = None,
    assignment: options.Assignments = None,
    ray: options.Ray = None,
    no_sandbox: options.NoSandbox = False,
    python: options.Python = None,
    dry_run: options.DryRun = False,
    like: options.Like = None,
    tokens_per_second: options.TokenRate = None,
    gpus: options.Gpus = None,
    as_json: options.Json = False,
) -> None:
    """Run tasks x arms x seeds together, or resume them."""
    from rich.console import Console
    from rich.live import Live

    from ttme.cli.interrupts import handle_interrupts
    from ttme.config.resolution import parse_assignments
    from ttme.config.study_file import locate_study, read_study
    from ttme.runner.study import StudyRunner

    options.check_dry_run_options(dry_run, like=like, tokens_per_second=tokens_per_second, gpus=gpus, json=as_json)
    path = locate_study(file)
    cli_layer = options.build_cli_layer(endpoint=endpoint, api=api, ray=ray, python=python, no_sandbox=no_sandbox)
    study = read_study(path, [parse_assignments(assignment or []), cli_layer], arm or (), model or ())
    directory = out or Path("runs") / path.stem
    if dry_run:
        from ttme.cli.dry_run_output import print_dry_run_report
        from ttme.runner.dry_run import plan_study
        from ttme.runner.estimation import Assumptions

        print_dry_run_report(plan_study(study, directory, Assumptions(like, tokens_per_second, gpus)), as_json)
        return
    previous_rows: list[Any] = []
    with handle_interrupts(directory.exists), Live(console=Console(stderr=True), transient=True) as live:

        def show_progress(rows: list[Any]) -> None:
            if sys.stderr.isatty():
                live.update(_render_table(rows))
            elif rows != previous_rows:
                live.console.print(_render_table(rows))
            previous_rows[:] = rows

        runner = StudyRunner(study, directory, show_progress)
        runner.run_study()
    Console().print(_render_table(runner.build_table()))
    print_text(f"Next: ttme compare {directory}, or ttme report {directory}")


def _render_table(rows: list[Any]) -> Any:
    from rich.table import Table
    from rich.text import Text

    from ttme.runner.study import PROGRESS_COLUMNS
    from ttme.utils.text import escape_control_chars

    table = Table(*PROGRESS_COLUMNS, box=None)
    for row in rows:
        table.add_row(*(Text(escape_control_chars(cell)) for cell in row))
    return table
