"""Loads tasks, creates their evaluators and verifies constructions. User code is imported only in the sandbox."""

import asyncio
import json
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from ttme.evaluation.protected_paths import check_protected_paths
from ttme.evaluation.protocol import Attempt, UserEvaluator, get_error_hint
from ttme.evaluation.result import EvaluationResult, parse_job_result
from ttme.evaluation.sandbox_runner import SandboxRunner
from ttme.evaluation.task_directory_evaluator import TaskDirectoryEvaluator
from ttme.evaluation.task_file_evaluator import TASK_MODULE_FILE, TaskFileEvaluator
from ttme.exceptions import UsageError
from ttme.execution import harness
from ttme.execution.types import SCORE_TIMEOUT_SECONDS, Bundle, Job
from ttme.tasks import file_selection
from ttme.tasks.catalog import DEMO_PATH, PAPER_TASKS, Task, get_task_name, locate_task
from ttme.tasks.construction_file import MAX_CONSTRUCTION_BYTES, read_construction
from ttme.tasks.holdout import DIRECTORY_FUNCTION, FILE_FUNCTION, HOLDOUT_DIRECTORY, list_holdout_directories
from ttme.tasks.layout import get_task_directory, is_task_directory
from ttme.tasks.numbers import is_numbers
from ttme.tasks.task_directory import TaskDirectory, load_task_directory
from ttme.tasks.task_file import TaskFile, check_definitions, format_location, read_source
from ttme.utils.files import read_text

IMPORT_TIMEOUT_SECONDS = 600


def load_task(name_or_path: str, sandbox_runner: SandboxRunner) -> Task:
    if name_or_path in PAPER_TASKS:
        return PAPER_TASKS[name_or_path]
    path = locate_task(name_or_path)
    if is_task_directory(path):
        directory = load_task_directory(path)
        has_holdout = _check_holdout(path, directory, DIRECTORY_FUNCTION, directory.defines_holdout)
        holdout = load_task_directory(path, has_holdout=True) if has_holdout else None
        return _attach_holdout(Task(get_task_name(str(path)), True, directory), holdout)
    source = read_source(path)
    if path == DEMO_PATH:  # trusted code, so skip the sandbox's start-up time
        from ttme.tasks import demo

        return Task("demo", demo.MAXIMIZE, TaskFile(source, demo.DESCRIPTION, demo.SEED_PROGRAM, {}))
    selection = file_selection.select_for_task_file(path, source)
    files = selection.files
    values = _load_definitions(path, source, tuple(files.items()), sandbox_runner)
    task_file = TaskFile(source, values["DESCRIPTION"], values["SEED_PROGRAM"], files, selection.list_notices())
    if not _check_holdout(path, task_file, FILE_FUNCTION, values[FILE_FUNCTION]):
        return Task(path.stem, values["MAXIMIZE"], task_file)
    selection = file_selection.select_for_task_file(path, source, has_holdout=True)
    holdout_file = replace(task_file, files=selection.files, notices=selection.list_notices())
    return _attach_holdout(Task(path.stem, values["MAXIMIZE"], task_file), holdout_file)


def _attach_holdout(task: Task, holdout: TaskFile | TaskDirectory | None) -> Task:
    if task.user_task and holdout:
        notices = task.user_task.notices
        notices.extend([f"in the held-out evaluation, {text}" for text in holdout.notices if text not in notices])
    return replace(task, holdout=holdout)


def _check_holdout(path: Path, task: TaskFile | TaskDirectory, function_name: str, is_defined: bool) -> bool:
    """Return whether the task has a holdout. Add a notice to `task` if it has only one part of one."""
    directory = get_task_directory(path)
    if file_selection.is_task_copy(directory):
        if is_defined:
            task.notices.append(f"a run's copy of a task has no held-out data, so {function_name} is not called.")
        return False
    if not is_defined and list_holdout_directories(directory):
        task.notices.append(f"no job can read {HOLDOUT_DIRECTORY}/, since the task does not define {function_name}.")
    return is_defined


