"""Loads a stored run's settings and task to repeat part of it, and records which executable inputs the user trusts."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ttme.config.resolution import METHOD_PREFIX, SettingsLayer, get_setting_fields, resolve_settings
from ttme.config.settings import Settings
from ttme.evaluation.loading import load_task
from ttme.evaluation.protected_paths import check_protected_paths
from ttme.exceptions import UsageError
from ttme.runs.spec import build_task_record
from ttme.runs.task_copy import get_task_setting, load_task_record
from ttme.store import Store
from ttme.tasks.catalog import Task
from ttme.utils.files import get_cache_directory
from ttme.utils.text import flatten_dict

# These settings name inputs that are already in the store, or apply only to the original search.
_EXCLUDED_PREFIXES = ("arm", "memory_from", "start_from", "start_entry", "stop.", "training.")


def load_run_settings(
    store: Store, layers: Sequence[SettingsLayer], excluded_prefixes: tuple[str, ...] = ()
) -> Settings:
    """Return the run's settings with arm=none, without keys that start with `excluded_prefixes`, under `layers`."""
    stored = flatten_dict(store.metadata.settings)
    prefixes = _EXCLUDED_PREFIXES + excluded_prefixes
    values = {key: stored[key] for key in stored.keys() & get_setting_fields() if not key.startswith(prefixes)}
    values |= {key: value for key, value in stored.items() if key.startswith(METHOD_PREFIX)}
    python = store.metadata.starts[-1].get("python") if store.metadata.starts else None
    if python and not any("python" in overrides for _, overrides in layers):
        if not is_trusted_input(python):
            raise UsageError(f"The run's programs ran on {python}. Specify a Python with its packages: --python PATH")
        values["python"] = python
    sandbox_paths = store.metadata.starts[-1].get("sandbox_paths") if store.metadata.starts else None
    if sandbox_paths and not any("sandbox_paths" in overrides for _, overrides in layers):
        if not is_trusted_input(_format_sandbox_paths(sandbox_paths)):
            raise UsageError(
                f"The run's programs could read {', '.join(sandbox_paths)}. "
                "Specify this machine's paths: --set sandbox_paths=PATH,PATH"
            )
        values["sandbox_paths"] = sandbox_paths
    settings = resolve_settings([("the run", values | {"arm": "none", "task": get_task_setting(store)}), *layers])
    for task in (settings.task, store.metadata.settings["task"]):
        if task == settings.task or Path(task).exists():
            check_protected_paths(settings.sandbox_paths, task, store.directory)
    return settings


def load_original_task(store: Store, settings: Settings) -> Task:
    old = load_task_record(store, settings.sandbox_runner)
    task = load_task(settings.task, settings.sandbox_runner)
    new = build_task_record(task)
    if new.sha256 != old.sha256 or (old.files and new.files != old.files) or (not old.sha256 and new.name != old.name):
        raise UsageError(f"{settings.task} differs from the run's task. Specify the original with --set task=PATH.")
    return replace(task, name=old.name)


def trust_inputs(*texts: str | None) -> None:
    """Mark each of `texts`, an interpreter path or a method's source, as trusted by this user."""
    for text in filter(None, texts):
        with suppress(OSError):  # with a read-only cache, the user must specify the input again
            _get_marker_path(text).parent.mkdir(parents=True, exist_ok=True)
            _get_marker_path(text).touch()


def trust_sandbox_paths(sandbox_paths: Sequence[str]) -> None:
    if sandbox_paths:
        trust_inputs(_format_sandbox_paths(sandbox_paths))


def _format_sandbox_paths(sandbox_paths: Sequence[str]) -> str:
    return "\0".join(["sandbox_paths", *sandbox_paths])


def is_trusted_input(text: str) -> bool:
    return _get_marker_path(text).exists()


def _get_marker_path(text: str) -> Path:
    return get_cache_directory() / "trusted" / hashlib.sha256(text.encode(errors="replace")).hexdigest()
