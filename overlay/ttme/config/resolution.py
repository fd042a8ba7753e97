"""Merges settings from files, --set and options with the defaults, and validates the result."""

import difflib
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from ttme.config.defaults import get_defaults
from ttme.config.settings import Settings
from ttme.core.arms import get_arm, is_method_file
from ttme.core.framework_defaults import load_framework_defaults
from ttme.exceptions import UsageError
from ttme.tasks.catalog import PAPER_TASKS
from ttme.training.credentials import is_tinker_configured
from ttme.utils.text import flatten_dict

SettingsLayer = tuple[str, Mapping[str, Any]]  # the origin for error messages, and the values by dotted key

METHOD_PREFIX = "method."  # the rest of such a key names an option of a method file

_PATH_KEYS = ("task", "arm", "prompts", "memory_from", "start_from", "model", "megatron", "python")


def format_suggestion(name: str, valid_names: Iterable[str]) -> str:
    valid_names = list(valid_names)
    matches = [k for k in valid_names if k.endswith(f".{name}")] or difflib.get_close_matches(name, valid_names, n=1)
    return f"Did you mean {matches[0]}?" if matches else f"Choose from {', '.join(valid_names)}."


def get_setting_fields(model: type[BaseModel] = Settings, prefix: str = "") -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, field in model.model_fields.items():
        is_section = isinstance(field.default, BaseModel)
        fields |= get_setting_fields(type(field.default), f"{name}.") if is_section else {prefix + name: field}
    return fields


def build_file_layer(path: Path, values: Mapping[str, Any]) -> SettingsLayer:
    """Return the layer for the settings file `path`, with relative paths resolved against its directory."""
    flat = flatten_dict(values)
    for key in _PATH_KEYS:
        if isinstance(value := flat.get(key), str) and not _is_builtin_name(key, value):
            resolved = path.parent / Path(value).expanduser()
            flat[key] = str(resolved) if resolved.exists() else value
    if isinstance(entries := flat.get("sandbox_paths"), str | list):
        entries = [entries] if isinstance(entries, str) else entries
        flat["sandbox_paths"] = [_join_relative_path(path.parent, entry) for entry in entries]
    return str(path), flat


def _join_relative_path(directory: Path, value: Any) -> Any:
    return str(directory / value) if isinstance(value, str) and value and not value.startswith("~") else value


def parse_assignments(pairs: Iterable[str]) -> SettingsLayer:
    values = {}
    for pair in pairs:
        key, equals, text = (part.strip() for part in pair.partition("="))
        if not equals:
            raise UsageError(f"--set {pair}: write it as KEY=VALUE.")
        try:
            values[key] = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            values[key] = text
    return "--set", values


def resolve_settings(layers: Iterable[SettingsLayer]) -> Settings:
    """Merge `layers` over the defaults, with later layers taking precedence. Raise UsageError for an invalid value."""
    overrides: dict[str, Any] = {}
    origins: dict[str, str] = {}
    fields = get_setting_fields()
    for origin, values in layers:
        for key, value in values.items():
            if key == "method":
                raise UsageError(f"{origin}: choose a method with arm, and set its options as method.KEY.")
            if not key.startswith(METHOD_PREFIX):
                _check_setting(origin, key, value, fields)
            overrides[key] = value
            origins[key] = origin
    framework, task = str(overrides.get("framework")), str(overrides.get("task"))
    if framework not in (frameworks := load_framework_defaults()):
        raise UsageError(f"There is no framework {framework}. {format_suggestion(framework, frameworks)}")
    if task in PAPER_TASKS and task not in (supported_tasks := frameworks[framework].budgets):
        raise UsageError(f"{framework} has no task {task}. It has {', '.join(supported_tasks)} and demo.")
    is_chat = overrides.get("api") == "chat"
    if is_chat and "model" not in overrides:
        raise UsageError("--api chat needs --model, with the name that the server uses.")
    if backend := choose_training_backend(overrides):
        overrides["training.backend"] = backend

    nested: dict[str, Any] = {}
    for key, value in (get_defaults(framework, overrides) | overrides).items():
        section, _, name = key.partition(".") if "." in key else ("", "", key)
        table = nested.setdefault(section, {}) if section else nested
        table[name] = value if is_chat and key == "model" else _to_absolute_path(key, value)
    try:
        return Settings(**nested)
    except ValidationError as error:
        raise UsageError("\n".join(_format_validation_error(problem, origins) for problem in error.errors())) from None


def _check_setting(origin: str, key: str, value: Any, fields: Mapping[str, Any]) -> None:
    if key not in fields:
        raise UsageError(f"{origin}: there is no setting {key}. {format_suggestion(key, fields)}")
    if isinstance(value, bool) and fields[key].annotation is not bool and not key.endswith("thinking"):
        raise UsageError(f"{origin}: {key} cannot be true or false.")


def choose_training_backend(overrides: Mapping[str, Any]) -> str | None:
    """Resolve training.backend=auto. Return None for an arm or a framework that has no such choice."""
    defaults = load_framework_defaults()[overrides["framework"]]
    if not get_arm(str(overrides.get("arm"))).has_training or "training.backend" not in defaults.specific_settings:
        return None
    if (backend := overrides.get("training.backend", "auto")) != "auto":
        return backend
    uses_tinker = overrides.get("training.url") or (not overrides.get("endpoint") and is_tinker_configured())
    return "tinker" if uses_tinker else "local"


def _is_builtin_name(key: str, value: str) -> bool:
    """Return whether `value` names a built-in arm or task, which takes precedence over a file of that name."""
    if key == "arm":
        return not is_method_file(value)
    return key == "task" and (value in PAPER_TASKS or value == "demo")


def _to_absolute_path(key: str, value: Any) -> Any:
    """Make the value of a path setting absolute, so that a run resumes from any working directory."""
    if key in _PATH_KEYS and isinstance(value, str) and value:
        path = Path(value).expanduser()
        if key == "python":  # a virtual environment's interpreter is a symlink, which must not be resolved
            return str(path.absolute()) if path.exists() else value
        return str(path.resolve()) if path.exists() and not _is_builtin_name(key, value) else value
    return value


def _format_validation_error(error: Mapping[str, Any], origins: Mapping[str, str]) -> str:
    key = ".".join(part for part in error["loc"] if isinstance(part, str))
    message = error["msg"].removeprefix("Value error, ")
    return f"{origins.get(key, 'settings')}: {key}: {message}." if key else f"{message}."
