"""The paths of a task and of a run that no sandbox path may expose."""

from collections.abc import Sequence
from pathlib import Path

from ttme.exceptions import UsageError
from ttme.execution.sandbox.environment import list_readable_paths
from ttme.execution.sandbox_paths import check_sandbox_paths
from ttme.tasks.catalog import PAPER_TASKS, locate_task
from ttme.tasks.holdout import list_holdout_paths
from ttme.tasks.layout import get_task_directory, is_task_directory


def check_protected_paths(sandbox_paths: Sequence[str], task: str, run_directory: Path | None = None) -> None:
    """Raise UsageError if `sandbox_paths` is invalid, or exposes `run_directory` or the private files of `task`."""
    path = None if task in PAPER_TASKS else locate_task(task)
    holdout_paths = list_holdout_paths(get_task_directory(path)) if path else []
    for readable_path in list_readable_paths() if holdout_paths else ():
        if exposed := next((holdout for holdout in holdout_paths if holdout.is_relative_to(readable_path)), None):
            raise UsageError(f"Every program can read {readable_path}, so move the held-out data in {exposed}.")
    protected = {run_directory: "the run directory"} if run_directory else {}
    protected |= dict.fromkeys(holdout_paths, "the task's held-out data")
    check_sandbox_paths(sandbox_paths, protected)
    if path and is_task_directory(path):
        for sandbox_path in sandbox_paths:
            if get_task_directory(path).resolve().is_relative_to(Path(sandbox_path).resolve()):
                raise UsageError(
                    f"sandbox_paths: {sandbox_path} contains the task directory, whose files may have credentials. "
                    "List only the subdirectories and files that programs need."
                )
