"""The `ttme verify` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from ttme.cli import options
from ttme.cli.output import print_json, print_text
from ttme.utils.log import logger


def handle_verify(
    task: Annotated[str, Argument(help="ac1, ac2, ac3, erdos, hadamard, demo or a task file.")],
    file: Annotated[Path, Argument(help="The construction: JSON, .npy, text, CSV, Python or a notebook.")],
    entry: Annotated[str | None, Option(metavar="NAME", help="The entry of the file to score.")] = None,
    as_json: options.Json = False,
    seconds: Annotated[float | None, Option(min=0.1, max=86_400, help="Timeout of a task file's score().")] = None,
    python: options.Python = None,
    sandbox_path: Annotated[
        list[Path] | None, Option(metavar="PATH", help="A path that score() can read. Repeat it for more.")
    ] = None,
    no_sandbox: options.NoSandbox = False,
) -> None:
    """Score a construction, in exact arithmetic for the paper's tasks."""
    from ttme.tasks.catalog import PAPER_TASKS
    from ttme.tasks.construction_file import read_construction

    score = reason = None
    is_noisy = False
    if task_spec := PAPER_TASKS.get(task):
        construction = read_construction(file, entry)
        try:
            score = task_spec.compute_exact_score(construction)
        except ValueError as error:
            reason = str(error)
    else:
        from ttme.evaluation.loading import verify_user_construction
        from ttme.evaluation.result import INVALID_PREFIX, are_scores_close
        from ttme.evaluation.sandbox_runner import SandboxRunner
        from ttme.utils.files import make_path_absolute

        sandbox_paths = tuple(make_path_absolute(str(path)) for path in sandbox_path or [])
        runner = SandboxRunner("none" if no_sandbox else "auto", python, sandbox_paths=sandbox_paths)
        task_spec, construction, (first, second) = verify_user_construction(task, file, entry, seconds, runner)
        if first.score is None or second.score is None:
            reason = (first.error or second.error).removeprefix(INVALID_PREFIX)
        elif is_noisy := not are_scores_close(score := first.score, second.score):
            logger.warning(f"score() is noisy. A second call returned {second.score!r}.")
    is_valid = reason is None
    size = len(construction) if isinstance(construction, list) else 1
    if as_json:
        result = {"task": task_spec.name, "valid": is_valid, "score": score, "reason": reason}
        print_json(result | {"maximize": task_spec.maximize, "n": size, "noisy": is_noisy})
    elif is_valid:
        direction = "higher" if task_spec.maximize else "lower"
        print_text(f"{task_spec.name}: valid, score {score!r} ({direction} is better), n = {size:,}")
    else:
        print_text(f"{task_spec.name}: invalid: {reason}")
    if not is_valid:
        raise Exit(1)
