"""Converts the result of an evaluator or score function to the plain data that every scoring rule reads."""

from __future__ import annotations

import math
import numbers
import reprlib
from collections.abc import Collection, Mapping
from typing import Any

COMBINED_SCORE = "combined_score"
PRIVATE_KEY = "private"
MAX_DEPTH = 16


def convert_metrics(metrics: Mapping[Any, Any], score_names: Collection[str]) -> dict[str, Any]:
    """Return `metrics` as JSON data. For `score_names`, unwrap a list or tuple that contains a single number."""
    converted = {str(name): convert_value(value) for name, value in metrics.items()}
    for name in score_names:
        if name in converted:
            converted[name] = _unwrap_number(converted[name])
    if not isinstance(converted.get(PRIVATE_KEY, {}), dict):  # so that no mean of the metrics includes it
        converted[PRIVATE_KEY] = {PRIVATE_KEY: converted[PRIVATE_KEY]}
    return converted


def convert_value(value: Any, depth: int = 0) -> Any:
    """Return JSON data. A real number of any type, or an array of one, becomes a bool, an int or a float."""
    if value is None or type(value) in (bool, float, str):
        return value
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if depth >= MAX_DEPTH:
        return reprlib.repr(value)
    if isinstance(value, Mapping):
        return {str(key): convert_value(item, depth + 1) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [convert_value(item, depth + 1) for item in value]
    if callable(getattr(value, "tolist", None)) and type(items := value.tolist()) is not type(value):
        return _unwrap_number(convert_value(items, depth + 1))
    return str(value) if isinstance(value, str) else _convert_scalar(value)


def is_number(value: Any) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool)


def meets_threshold(metrics: Mapping[str, Any], threshold: float) -> bool:
    """Compare combined_score, or else the mean of the numbers, with `threshold`, as OpenEvolve's cascade does."""
    if COMBINED_SCORE in metrics:
        return isinstance(metrics[COMBINED_SCORE], (int, float)) and metrics[COMBINED_SCORE] >= threshold
    values = [value for name, value in metrics.items() if is_number(value) and name != "error"]
    return bool(values) and sum(values) / len(values) >= threshold


def _convert_scalar(value: Any) -> Any:
    if isinstance(value, numbers.Integral) and abs(int(value)) < 2**63:
        return int(value)
    if isinstance(value, numbers.Complex) and not isinstance(value, numbers.Real):
        return str(value) if value.imag else float(value.real)
    try:
        return float(value) if hasattr(value, "__float__") else str(value)
    except OverflowError:
        return math.inf if value > 0 else -math.inf
    except (TypeError, ValueError):
        return str(value)


def _unwrap_number(value: Any) -> Any:
    item = value
    while isinstance(item, list) and len(item) == 1:
        item = item[0]
    return item if isinstance(item, (int, float)) else value
