"""Reading and validating a task file: one Python file that defines a user's problem."""

import ast
import difflib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ttme.exceptions import UsageError
from ttme.tasks.secrets import redact_source
from ttme.utils.files import read_text

_REQUIRED_DEFINITIONS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "DESCRIPTION": ("a non-empty string", lambda value: isinstance(value, str) and bool(value.strip())),
    "MAXIMIZE": ("True or False", lambda value: isinstance(value, bool)),
    "SEED_PROGRAM": ("a program, as a string", lambda value: isinstance(value, str)),
    "score": ("a function of one argument", bool),
}


@dataclass(frozen=True)
class TaskFile:
    """A task file's source, the description and seed program for the model, and the adjacent files that it uses."""

    source: str
    description: str
    seed_program: str
    files: Mapping[str, bytes]
    notices: list[str] = field(default_factory=list)  # for the user


def read_source(path: Path) -> str:
    """Return the source in `path` with credentials redacted. Raise UsageError if it does not parse."""
    source = redact_source(read_text(path))
    try:
        ast.parse(source)
    except (SyntaxError, ValueError) as error:
        line = getattr(error, "lineno", None)
        raise UsageError(f"{format_location(path, line)}: SyntaxError: {getattr(error, 'msg', error)}") from None
    return source


def check_definitions(path: Path, source: str, names: list[str], values: dict[str, Any]) -> None:
    """Raise UsageError unless the task file defines each required name with a valid value.

    `names` lists all the names that `source` defines. `values["score"]` is whether `score` accepts one argument.
    """

    def locate_definition(name: str) -> str:
        statement = _find_definition(name, source)
        return format_location(path, statement.lineno if statement else None)

    for name, (expected, is_valid) in _REQUIRED_DEFINITIONS.items():
        if name not in names:
            spellings = {defined.lower(): defined for defined in names if not defined.startswith("_")}
            matches = [spellings[match] for match in difflib.get_close_matches(name.lower(), spellings, 1, 0.7)]
            hint = f" Is {matches[0]} meant to be it?" if matches else ""
            if "evaluate" in names:
                hint = f" If this is an evaluator for OpenEvolve, pass its directory: --task {path.parent}"
            location = locate_definition(matches[0]) if matches else str(path)
            raise UsageError(f"{location}: {name} is not defined. It must be {expected}.{hint}")
        if not is_valid(values[name]):
            raise UsageError(f"{locate_definition(name)}: {name} must be {expected}.")
    if error := _get_seed_error(values["SEED_PROGRAM"]):
        raise UsageError(f"{locate_definition('SEED_PROGRAM')}: SEED_PROGRAM {error}.")


def _get_seed_error(program: str) -> str | None:
    try:
        compile(program, "SEED_PROGRAM", "exec")
    except SyntaxError as error:
        return f"does not parse: {error.msg}, on its own line {error.lineno or 1}"
    except ValueError as error:
        return f"does not parse: {error}"
    solve = _find_definition("solve", program)
    if isinstance(solve, ast.FunctionDef):
        positional_count = len(solve.args.posonlyargs + solve.args.args)
        if positional_count - len(solve.args.defaults) > 1 or not (positional_count or solve.args.vararg):
            return "must define solve(previous), with one argument"
    return None if solve else "does not define solve(previous)"


def _find_definition(name: str, source: str) -> ast.stmt | None:
    """Return the last top-level statement in `source` that assigns `name` or defines it as a synchronous function."""
    for statement in reversed(ast.parse(source).body):
        if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            if statement.name == name and isinstance(statement, ast.FunctionDef):
                return statement
            continue
        variables = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
        if any(node.id == name and isinstance(node.ctx, ast.Store) for node in variables):
            return statement
    return None


def format_location(path: Path, line_number: int | None) -> str:
    return f"{path}, line {line_number}" if line_number else str(path)