def create_evaluator(
    path: str, task: Task, *, budget: float, score_seconds: float, python: str | None, score_metric: str | None = None
) -> UserEvaluator | None:
    """Return the evaluator of a user-defined `task`, or None for a paper task."""
    user_task = task.user_task
    if isinstance(user_task, TaskDirectory):
        return TaskDirectoryEvaluator(
            Path(path), user_task, budget=budget, has_custom_python=bool(python), score_metric=score_metric
        )
    if score_metric:
        raise UsageError(f"score_metric={score_metric} requires a task directory, and {path} is not one.")
    if not user_task:
        return None
    return TaskFileEvaluator(Path(path), user_task, maximize=task.maximize, budget=budget, score_seconds=score_seconds)


def read_task_construction(
    evaluator: TaskFileEvaluator, path: Path, entry: str | None, sandbox_runner: SandboxRunner, option: str = "--entry"
) -> Any:
    """Read a construction from `path`. If the seed's construction is not numeric, return the whole JSON document."""
    document: Any = 0  # numeric, so that read_construction handles any file that is not parsed here
    if entry is None and path.suffix.lower() == ".json":
        with suppress(ValueError, RecursionError):
            document = json.loads(read_text(path, MAX_CONSTRUCTION_BYTES))
    if is_numbers(document):
        evaluator.is_numeric_only = True
    else:
        sandbox_runner.run_attempt(lambda attempt: evaluator.evaluate_seed(attempt, evaluator.seed_program, None))
    return read_construction(path, entry, option) if evaluator.is_numeric_only else document


@lru_cache(maxsize=8)  # a study loads the task once for each run
def _load_definitions(path: Path, source: str, files: tuple[tuple[str, bytes], ...], runner: SandboxRunner) -> Any:
    job = Job(
        harness.read_scripts("describe") | {TASK_MODULE_FILE: source.encode()},
        IMPORT_TIMEOUT_SECONDS,
        output_patterns=(harness.RESULT_FILE,),
        script=harness.get_script_name("describe"),
        bundle=Bundle(dict(files), file_selection.hash_files(dict(files))) if files else None,
    )
    result = runner.run_attempt(lambda attempt: attempt.run_job(job))
    if harness.RESULT_FILE not in result.files:
        raise UsageError(f"{path} cannot be imported in the sandbox. {parse_job_result('', job, result).error}")
    output = json.loads(result.files[harness.RESULT_FILE])
    if "error" in output:
        raise UsageError(f"{format_location(path, output['line'])}: {output['error']}{get_error_hint(output['error'])}")
    check_definitions(path, source, output["names"], output["values"])
    return output["values"] | {FILE_FUNCTION: FILE_FUNCTION in output["names"]}


def verify_user_construction(
    name_or_path: str, file: Path, entry: str | None, timeout_seconds: float | None, sandbox_runner: SandboxRunner
) -> tuple[Task, Any, list[EvaluationResult]]:
    """Return the task, the construction in `file`, and two results for it, which differ if the score is noisy."""
    check_protected_paths(sandbox_runner.sandbox_paths, name_or_path)
    task = load_task(name_or_path, sandbox_runner)
    timeout = timeout_seconds or SCORE_TIMEOUT_SECONDS
    python = sandbox_runner.python
    evaluator = create_evaluator(name_or_path, task, budget=timeout, score_seconds=timeout, python=python)
    if not isinstance(evaluator, TaskFileEvaluator):
        raise UsageError(f"{name_or_path} scores programs, and has no constructions to verify. Use `ttme rerun RUN`.")
    construction = read_task_construction(evaluator, file, entry, sandbox_runner)

    async def score_twice(attempt: Attempt) -> list[EvaluationResult]:
        coroutines = [evaluator.score_construction(attempt, EvaluationResult(""), construction) for _ in range(2)]
        return await asyncio.gather(*coroutines)

    return task, construction, sandbox_runner.run_attempt(score_twice)
