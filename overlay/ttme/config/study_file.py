"""Parses a study file and expands its models x tasks x arms x seeds x swept values into per-run settings."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, StrictInt, ValidationError

from ttme.config import resolution
from ttme.config.resolution import METHOD_PREFIX, SettingsLayer, build_file_layer, format_suggestion
from ttme.config.settings import ArmOrFile, Framework, RuntimeSettings, Settings
from ttme.core.arms import can_affect_arm, get_arm, get_arm_name, is_method_file
from ttme.exceptions import UsageError
from ttme.methods.settings import SettingsSection
from ttme.tasks.catalog import get_task_name
from ttme.utils.files import DATA_DIRECTORY, read_toml
from ttme.utils.text import flatten_dict

MAX_RUNS = 1000


class StudyFile(SettingsSection):
    """The schema of a study file."""

    framework: Framework
    tasks: Annotated[list[str], Field(min_length=1)]
    arms: Annotated[list[ArmOrFile], Field(min_length=1)]
    seeds: Annotated[list[StrictInt], Field(min_length=1)]
    models: tuple[str, ...] = ()
    parallel: int = Field(default=8, ge=1)
    settings: dict[str, Any] = Field(default_factory=dict)
    sweep: dict[str, Any] = Field(default_factory=dict)


@dataclass(frozen=True)
class Study:
    """The runs of a study, and their concurrency limit."""

    runs: dict[str, Settings]  # by directory name
    max_parallel_runs: int


def locate_study(name: str) -> Path:
    """Return the path of the bundled study `name`. If there is none, or `name` is a file, return it as a path."""
    bundled = {path.stem: path for path in sorted((DATA_DIRECTORY / "experiments").glob("*.toml"))}
    return bundled[name] if name in bundled and not Path(name).is_file() else Path(name)


def read_study(
    path: Path, overrides: Sequence[SettingsLayer], arms: Sequence[str] = (), models: Sequence[str] = ()
) -> Study:
    """Expand the study file `path` into runs. Non-empty `arms` and `models` filter the study's lists."""
    study = _parse_study_file(path)
    axes: dict[str, Sequence[Any]] = {
        "model": _filter_axis(path, "model", study.models, models) or [None],
        "task": study.tasks,
        "seed": study.seeds,
        "arm": _filter_axis(path, "arm", study.arms, arms),
    }
    layers = [build_file_layer(path, study.settings), *overrides]
    axis_keys = {"framework", "task", "arm", "seed"} | ({"model"} if study.models else set())
    for origin, values in layers:
        if conflicts := sorted(values.keys() & axis_keys):
            raise UsageError(f"{origin}: {conflicts[0]} is set by the study's own lists.")
    sweep = _check_sweep(path, study, axis_keys, layers)
    runs_per_seed = sum(prod(map(len, _filter_sweep(sweep, arm).values())) for arm in axes["arm"])
    if len(axes["model"]) * len(study.tasks) * len(study.seeds) * runs_per_seed > MAX_RUNS:
        raise UsageError(f"{path}: more than the limit of {MAX_RUNS} runs.")

    runs = {}
    for point in _iter_combinations(axes):
        axis_values = {key: value for key, value in point.items() if value is not None}
        axis_layer = build_file_layer(path, {"framework": study.framework} | axis_values)
        unused = _get_unused_prefixes(study.framework, point["arm"], layers)
        # If no arm is a method file, the options stay, so that the run rejects them.
        unused += (METHOD_PREFIX,) * (not is_method_file(point["arm"]) and any(map(is_method_file, study.arms)))
        shared = [(origin, {k: v for k, v in values.items() if not k.startswith(unused)}) for origin, values in layers]
        parts = [Path(point["model"]).name.replace(":", "-")] if point["model"] else []
        parts += [get_task_name(str(axis_layer[1]["task"])), get_arm_name(point["arm"])]
        for swept in _iter_combinations(_filter_sweep(sweep, point["arm"])):
            name = "-".join([*parts, *(_format_sweep_label(*pair) for pair in swept.items()), str(point["seed"])])
            if name in runs:
                hint = "List each model, task, arm, seed and value once."
                raise UsageError(f"{path}: two runs would be called {name}. {hint}")
            runs[name] = resolution.resolve_settings([*shared, build_file_layer(path, swept), axis_layer])
    return Study(runs, study.parallel)


def _get_unused_prefixes(framework: str, arm: str, layers: Sequence[SettingsLayer]) -> tuple[str, ...]:
    """Return the prefixes of the shared settings that do not apply to `arm`."""
    if not get_arm(arm).has_training:
        return "megatron", "training."
    overrides = {key: value for _, values in layers for key, value in values.items()}
    # A study's endpoint serves its frozen arms, so it does not select the local back end.
    backend = resolution.choose_training_backend(overrides | {"framework": framework, "arm": arm, "endpoint": None})
    shares_endpoint = backend == "local" and overrides.get("api") != "chat"
    return () if shares_endpoint else ("endpoint", "api", "chat.", "vllm_flags")


def _check_sweep(
    path: Path, study: StudyFile, axis_keys: set[str], layers: list[SettingsLayer]
) -> dict[str, list[Any]]:
    sweep = flatten_dict(study.sweep)
    for key, values in sweep.items():
        problem = None
        if not isinstance(values, list) or not values:
            problem = "should be a list of values, such as [1, 2]"
        elif key in axis_keys or key == "model":
            problem = "is set by the study's own lists"
        elif key in ("steps", "training.url", *RuntimeSettings.model_fields) or key.startswith("stop."):
            problem = "changes only a run's length or speed"
        elif origin := next((origin for origin, layer in layers if key in layer), None):
            problem = f"is also set by {'[settings]' if origin == str(path) else origin}"
        elif not any(can_affect_arm(key, arm) for arm in study.arms):
            problem = "affects none of the study's arms"
        if problem:
            raise UsageError(f"{path}: sweep: {key} {problem}.")
    return sweep


def _filter_sweep(sweep: dict[str, list[Any]], arm: str) -> dict[str, list[Any]]:
    """Drop the settings that cannot affect `arm`, so that it runs once for all their values."""
    return {key: values for key, values in sweep.items() if can_affect_arm(key, arm)}


def _iter_combinations(axes: Mapping[str, Sequence[Any]]) -> Iterator[dict[str, Any]]:
    return (dict(zip(axes, values, strict=True)) for values in product(*axes.values()))


def _format_sweep_label(key: str, value: Any) -> str:
    name = key.removeprefix("memory.").removeprefix(METHOD_PREFIX)
    return re.sub(r"[^\w.=+-]+", "_", f"{name}={str(value).lower()[-40:]}")


def _parse_study_file(path: Path) -> StudyFile:
    values = read_toml(path)
    for key in values.keys() - StudyFile.model_fields.keys():
        raise UsageError(f"{path}: there is no key {key}. {format_suggestion(key, StudyFile.model_fields)}")
    try:
        return StudyFile(**values)
    except ValidationError as error:
        lines = [f"{path}: {e['loc'][0]}: {e['msg'].removeprefix('Value error, ')}." for e in error.errors()]
        raise UsageError("\n".join(lines)) from None


def _filter_axis(path: Path, axis_name: str, available: Sequence[str], requested: Sequence[str]) -> Sequence[str]:
    for name in requested:
        if name not in available and name not in map(get_arm_name, available):
            hint = format_suggestion(name, available) if available else ""
            raise UsageError(f"{path} lists no {axis_name} {name}. {hint}")
    return [name for name in available if name in requested or get_arm_name(name) in requested or not requested]
