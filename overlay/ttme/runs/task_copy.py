"""The copy of a user task in the run directory, which allows a rerun or a probe after the original has changed."""

import os
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from ttme.evaluation.loading import load_task
from ttme.evaluation.sandbox_runner import SandboxRunner
from ttme.evaluation.standalone import TASK_COPY_DIRECTORY
from ttme.evaluation.task_file_evaluator import TASK_MODULE_FILE
from ttme.execution.pool.job_directory import write_files
from ttme.runs.spec import build_task_record
from ttme.store import Store
from ttme.store.metadata import TaskRecord
from ttme.tasks.catalog import PAPER_TASKS, Task
from ttme.tasks.file_selection import MANIFEST_FILE, read_task_copy
from ttme.tasks.holdout import differs_only_in_holdout
from ttme.tasks.layout import CONFIG_DIRECTORY
from ttme.tasks.task_directory import TaskDirectory
from ttme.tasks.task_file import TaskFile
from ttme.utils.files import replace_atomically


def save_task_copy(run_directory: Path, task: Task) -> None:
    if task.user_task:
        write_task_files(run_directory, _get_task_files(task))


def list_changed_files(run_directory: Path, task: Task) -> list[str]:
    """Return the names of the files of `task` that differ from the run's copy, or [] if there is no copy."""
    if not (run_directory / TASK_COPY_DIRECTORY / MANIFEST_FILE).is_file():
        return []
    stored, current = read_task_copy(run_directory / TASK_COPY_DIRECTORY), _get_task_files(task)
    names = sorted(name for name in stored.keys() | current.keys() if stored.get(name) != current.get(name))
    return [f"{task.name}.py" if name == TASK_MODULE_FILE else name for name in names]


def _get_task_files(task: Task) -> Mapping[str, bytes]:
    if isinstance(task.user_task, TaskFile):
        return {**task.user_task.files, TASK_MODULE_FILE: task.user_task.source.encode()}
    return task.user_task.files if task.user_task else {}


def delete_task_copy(run_directory: Path) -> None:
    if (run_directory / TASK_COPY_DIRECTORY / MANIFEST_FILE).is_file():
        shutil.rmtree(run_directory / TASK_COPY_DIRECTORY)


def write_task_files(run_directory: Path, files: Mapping[str, bytes]) -> None:
    """Create the task copy from `files` unless it exists. The write is atomic, so an existing copy is complete."""
    if not (run_directory / TASK_COPY_DIRECTORY).exists():
        with replace_atomically(run_directory / TASK_COPY_DIRECTORY) as temporary_directory:
            write_files(temporary_directory, {**files, MANIFEST_FILE: b"\0".join(map(os.fsencode, files))})


def load_task_record(store: Store, sandbox_runner: SandboxRunner) -> TaskRecord:
    """Return the run's task record. Store format 3 hashed more files, so its record is recomputed from the copy."""
    record = store.metadata.task
    if store.metadata.task_selection or (copy_path := get_task_setting(store)) == store.metadata.settings["task"]:
        return record
    return replace(build_task_record(load_task(copy_path, sandbox_runner)), name=record.name)


def get_task_setting(store: Store) -> str:
    """Return the path of the run's task copy, or the original setting if it has none (built-in tasks, older stores)."""
    original = store.metadata.settings["task"]
    copy_directory = store.directory.absolute() / TASK_COPY_DIRECTORY
    if original in (*PAPER_TASKS, "demo") or not (copy_directory / MANIFEST_FILE).is_file():
        return original
    task = store.metadata.task
    return str(copy_directory / (_sanitize_config_name(task.config or "") if task.is_folder else TASK_MODULE_FILE))


def _sanitize_config_name(name: str) -> Path:
    """Return a path inside the task's copy, even if an untrusted store has another `name`."""
    return Path(CONFIG_DIRECTORY if name.startswith(f"{CONFIG_DIRECTORY}/") else "", Path(name).name)


def restore_search_task(store: Store, task: Task, sandbox_runner: SandboxRunner) -> Task:
    """If `task` differs from the run's copy only in its holdout, return the copy with that holdout. Else `task`."""
    source_name = task.user_task.evaluator_name if isinstance(task.user_task, TaskDirectory) else TASK_MODULE_FILE
    copy_directory = store.directory / TASK_COPY_DIRECTORY
    if not task.user_task or not (copy_directory / MANIFEST_FILE).is_file():
        return task
    if build_task_record(task) == store.metadata.task:
        return task
    stored, current = read_task_copy(copy_directory), dict(_get_task_files(task))
    old_source, new_source = (files.pop(source_name, b"").decode(errors="replace") for files in (stored, current))
    if not task.holdout or stored != current or not differs_only_in_holdout(old_source, new_source):
        return task
    original = load_task(get_task_setting(store), sandbox_runner).user_task
    assert original
    return replace(task, user_task=replace(original, notices=task.user_task.notices))
