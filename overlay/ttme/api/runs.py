"""Starting a run from Python: `ttme.run`."""

from os import PathLike
from pathlib import Path
from typing import Any

from ttme.api.results import Run, load
from ttme.api.subprocesses import convert_settings, run_command
from ttme.config import resolution
from ttme.runner import launch
from ttme.runs.directory import apply_stored_limits, get_default_run_directory
from ttme.utils.files import read_toml


def run(
    framework: str,
    *,
    out: str | PathLike[str] | None = None,
    config: str | PathLike[str] | None = None,
    **settings: Any,
) -> Run:
    """Run a search to completion, or resume the one in `out`, as `ttme run` does.

    `settings` are those of docs/settings.md, with a dict for each section: `memory={"interval": 1}`.
    The search runs in a child process, so runs cannot affect each other. It stops if the calling process exits.
    Raise `UsageError` for an invalid argument, and `TtmeError` if the run stops early.
    """
    overrides = convert_settings(settings)
    file_layers = [resolution.build_file_layer(Path(config), read_toml(Path(config)))] if config else []
    resolved = resolution.resolve_settings([*file_layers, ("ttme.run", overrides | {"framework": framework})])
    run_directory = Path(out).expanduser() if out else get_default_run_directory(resolved)
    command = launch.build_run_command(apply_stored_limits(resolved, run_directory), run_directory)
    run_command(command, f"The run in {run_directory}")
    return load(run_directory)
