"""Scores a stored run on its task's current holdout, which may have been added or changed after the run."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from ttme.config.resolution import SettingsLayer
from ttme.config.settings import Settings
from ttme.evaluation.loading import load_task
from ttme.exceptions import UsageError
from ttme.runner import launch
from ttme.runs.directory import lock_run_directory
from ttme.runs.stored_inputs import load_run_settings
from ttme.search.holdouts import evaluate_holdouts, plan_holdouts, save_holdouts
from ttme.store import HoldoutRecord, Store, open_store
from ttme.tasks.catalog import PAPER_TASKS, Task
from ttme.tasks.holdout import DIRECTORY_FUNCTION, FILE_FUNCTION
from ttme.tasks.task_directory import TaskDirectory
from ttme.utils.log import logger

_TASK_HINT = "Specify the task that has the holdout with --set task=PATH."


def score_on_holdout(run_directory: Path, layers: Sequence[SettingsLayer] = ()) -> dict[str, HoldoutRecord]:
    """Store and return the held-out results of the seed and of each best. The last entry is the final best's."""
    with open_store(run_directory) as store, lock_run_directory(run_directory), launch.wrap_disk_errors(run_directory):
        if not (best_ids := store.steps.list_best_ids(store.steps.finished_count)) or store.metadata.probe:
            raise UsageError(f"{run_directory} has no best candidate to score.")
        settings, task = _load_current_task(store, layers)
        evaluator = settings.create_holdout_evaluator(task)
        assert evaluator
        plan = plan_holdouts(store, evaluator.digest, store.steps.finished_count, should_retry=True)
        records = settings.sandbox_runner.run_attempt(lambda attempt: evaluate_holdouts(evaluator, plan, attempt))
        stored = store.holdouts.list_holdouts()
        if store.metadata.holdout == evaluator.digest:
            records = stored | records
        elif _has_score(stored) and not _has_score(records):
            logger.warning("every evaluation on this holdout failed, so the run keeps the scores of the previous one.")
            return records
        with closing(Store.from_directory(run_directory, is_writable=True)) as writer, writer.begin_transaction():
            save_holdouts(writer, evaluator.digest, records)
    return {candidate_id: records[candidate_id] for candidate_id in best_ids if candidate_id in records}


def _has_score(records: dict[str, HoldoutRecord]) -> bool:
    return any(record.score is not None for record in records.values())


def _load_current_task(store: Store, layers: Sequence[SettingsLayer]) -> tuple[Settings, Task]:
    """Load the task from its original path, because the run's copy has no held-out data."""
    original, record = store.metadata.settings["task"], store.metadata.task
    if original in PAPER_TASKS:
        raise UsageError(f"{original} is one of the paper's tasks, which have no holdout.")
    settings = load_run_settings(store, [("the run", {"task": original}), *layers])
    if settings.task != "demo" and not Path(settings.task).exists():
        raise UsageError(f"{settings.task} does not exist. {_TASK_HINT}")
    task = load_task(settings.task, settings.sandbox_runner)
    if not task.holdout:
        function = f"{DIRECTORY_FUNCTION}(program_path)" if record.is_folder else f"{FILE_FUNCTION}(construction)"
        raise UsageError(f"{settings.task} has no holdout. Define {function} there. {_TASK_HINT}")
    properties = {
        "is a task directory": (record.is_folder, isinstance(task.holdout, TaskDirectory)),
        "MAXIMIZE": (record.maximize, task.maximize),
        "language": (store.metadata.language, task.language.name),
    }
    for name, (old, new) in properties.items():
        if old != new:
            raise UsageError(
                f"{settings.task} is not the run's task: `{name}` was {old}, and is now {new}. {_TASK_HINT}"
            )
    return settings, task
