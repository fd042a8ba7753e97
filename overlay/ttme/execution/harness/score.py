"""Calls a task file's score() or holdout_score() on a construction. No candidate code runs in this job."""

from __future__ import annotations

import json
import math
import os
import reprlib
import traceback
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

JOB_DIRECTORY = Path(__file__).absolute().parent


def score_construction(name: str, construction: Any) -> dict[str, Any]:
    try:
        result = getattr(import_module("ttme_task"), name)(construction)
    except (Exception, SystemExit) as error:
        if isinstance(error, ValueError) and str(error):
            return {"reason": str(error)}
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f" (line {frame.lineno})" for frame in frames if frame.filename.endswith("ttme_task.py")]
        return {"reason": f"{name}() raised {type(error).__name__}: {error}".removesuffix(": ") + "".join(lines[-1:])}
    metrics_module = import_module("_ttme_metrics")
    metrics = metrics_module.convert_metrics(result if isinstance(result, Mapping) else {"score": result}, ["score"])
    if "score" not in metrics:
        return {"reason": f'{name}() returned a dict with no "score" in it: {reprlib.repr(list(metrics))}'}
    score = metrics.pop("score")
    feedback = str(metrics.pop("feedback", None) or "")
    if isinstance(metrics.get("metrics"), dict):
        metrics.update(metrics.pop("metrics"))
    if not metrics_module.is_number(score) or not math.isfinite(score):
        return {
            "reason": f"{name}() returned {reprlib.repr(score)}, not a finite number. {feedback}".removesuffix(". ")
        }
    return {"score": float(score), "metrics": metrics, "feedback": feedback}


if __name__ == "__main__":
    construction = json.loads((JOB_DIRECTORY / "_ttme_input").read_bytes())
    output = score_construction(os.environ.get("TTME_SCORE_FUNCTION", "score"), construction)
    (JOB_DIRECTORY / "_ttme_result").write_text(json.dumps(output))
