"""Locks a run directory, loads the run's inputs, and checks that they match those of the stored run."""

import fcntl
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from datetime import date
from pathlib import Path
from typing import Any

from ttme.config.settings import LimitSettings, Settings
from ttme.core.arms import is_method_file
from ttme.evaluation.loading import load_task
from ttme.evaluation.protected_paths import check_protected_paths
from ttme.evaluation.standalone import TASK_COPY_DIRECTORY
from ttme.exceptions import TtmeError, UsageError
from ttme.runs.initial_solution import load_initial_solution, read_initial_solution
from ttme.runs.method_file import load_method_file
from ttme.runs.prompts import load_templates
from ttme.runs.spec import RunInputs
from ttme.runs.task_copy import list_changed_files, load_task_record, restore_search_task
from ttme.store import STORE_FILE, Store
from ttme.tasks.catalog import get_task_name
from ttme.utils.installation import compute_source_hash
from ttme.utils.text import flatten_dict, truncate_text

# Paths may change, because their contents are compared instead. Each launch records its own memory limit.
_MUTABLE_KEYS = {"settings.steps", "settings.task", "settings.prompts", "settings.limits.memory_mb", "task.config"}


def load_inputs(settings: Settings, run_directory: Path) -> RunInputs:
    """Load the files that `settings` names. A started run keeps its stored initial solution."""
    check_protected_paths(settings.sandbox_paths, settings.task, run_directory)
    task = load_task(settings.task, settings.sandbox_runner)
    if store := open_store_if_started(run_directory):
        with closing(store):
            initial_solution = load_initial_solution(store)
            task = restore_search_task(store, task, settings.sandbox_runner)
    else:
        initial_solution = read_initial_solution(settings, task)
    return RunInputs(
        settings=settings,
        task=task,
        initial_solution=initial_solution,
        templates=load_templates(settings.prompts),
        method_file=load_method_file(Path(settings.arm)) if is_method_file(settings.arm) else None,
    )


def get_default_run_directory(settings: Settings) -> Path:
    return Path("runs") / f"{settings.framework}-{get_task_name(settings.task)}-{settings.arm_name}-{settings.seed}"


@contextmanager
def lock_run_directory(run_directory: Path, *, is_study: bool = False) -> Iterator[None]:
    """Create `run_directory` and lock it exclusively. The kernel releases the lock even if this process is killed."""
    lock_path = run_directory / ".lock"
    try:
        _check_nesting(run_directory, is_study)
        run_directory.mkdir(parents=True, exist_ok=True)
        if not lock_path.exists() and not (run_directory / STORE_FILE).exists() and any(run_directory.iterdir()):
            raise UsageError(f"{run_directory} holds other files. Give --out a new or empty directory.")
        lock_file = lock_path.open("a")
        fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        message = f"Another process is running in {run_directory}. Wait for it, or choose another --out."
        raise TtmeError(message) from None
    except OSError as error:
        raise UsageError(f"{run_directory} cannot be a run directory: {error.strerror}.") from None
    with lock_file:
        yield


def _check_nesting(run_directory: Path, is_study: bool) -> None:
    """Raise UsageError if one run would contain another, because run discovery does not descend into a run."""
    if (run_directory / STORE_FILE).exists() and not is_study:
        return
    for path in (run_directory, *run_directory.resolve().parents):
        if (path / STORE_FILE).exists():
            raise UsageError(f"{path} is a run, which cannot contain other runs. Give --out a directory outside it.")
    if not is_study and any(run_directory.glob(f"*/{STORE_FILE}")):
        example = run_directory / "another-run"
        raise UsageError(f"{run_directory} holds other runs. Give --out a new directory, such as {example}.")


def open_store_if_started(run_directory: Path, *, is_writable: bool = False) -> Store | None:
    """Open the store in `run_directory`. Return None if it is missing or its launch failed before any model call."""
    if not (run_directory / STORE_FILE).exists():
        return None
    store = Store.from_directory(run_directory, is_writable=is_writable)
    if store.steps_begun:
        return store
    store.close()
    return None


def list_identity_changes(store: Store, metadata: dict[str, Any], ignored_keys: Collection[str] = ()) -> list[str]:
    stored = flatten_dict({key: store.metadata.load_document(key) for key in metadata})
    current = flatten_dict(metadata)
    for key in stored.keys() ^ current.keys():  # any other key that one side lacks comes from another TTME version
        if key.startswith("settings.method."):
            stored.setdefault(key, "unset")
            current.setdefault(key, "unset")
    mutable_keys = {*_MUTABLE_KEYS, *ignored_keys}
    changes = [
        f"{key.removeprefix('settings.')} was {stored[key]}, and is now {value}"
        for key, value in current.items()
        if stored.get(key, value) != value and key not in mutable_keys and not key.startswith("settings.stop.")
    ]
    begun = store.steps_begun  # for a probe, this counts calls that carry the probed run's step numbers
    if current.get("settings.steps", begun) < begun and not store.metadata.probe:
        changes.append(f"steps was {stored['settings.steps']}, and cannot be fewer than the {begun} that have begun")
    return changes


def apply_stored_limits(settings: Settings, run_directory: Path) -> Settings:
    """Replace each default limit in `settings` with a started run's stored value, because defaults may change."""
    if not (store := open_store_if_started(run_directory)):
        return settings
    with closing(store):
        limits = store.metadata.settings["limits"] | settings.limits.model_dump(exclude_unset=True)
    return settings.model_copy(update={"limits": LimitSettings(**limits)})


def update_stop_settings(run_directory: Path, requested_settings: Settings) -> None:
    """Store `steps` and `stop` from `requested_settings`, which reverts an extension of the run that did no work."""
    with closing(Store.from_directory(run_directory)) as store:
        stop_settings = {key: requested_settings.to_record()[key] for key in ("steps", "stop")}
        if (settings := store.metadata.settings) != settings | stop_settings:
            with lock_run_directory(run_directory):
                store.metadata.put_documents(settings=settings | stop_settings)


def has_source_changed(store: Store) -> bool:
    return any(launch.get("source") != compute_source_hash() for launch in store.metadata.starts[-1:])


def check_run_identity(
    store: Store, metadata: dict[str, Any], built_in_templates: Collection[str] = (), inputs: RunInputs | None = None
) -> None:
    """Raise UsageError if `metadata` differs from the stored run's.

    `built_in_templates` may differ if TTME's source has changed, because the user cannot revert them.
    """
    ignored_keys = [f"prompts.{name}" for name in built_in_templates] if has_source_changed(store) else []
    if inputs and metadata["task"] != store.metadata.load_document("task"):
        is_same_task = metadata["task"] == asdict(load_task_record(store, inputs.settings.sandbox_runner))
        ignored_keys += ["task.sha256", "task.files"] * is_same_task
    if changes := "; ".join(list_identity_changes(store, metadata, ignored_keys)):
        task = inputs.task if inputs else None
        if task and task.user_task and "task." in changes and (files := list_changed_files(store.directory, task)):
            file_names = truncate_text(", ".join(files), 200)
            changes += f" (these differ from the copy in {store.directory / TASK_COPY_DIRECTORY}: {file_names})"
        raise UsageError(f"{store.directory} holds another run: {changes}. Change it back, or use a new --out.")


def get_start_date(run_directory: Path) -> date:
    """Return the date of the first launch. Some chat templates include it, and resumed prompts must be identical."""
    if not (store := open_store_if_started(run_directory)):
        return date.today()
    with closing(store):
        return date.fromisoformat(store.metadata.date)
