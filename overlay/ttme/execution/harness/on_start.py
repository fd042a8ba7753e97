"""Runs first in each interpreter of a program, including workers, to restore NumPy aliases and add task builtins."""

import builtins
import importlib
import sys
from collections.abc import Mapping
from functools import wraps
from pathlib import Path
from types import FunctionType
from typing import Any

try:
    import numpy as np
except ImportError:  # a user's interpreter may lack NumPy
    np = None  # type: ignore[assignment]

JOB_DIRECTORY = Path(__file__).absolute().parent

_REMOVED_AFTER_2_2 = {"trapz": "trapezoid", "row_stack": "vstack", "in1d": "isin"}
_REMOVED_IN_2_0 = {
    "float_": "float64",
    "complex_": "complex128",
    "Inf": "inf",
    "Infinity": "inf",
    "infty": "inf",
    "NaN": "nan",
    "product": "prod",
    "cumproduct": "cumprod",
    "round_": "round",
    "alltrue": "all",
    "sometrue": "any",
}


def restore_numpy_names() -> None:
    """Audited as "NumPy names" (score): np.trapz, np.in1d and np.row_stack exist on any NumPy, as they do upstream.

    ThetaEvolve runs on NumPy 1, so its paper tasks also get np.float_, np.Inf, np.NaN, np.product and similar aliases.
    """
    removed = _REMOVED_AFTER_2_2 | (_REMOVED_IN_2_0 if (JOB_DIRECTORY / "openevolve").exists() else {})
    for old, new in removed.items():
        if old not in vars(np) and hasattr(np, new):
            setattr(np, old, getattr(np, new))


def hide_private_metrics(function: Any) -> Any:
    """Wrap a task file's score(), because programs often print its result, and prompts include their output."""

    @wraps(function)
    def score(*arguments: Any, **options: Any) -> Any:
        result = function(*arguments, **options)
        return remove_private_key(result) if type(result) is not float else result

    score.__module__, score.__qualname__ = "ttme_task", "score"  # the name by which it is pickled
    return score


def remove_private_key(value: Any) -> Any:
    if not isinstance(value, Mapping) or ("private" not in value and "metrics" not in value):
        return value
    return {
        key: remove_private_key(item) if key == "metrics" else item for key, item in value.items() if key != "private"
    }


def inject_task_builtins() -> None:
    if (JOB_DIRECTORY / "ttme_task.py").exists():
        if str(JOB_DIRECTORY) not in sys.path:
            sys.path.append(str(JOB_DIRECTORY))
        task: Any = importlib.import_module("ttme_task")
        # Another kind of callable, such as Numba's, may be used in ways that a wrapper does not support.
        if type(task.score) is FunctionType or b"private" in (JOB_DIRECTORY / "ttme_task.py").read_bytes():
            task.score = hide_private_metrics(task.score)
        vars(builtins).update({"np": np} if np else {}, score=task.score)


if np:
    restore_numpy_names()
inject_task_builtins()
