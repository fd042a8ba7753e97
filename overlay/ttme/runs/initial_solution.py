"""Reads, stores and loads the initial solution from --start-from, which replaces the task's seed."""

import re
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from ttme.config.settings import Settings
from ttme.core.packed import PackedData
from ttme.evaluation.loading import read_task_construction
from ttme.evaluation.standalone import unwrap_program
from ttme.evaluation.task_file_evaluator import TaskFileEvaluator
from ttme.exceptions import UsageError
from ttme.store import STORE_FILE, Store, compute_digest, encode_text
from ttme.tasks.catalog import Task
from ttme.tasks.construction_file import MAX_CONSTRUCTION_BYTES, read_construction
from ttme.tasks.numbers import check_json
from ttme.tasks.task_directory import TaskDirectory
from ttme.utils.files import read_text

_ENTRY_OPTION = "--set start_entry=NAME"
_PROGRAM_PATTERN = re.compile(
    r"^def (solve|run|propose_candidate|construct_function)\s*\(|save_search_results", re.MULTILINE
)


@dataclass(frozen=True)
class InitialSolution:
    """A program, a construction or both. A construction is scored directly; a program without one is run first."""

    code: str | None = None
    construction: PackedData | None = None

    @property
    def digest(self) -> str:
        return compute_digest(encode_text(self.code or "") + (self.construction.data if self.construction else b""))[:8]

    def save_to_store(self, store: Store) -> None:
        code = self.code and store.blobs.put_text(self.code)
        construction = self.construction and store.blobs.put_packed(self.construction)
        store.metadata.put_documents(start={"digest": self.digest, "code": code, "construction": construction})


def load_initial_solution(store: Store) -> InitialSolution | None:
    if not (record := store.metadata.start):
        return None
    return InitialSolution(store.blobs.get_text(record["code"]) or None, store.blobs.get_packed(record["construction"]))


def read_initial_solution(settings: Settings, task: Task) -> InitialSolution | None:
    if not settings.start_from:
        return None
    path = Path(settings.start_from)
    needs_program = isinstance(task.user_task, TaskDirectory)
    if path.is_dir() or path.name == STORE_FILE:
        solution = _load_best_solution(path if path.is_dir() else path.parent, settings, task)
    elif isinstance(task.user_task, TaskDirectory) and not task.language.is_python:
        if path.suffix not in (suffix := task.language.suffix, Path(task.user_task.seed_name).suffix):
            raise UsageError(
                f"{path}: the task's programs are {task.language.name}, so start_from takes a {suffix} file or a run."
            )
        solution = InitialSolution(code=read_text(path, MAX_CONSTRUCTION_BYTES).strip("\n"))
    elif path.suffix == ".py" and (needs_program or _PROGRAM_PATTERN.search(read_text(path, MAX_CONSTRUCTION_BYTES))):
        solution = InitialSolution(code=unwrap_program(read_text(path, MAX_CONSTRUCTION_BYTES)).strip("\n"))
    elif needs_program:
        raise UsageError(f"{path}: a task directory evaluates programs, so start_from takes a .py file or a run.")
    else:
        solution = InitialSolution(construction=_read_valid_construction(path, settings, task))
    if solution.code is not None and not solution.code.strip():
        raise UsageError(f"{path} holds no program.")
    return solution


def _read_valid_construction(path: Path, settings: Settings, task: Task) -> PackedData:
    if isinstance(evaluator := settings.create_evaluator(task), TaskFileEvaluator):
        value = read_task_construction(evaluator, path, settings.start_entry, settings.sandbox_runner, _ENTRY_OPTION)
    else:
        value = read_construction(path, settings.start_entry, _ENTRY_OPTION)
    try:
        check_json(value) if task.user_task else task.compute_exact_score(value)
    except ValueError as error:
        raise UsageError(f"{path} is not a valid construction for {task.name}: {error}.") from None
    return PackedData.from_value(value)


def _load_best_solution(run_directory: Path, settings: Settings, task: Task) -> InitialSolution:
    with closing(Store.from_directory(run_directory)) as store:
        source_task = store.metadata.task
        if (not task.user_task or not source_task.sha256) and source_task.name != task.name:
            raise UsageError(f"{run_directory} is a run of {source_task.name}, not of {task.name}.")
        if (language := store.metadata.language) != task.language.name:
            raise UsageError(f"{run_directory} has {language} programs, and {task.name} needs {task.language.name}.")
        best = store.steps.get_best_digests(store.steps.get_best_after(store.steps.finished_count - 1))
        if not store.steps.finished_count or not best:
            raise UsageError(f"{run_directory} has no best result to start from.")
        # The two frameworks' programs for a paper task are incompatible.
        is_compatible = task.user_task or store.metadata.settings["framework"] == settings.framework
        construction = None if isinstance(task.user_task, TaskDirectory) else store.blobs.get_packed(best.construction)
        return InitialSolution((store.blobs.get_text(best.code) or None) if is_compatible else None, construction)
