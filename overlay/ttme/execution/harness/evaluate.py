"""Runs a task directory's evaluator on a program, stage by stage, and writes each stage's result."""

from __future__ import annotations

import ast
import faulthandler
import json
import os
import sys
import traceback
from collections import deque
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

JOB_DIRECTORY = Path(__file__).absolute().parent
CONFIG = json.loads((JOB_DIRECTORY / "_ttme_config.json").read_bytes())
PROGRAM_PATH = str(JOB_DIRECTORY / CONFIG["program"])
EVALUATOR_PATH = JOB_DIRECTORY / CONFIG["evaluator"]

metrics_module = import_module("_ttme_metrics")
# The latest exceptions that the evaluator handled: those raised by a call, and the one raised by its own statements.
call_exceptions: deque[Any] = deque(maxlen=16)
direct_exceptions: deque[Any] = deque(maxlen=1)
RECORD_EXCEPTION = "(_ttme_from_calls if _ttme_exc_info()[2].tb_next else _ttme_directly)(_ttme_exc_info())"
# A handler of only these may run in an inner loop, and then what its own statements raise is control flow.
LOOKUP_ERRORS = {"KeyError", "IndexError", "StopIteration"}
RECORD_LOOKUP_ERROR = "_ttme_exc_info()[2].tb_next and _ttme_from_calls(_ttme_exc_info())"


class ReboundNameError(Exception):
    """The program rebound a protected name, which is the exception's message."""


def describe_exception(error: BaseException) -> dict[str, Any]:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == PROGRAM_PATH]
    if isinstance(error, SyntaxError) and error.filename == PROGRAM_PATH:
        lines.append(error.lineno)
    task_lines = [frame.lineno for frame in frames if frame.filename == str(EVALUATOR_PATH)]
    return {"type": type(error).__name__, "message": str(error), "lines": lines, "evaluator_lines": task_lines}


def describe_caught_exception() -> dict[str, Any] | None:
    """Describe the latest handled exception that the program raised, or else the latest one, or return None."""
    described = [describe_exception(error) for _, error, _ in (*direct_exceptions, *call_exceptions)][::-1]
    return next((entry for entry in described if entry["lines"]), described[0] if described else None)


def instrument_handlers(statements: list[Any]) -> None:
    """Make each `except` record its exception, since many evaluators turn an error into a bare zero."""
    for node in statements:
        for name in ("body", "handlers", "orelse", "finalbody", "cases"):
            instrument_handlers(getattr(node, name, []))
        if isinstance(node, ast.ExceptHandler):
            types = {getattr(element, "id", None) for element in getattr(node.type, "elts", [node.type])}
            (record,) = ast.parse(RECORD_LOOKUP_ERROR if types <= LOOKUP_ERRORS else RECORD_EXCEPTION).body
            for part in ast.walk(record):
                ast.copy_location(part, node)
            node.body.insert(0, record)


def add_import_roots(names: list[str]) -> None:
    """Add the subdirectories `names` after the standard library and before the installed packages."""
    if roots := [str(JOB_DIRECTORY / name) for name in names]:
        index = next((index for index, path in enumerate(sys.path) if path.endswith("-packages")), len(sys.path))
        sys.path[index:index] = roots
        os.environ["PYTHONPATH"] = ":".join(filter(None, [os.environ.get("PYTHONPATH"), *roots]))


def load_evaluator() -> ModuleType:
    path = EVALUATOR_PATH
    tree = ast.parse(path.read_bytes(), str(path))
    instrument_handlers(tree.body)
    module = sys.modules["evaluator"] = ModuleType("evaluator")
    if path.parent != JOB_DIRECTORY:  # so that it can import its neighbours as `.name` or `evaluator.name`
        module.__package__ = path.parent.name
        module.__path__ = [str(path.parent)]
    recorders = {"_ttme_from_calls": call_exceptions.append, "_ttme_directly": direct_exceptions.append}
    vars(module).update(recorders, __file__=str(path), _ttme_exc_info=sys.exc_info)
    exec(compile(tree, str(path), "exec", dont_inherit=True), vars(module))
    return module


def run_stage(function: Any, config: dict[str, Any], integrity: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    call_exceptions.clear()
    direct_exceptions.clear()
    faulthandler.dump_traceback_later(config["seconds"], exit=True, file=2)
    try:
        result = function(PROGRAM_PATH, **arguments)
    finally:
        if name := integrity.find_change():
            raise ReboundNameError(name)
    if config["holdout_function"] and metrics_module.is_number(metrics_module.convert_value(result)):
        result = dict.fromkeys(config["score_names"][-1:], result)
    metrics = result if isinstance(result, Mapping) else getattr(result, "metrics", None)
    if not isinstance(metrics, Mapping):
        raise TypeError(f"{function.__name__}() returned {type(result).__name__}, not a dict of metrics")
    return {
        "metrics": metrics_module.convert_metrics(metrics, config["score_names"]),
        "artifacts": metrics_module.convert_value(getattr(result, "artifacts", None) or {}),
        "caught": describe_caught_exception(),
    }


def run_stages(config: dict[str, Any]) -> list[dict[str, Any]]:
    evaluator = load_evaluator()
    import_module("_ttme_seeding").seed_everything(config["seed"], Path(PROGRAM_PATH).read_text())
    check = import_module("_ttme_integrity").IntegrityCheck(config["names"], PROGRAM_PATH, config["is_exhaustive"])
    if config["holdout_function"]:
        return [run_stage(getattr(evaluator, config["holdout_function"]), config, check, {})]
    if config["thresholds"] is None or not hasattr(evaluator, "evaluate_stage1"):
        return [run_stage(evaluator.evaluate, config, check, config["arguments"])]
    stages = [run_stage(evaluator.evaluate_stage1, config, check, {})]
    for number, threshold in enumerate(config["thresholds"][:2], 2):
        function = getattr(evaluator, f"evaluate_stage{number}", None)
        metrics = {name: value for stage in stages for name, value in stage["metrics"].items()}
        if function is None or not metrics_module.meets_threshold(metrics, threshold):
            break
        stages.append(run_stage(function, config, check, {}))
    return stages


if __name__ == "__main__":
    add_import_roots(CONFIG["import_roots"])
    recorder = None if CONFIG["is_python"] else import_module("_ttme_commands").CommandRecorder()
    # Prefer a real openevolve in the user's interpreter. TTME's may have ThetaEvolve's fork, which must not be used.
    sys.path.insert(len(sys.path) if CONFIG["has_custom_python"] else 1, str(JOB_DIRECTORY / "_ttme_packages"))
    try:
        outcome: dict[str, Any] = {"stages": run_stages(CONFIG)}
    except ReboundNameError as error:
        outcome = {"rebound_name": str(error)}
    except (Exception, SystemExit) as error:
        outcome = {"raised": describe_exception(error)}
    outcome["failed_command"] = recorder and recorder.failure
    (JOB_DIRECTORY / "_ttme_result").write_text(json.dumps(outcome))
    os._exit(0)  # after a timeout, the evaluator may have left the program running in a thread
