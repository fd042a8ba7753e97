"""Imports a task file, and writes what it defines or why it cannot be imported."""

from __future__ import annotations

import inspect
import json
import traceback
from importlib import import_module
from pathlib import Path
from typing import Any

JOB_DIRECTORY = Path(__file__).absolute().parent


def describe_task() -> dict[str, Any]:
    try:
        names = vars(import_module("ttme_task"))
    except SystemExit as error:
        return {"error": f"SystemExit: it calls sys.exit({error.code!r})", "line": find_error_line(error)}
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}".removesuffix(": "), "line": find_error_line(error)}
    values = {name: names.get(name) for name in ("DESCRIPTION", "MAXIMIZE", "SEED_PROGRAM")}
    json_values = {name: value if isinstance(value, (str, bool)) else None for name, value in values.items()}
    return {"names": list(names), "values": json_values | {"score": accepts_one_argument(names.get("score"))}}


def find_error_line(error: BaseException) -> int | None:
    frames = traceback.extract_tb(error.__traceback__)
    return next((frame.lineno for frame in reversed(frames) if frame.filename.endswith("ttme_task.py")), None)


def accepts_one_argument(function: Any) -> bool:
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        return False
    except ValueError:  # a built-in with no signature
        pass
    return True


if __name__ == "__main__":
    (JOB_DIRECTORY / "_ttme_result").write_text(json.dumps(describe_task()))
