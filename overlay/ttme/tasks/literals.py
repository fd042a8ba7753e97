"""Extracting the lists of numbers that a Python file or notebook assigns to names, without executing it."""

import ast
import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ttme.exceptions import UsageError
from ttme.tasks.numbers import MAX_NUMBERS

ASSIGNMENT_PATTERN = re.compile(r"\A(\s*#.*\n)*\s*[A-Za-z_]\w*\s*=\s*[\w.]*[\[(]")  # detects Python under any suffix
_WRAPPER_FUNCTIONS = ("array", "asarray", "float64", "int64", "list", "tuple")
_MUTATING_METHODS = ("append", "extend", "insert", "pop", "remove", "reverse", "sort", "clear", "fill", "resize")
_IPYTHON_MAGIC_PATTERN = re.compile(r"^[ \t]*[%!].*", re.MULTILINE)


@dataclass(frozen=True)
class ComputedList:
    """Placeholder for a list that the file modifies in a way that static analysis cannot evaluate."""

    name: str
    line_number: int


class _LiteralValue(NamedTuple):
    items: Any
    is_array: bool


type _Variables = dict[str, tuple[str, _LiteralValue]]  # name -> (key in `_AssignmentReader.entries`, value)


def parse_assigned_lists(path: Path, text: str) -> dict[str, Any]:
    """Return each list or ComputedList by name. Later literals assigned to one name get "name #2", and so on."""
    reader = _AssignmentReader()
    variables: _Variables = {}
    for tree in _parse_modules(path, text):
        reader.read_statements(tree.body, variables, is_conditional=False)
    return reader.entries


class _AssignmentReader:
    """Reads assignments in source order, and collects their lists in `entries`."""

    def __init__(self) -> None:
        self.entries: dict[str, Any] = {}
        self._literal_counts: Counter[str] = Counter()

    def read_statements(self, statements: list[Any], variables: _Variables, is_conditional: bool) -> None:
        for statement in statements:
            if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                self.read_statements(statement.body, {}, is_conditional=False)
            elif hasattr(statement, "body"):
                is_main = isinstance(statement, ast.If) and "__main__" in ast.unparse(statement.test)
                for part in ("body", "handlers", "orelse", "finalbody"):
                    self.read_statements(getattr(statement, part, []), variables, is_conditional or not is_main)
            elif not self._read_assignment(statement, variables, is_conditional):
                for name in variables.keys() & set(_list_changed_names(statement)):
                    self.entries[variables.pop(name)[0]] = ComputedList(name, statement.lineno)

    def _read_assignment(self, statement: ast.stmt, variables: _Variables, is_conditional: bool) -> bool:
        """Return False unless `statement` assigns a list whose value is known."""
        if not isinstance(statement, ast.Assign | ast.AnnAssign) or not statement.value:
            return False
        target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
        name = ast.unparse(target)
        try:
            value = _evaluate_expression(statement.value, {key: value for key, (_, value) in variables.items()})
        except (ValueError, TypeError, RecursionError):
            return False
        sources = variables.keys() & {node.id for node in ast.walk(statement.value) if isinstance(node, ast.Name)}
        is_element = isinstance(target, ast.Subscript) and ast.unparse(target.value) in variables
        if not isinstance(value.items, list) or not value.items or is_element or (sources and is_conditional):
            return False
        if name in sources:
            key = variables[name][0]
        elif aliased := [source for source in sorted(sources) if variables[source][1].items == value.items]:
            key = variables[aliased[0]][0]
        else:
            self._literal_counts[name] += 1
            key = name if self._literal_counts[name] == 1 else f"{name} #{self._literal_counts[name]}"
        self.entries[key] = value.items
        variables[name] = (key, value)
        return True


def _list_changed_names(statement: ast.stmt) -> Iterator[str]:
    for node in ast.walk(statement):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in _MUTATING_METHODS:
            yield ast.unparse(node.func.value)
        elif isinstance(node, ast.Name | ast.Subscript | ast.Attribute) and not isinstance(node.ctx, ast.Load):
            yield from (ast.unparse(node), ast.unparse(node).partition("[")[0])


def _parse_modules(path: Path, text: str) -> Iterator[ast.Module]:
    if path.suffix.lower() != ".ipynb":
        try:
            yield ast.parse(text)
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise UsageError(f"{path}: not Python: {error}.") from None
        return
    try:
        cells = ["".join(cell["source"]) for cell in json.loads(text)["cells"] if cell["cell_type"] == "code"]
    except (ValueError, LookupError, TypeError, RecursionError):
        raise UsageError(f"{path}: not a notebook.") from None
    for cell in cells:
        with suppress(SyntaxError, ValueError, RecursionError, MemoryError):  # a cell may be in another language
            yield ast.parse(_IPYTHON_MAGIC_PATTERN.sub("", cell))


def _evaluate_expression(node: ast.expr, variables: dict[str, _LiteralValue]) -> _LiteralValue:
    """Evaluate literals, and slices and concatenations of `variables`. Raise ValueError for anything else."""
    if isinstance(node, ast.List | ast.Tuple):
        return _LiteralValue([_evaluate_expression(item, {}).items for item in node.elts], is_array=False)
    if isinstance(node, ast.Constant | ast.UnaryOp) and isinstance(number := ast.literal_eval(node), int | float):
        return _LiteralValue(number, is_array=False)
    if isinstance(node, ast.Name) and node.id in variables:
        return variables[node.id]
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Slice):
        bounds = [bound and ast.literal_eval(bound) for bound in (node.slice.lower, node.slice.upper, node.slice.step)]
        value = _evaluate_expression(node.value, variables)
        return value._replace(items=value.items[slice(*bounds)])
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
        parts = [_evaluate_expression(node.left, variables), _evaluate_expression(node.right, variables)]
        if not any(part.is_array for part in parts):  # arrays are added element by element
            return _LiteralValue(_concatenate_values(parts), is_array=False)
    if isinstance(node, ast.Call) and node.args:
        function, argument = ast.unparse(node.func).rpartition(".")[2], node.args[0]
        if function in _WRAPPER_FUNCTIONS:
            return _evaluate_expression(argument, variables)._replace(is_array=function not in ("list", "tuple"))
        has_one_argument = len(node.args) + len(node.keywords) == 1
        if function == "concatenate" and has_one_argument and isinstance(argument, ast.List | ast.Tuple):
            parts = [_evaluate_expression(item, variables) for item in argument.elts]
            return _LiteralValue(_concatenate_values(parts), is_array=True)
    raise ValueError


def _concatenate_values(parts: list[_LiteralValue]) -> list[Any]:
    if sum(len(part.items) for part in parts) > MAX_NUMBERS:
        raise ValueError
    return [item for part in parts for item in part.items]
