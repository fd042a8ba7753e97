"""The `ttme run` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ttme.cli import options
from ttme.cli.output import print_json, print_text
from ttme.core.arms import ARMS


def handle_run(
    framework: Annotated[str, Argument(help="tttdiscover or thetaevolve.")],
    task: Annotated[
        str | None, Option(metavar="NAME_OR_PATH", help="A paper task, demo, a task file or a task directory.")
    ] = None,
    arm: Annotated[str | None, Option(metavar="NAME_OR_FILE", help=f"{', '.join(ARMS)}, or a method file.")] = None,
    model: Annotated[str | None, Option(metavar="ID", help="A hub id, a directory or a served model name.")] = None,
    endpoint: options.Endpoint = None,
    api: options.Api = None,
    thinking: Annotated[str | None, Option(metavar="on|off|TOKENS", help="Switch or cap the model's thinking.")] = None,
    steps: Annotated[int | None, Option(help="Search steps.")] = None,
    parents: Annotated[int | None, Option(help="Parents per step.")] = None,
    candidates: Annotated[int | None, Option(help="Candidates per parent (B).")] = None,
    budget: Annotated[float | None, Option(metavar="SECONDS", help="Time limit per program.")] = None,
    seed: Annotated[int | None, Option(help="The run's seed.")] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="The run directory. Reuse it to resume.")] = None,
    config: Annotated[Path | None, Option(metavar="FILE.toml", help="A file of settings.")] = None,
    assignment: options.Assignments = None,
    prompts: Annotated[str | None, Option(metavar="DIR", help="Templates that override the built-in ones.")] = None,
    memory_from: Annotated[str | None, Option(metavar="RUN_OR_FILE", help="Start with these memories.")] = None,
    start_from: Annotated[
        str | None, Option(metavar="RUN_OR_FILE", help="A construction, program or run to start from.")
    ] = None,
    python: options.Python = None,
    ray: options.Ray = None,
    no_sandbox: options.NoSandbox = False,
    allow_modified: Annotated[bool, Option("--allow-modified", help="Run even if the audit fails.")] = False,
    dry_run: options.DryRun = False,
    like: options.Like = None,
    tokens_per_second: options.TokenRate = None,
    gpus: options.Gpus = None,
    as_json: options.Json = False,
) -> None:
    """Run a search, or resume one."""
    from ttme.cli.interrupts import exit_process, handle_interrupts

    options.check_dry_run_options(dry_run, like=like, tokens_per_second=tokens_per_second, gpus=gpus)
    store_paths: list[Path] = []
    with handle_interrupts(lambda: any(path.exists() for path in store_paths)):
        from ttme.analysis.summary_text import format_summary
        from ttme.api.results import load
        from ttme.config import resolution
        from ttme.runner import launch
        from ttme.runs.directory import get_default_run_directory
        from ttme.store import STORE_FILE
        from ttme.utils.files import read_toml

        cli_layer = options.build_cli_layer(
            framework=framework,
            task=task,
            arm=arm,
            model=model,
            endpoint=endpoint,
            steps=steps,
            parents=parents,
            candidates=candidates,
            budget=budget,
            seed=seed,
            prompts=prompts,
            memory_from=memory_from,
            start_from=start_from,
            python=python,
            ray=ray,
            api=api,
            thinking=thinking,
            no_sandbox=no_sandbox,
            allow_modified=allow_modified or None,
        )
        layers = [resolution.build_file_layer(config, read_toml(config))] if config else []
        settings = resolution.resolve_settings([*layers, resolution.parse_assignments(assignment or []), cli_layer])
        directory = out or get_default_run_directory(settings)
        if dry_run:
            from ttme.cli.dry_run_output import print_dry_run_report
            from ttme.runner.dry_run import plan_run
            from ttme.runner.estimation import Assumptions

            print_dry_run_report(plan_run(settings, directory, Assumptions(like, tokens_per_second, gpus)), as_json)
            return
        store_paths.append(directory / STORE_FILE)
        launch.launch_run(settings, directory)
        summary = load(directory).summary
        print_json(summary) if as_json else print_text(format_summary(summary))
    exit_process(0)
