"""The `ttme doctor` command."""

from typing import Annotated

from typer import Exit, Option

from ttme.cli import options
from ttme.cli.output import print_text


def handle_doctor(
    framework: Annotated[str | None, Option(metavar="NAME", help="The framework of the run that you plan.")] = None,
    task: Annotated[str | None, Option(metavar="NAME_OR_PATH", help="Its task. Default: every paper task.")] = None,
    arm: Annotated[str | None, Option(metavar="NAME", help="Its arm. ttt adds the training checks.")] = None,
    steps: Annotated[int | None, Option(help="Its steps.")] = None,
    parents: Annotated[int | None, Option(help="Its parents per step.")] = None,
    candidates: Annotated[int | None, Option(help="Its candidates per parent.")] = None,
    budget: Annotated[float | None, Option(metavar="SECONDS", help="Its time limit per program.")] = None,
    endpoint: options.Endpoint = None,
    model: Annotated[str | None, Option(metavar="ID", help="The model that the endpoint should serve.")] = None,
    api: options.Api = None,
    ray: options.Ray = None,
    assignment: options.Assignments = None,
) -> None:
    """Check this machine, and say how to fix what is wrong."""
    from ttme.config.resolution import parse_assignments, resolve_settings
    from ttme.core.framework_defaults import load_framework_defaults
    from ttme.runner.doctor import run_checks

    sizes = {"steps": steps, "parents": parents, "candidates": candidates, "budget": budget}
    cli_layer = options.build_cli_layer(task=task, arm=arm, endpoint=endpoint, model=model, api=api, ray=ray, **sizes)
    layers = [parse_assignments(assignment or []), cli_layer]
    overrides = {key: value for _, values in layers for key, value in values.items()}
    paper_tasks = {name: defaults.budgets for name, defaults in load_framework_defaults().items()}
    names = [framework] if framework else list(paper_tasks)
    planned = [{"framework": name, "task": task_name} for name in names for task_name in paper_tasks.get(name, {})]
    if "task" in overrides or not planned:
        matching_names = [run["framework"] for run in planned if run["task"] == overrides.get("task")]
        planned = [{"framework": name} for name in matching_names or names[:1]]
    has_failed = False
    for result in run_checks([resolve_settings([*layers, ("doctor", run)]) for run in planned]):
        print_text(f"{result.status:<5} {result.name:<12} {result.detail}")
        for line in result.hint.splitlines():
            print_text(f"{'':19}{line}")
        has_failed |= result.status == "fail"
    raise Exit(int(has_failed))
