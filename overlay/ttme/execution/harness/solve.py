"""Calls solve() in a candidate program for a task file, and writes the return value as JSON."""

import json
from array import array
from collections import deque
from importlib import import_module
from pathlib import Path
from typing import Any

JOB_DIRECTORY = Path(__file__).absolute().parent


def to_json_value(value: Any) -> Any:
    if isinstance(value, (range, deque, array)):
        return list(value)
    if hasattr(value, "tolist") and type(items := value.tolist()) is not type(value):  # such as an array or a tensor
        return items
    return float(value) if type(value).__name__ == "longdouble" else {"\0type": type(value).__name__}


if __name__ == "__main__":
    seeding = import_module("_ttme_seeding")
    config = json.loads((JOB_DIRECTORY / "_ttme_config.json").read_bytes())
    seeding.seed_everything(config["seed"], (JOB_DIRECTORY / "program.py").read_text())
    seeding.limit_pool_size(2)
    solve = getattr(import_module("program"), "solve", None)
    if solve is None:
        raise NameError("the program does not define solve()")
    construction = solve(json.loads((JOB_DIRECTORY / "_ttme_input").read_bytes()))
    try:
        result = json.dumps({"construction": construction}, default=to_json_value)
    except (TypeError, ValueError, RecursionError) as error:
        result = json.dumps({"reason": f"it is not plain data: {error}"})
    (JOB_DIRECTORY / "_ttme_result").write_text(result)
