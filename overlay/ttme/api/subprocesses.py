"""Runs a `ttme` command in a child process for the Python interface, since upstream allows one search per process."""

import json
import os
import re
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

from ttme.exceptions import TtmeError, UsageError
from ttme.utils.processes import supervise_process
from ttme.utils.text import flatten_dict

TTME_COMMAND = (sys.executable, "-P", "-m", "ttme")
_ERROR_PREFIX_PATTERN = re.compile(r"^[eE]rror: ", re.MULTILINE)  # the capital is Typer's
_RESUME_HINT_PATTERN = re.compile(r"To resume, run the same command:\n.*")


def convert_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return `settings` as JSON values by dotted key, without those that are None. Raise UsageError for other types."""
    converted = {}
    for key, value in flatten_dict(settings).items():
        try:
            converted[key] = json.loads(json.dumps(value, default=_convert_value, allow_nan=False))
        except (TypeError, ValueError):
            raise UsageError(f"{key}={value!r} should be a string, a path, a finite number or a list.") from None
    return {key: value for key, value in converted.items() if value is not None}


def _convert_value(value: Any) -> Any:
    if isinstance(value, range):
        return list(value)
    return value.tolist() if hasattr(value, "tolist") else os.fspath(value)  # NumPy's arrays and scalars have `tolist`


def build_assignments(settings: Mapping[str, Any]) -> list[str]:
    return [f"--set={key}={json.dumps(value, ensure_ascii=False)}" for key, value in convert_settings(settings).items()]


def run_command(command: Sequence[str], description: str, replacements: Mapping[str, str] | None = None) -> None:
    """Run `command`, and copy its output to `sys.stderr`, which a notebook displays. Raise the error that it prints.

    `description` names the work if it crashes. `replacements` are applied to its output.
    """
    output = ""
    exit_code = None
    with (
        NamedTemporaryFile("r", encoding="utf-8", errors="replace") as log,
        supervise_process(command, Path(log.name), {"PYTHONIOENCODING": "utf-8"}) as child,
    ):
        while exit_code is None:
            time.sleep(0.05)
            exit_code = child.poll()
            chunk = _RESUME_HINT_PATTERN.sub("To resume, repeat the call.", log.read())
            for old, new in (replacements or {}).items():
                chunk = chunk.replace(old, new)
            print(chunk, end="", file=sys.stderr, flush=True)
            output += chunk
    if exit_code == 0:
        return
    error_class = UsageError if exit_code == UsageError.exit_code else TtmeError
    _, *messages = _ERROR_PREFIX_PATTERN.split(output)
    if not messages:
        raise error_class(f"{description} was stopped, or crashed. Its output is above.")
    raise error_class(messages[-1].partition("\nFinished work is saved")[0].strip())
