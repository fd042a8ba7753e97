"""Starting a study from Python: `ttme.study`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike, fspath
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import tomli_w

from ttme.analysis.discovery import find_runs
from ttme.api.results import Run
from ttme.api.subprocesses import TTME_COMMAND, build_assignments, convert_settings, run_command
from ttme.config.resolution import build_file_layer
from ttme.exceptions import UsageError

_ORIGIN = "ttme.study"  # in error messages, in place of a study file's path
_SETTING_BY_LIST = {"tasks": "task", "arms": "arm", "models": "model"}


@dataclass(frozen=True)
class Study:
    """A study directory. `ttme.compare` and `ttme.report` accept it."""

    folder: Path

    def __fspath__(self) -> str:
        return str(self.folder)

    @property
    def runs(self) -> dict[str, Run]:
        """Every run in the directory, by name."""
        return {str(path.relative_to(self.folder)): Run(path) for path in find_runs([self.folder])}


def study(
    file: str | PathLike[str] | None = None,
    *,
    out: str | PathLike[str] | None = None,
    framework: str | None = None,
    tasks: Sequence[str | PathLike[str]] | None = None,
    arms: Sequence[str | PathLike[str]] | None = None,
    seeds: Sequence[int] | None = None,
    models: Sequence[str | PathLike[str]] | None = None,
    parallel: int | None = None,
    sweep: Mapping[str, Any] | None = None,
    settings: Mapping[str, Any] | None = None,
    **overrides: Any,
) -> Study:
    """Run a study to completion, or resume the one in `out`, as `ttme study` does.

    Give a study `file`, or its keys as keyword arguments. With `file`, `arms` and `models` select from its lists.
    Any other keyword argument is a setting, as in `ttme.run`.
    Raise `UsageError` for an invalid argument, and `TtmeError` if a run stops early.
    """
    lists = {"tasks": tasks, "arms": arms, "seeds": seeds, "models": models}
    keys = convert_settings({"framework": framework, "parallel": parallel, **lists})
    for key in lists.keys() & keys.keys():
        if not isinstance(keys[key], list) or not keys[key] or None in keys[key]:
            raise UsageError(f"{_ORIGIN}: {key}={keys[key]!r} should be a non-empty list, without None.")
    directory = Path(out).expanduser() if out else Path("runs") / (Path(file).stem if file else "study")
    command = [*TTME_COMMAND, "study", f"--out={directory}", *build_assignments(settings or {})]
    command += build_assignments(overrides)
    with TemporaryDirectory() as temporary_directory:
        definition_path = Path(temporary_directory) / "study.toml"
        if not file:
            definition_path.write_text(_format_study_file(keys, sweep or {}), encoding="utf-8")
        elif conflicts := sorted(keys.keys() - {"arms", "models"}) + ["sweep"] * bool(sweep):
            raise UsageError(f"{_ORIGIN}: {conflicts[0]} comes from {fspath(file)}. Give the file or its keys.")
        else:
            command += [f"--{_SETTING_BY_LIST[key]}={name}" for key, names in keys.items() for name in names]
        command += ["--", str(Path(file).expanduser() if file else definition_path)]
        run_command(command, f"The study in {directory}", {str(definition_path): _ORIGIN, "--set: ": f"{_ORIGIN}: "})
    return Study(directory.absolute())


def _format_study_file(keys: dict[str, Any], sweep: Mapping[str, Any]) -> str:
    """Return the TOML of a study file. Its paths are absolute, so it can be in any directory."""
    document = {key: _resolve_paths(_SETTING_BY_LIST.get(key, key), values) for key, values in keys.items()}
    document["sweep"] = {key: _resolve_paths(key, values) for key, values in convert_settings(sweep).items()}
    try:
        return tomli_w.dumps(document)
    except TypeError:
        raise UsageError(f"{_ORIGIN}: sweep={sweep!r} cannot have None as a value.") from None


def _resolve_paths(setting: str, values: Any) -> Any:
    if not isinstance(values, list):
        return values
    return [build_file_layer(Path.cwd() / _ORIGIN, {setting: value})[1].get(setting, value) for value in values]
