"""Reading a published construction from JSON, .npy, text, CSV, Python or a notebook, without executing anything."""

import difflib
import io
import json
import math
import re
from functools import partial
from itertools import dropwhile
from pathlib import Path
from typing import Any

from ttme.exceptions import UsageError
from ttme.tasks.literals import ASSIGNMENT_PATTERN, ComputedList, parse_assigned_lists
from ttme.tasks.numbers import MAX_DEPTH, MAX_NUMBERS
from ttme.tasks.table import parse_table_entries, to_numbers
from ttme.utils.files import MEBIBYTE, read_bytes, read_text
from ttme.utils.text import truncate_text

MAX_CONSTRUCTION_BYTES = 64 * MEBIBYTE


def read_construction(path: Path, entry: str | None = None, option: str = "--entry") -> Any:
    """Return the values of `entry` in `path` as lists, unvalidated. Error messages name the entry's flag `option`."""
    select_entry = partial(_select_entry, path, entry=entry, option=option)
    if path.suffix.lower() == ".npy":
        return select_entry({"": _read_npy(path)})
    text = read_text(path, MAX_CONSTRUCTION_BYTES)
    if not text.strip():
        raise UsageError(f"{path}: the file is empty.")
    if path.suffix.lower() in (".py", ".ipynb") or ASSIGNMENT_PATTERN.search(text):
        if isinstance(value := select_entry(parse_assigned_lists(path, text)), ComputedList):
            raise UsageError(
                f"{path}, line {value.line_number}: the value of {value.name} is computed, and the file is never run. "
                "Run it yourself, and save that value as JSON."
            )
        return value
    if path.suffix.lower() == ".json" or text.lstrip().startswith(("[", "{")):
        value = select_entry(_read_json(path, text))
        is_text = isinstance(value, list) and value and all(isinstance(row, str) for row in value)
        if isinstance(value, str):
            return _parse_sign_matrix(value.split("\n")) or select_entry({})
        return (is_text and _parse_sign_matrix(value)) or value
    if matrix := _parse_sign_matrix(text.split("\n")):
        return select_entry({"": matrix})
    return to_numbers(path, select_entry(parse_table_entries(path, text)))


def _parse_sign_matrix(lines: list[str]) -> list[list[int]]:
    """Parse rows of + and - after any title, as Hadamard matrices are published. Return [] for other `lines`."""
    rows = [re.sub(r"[\s,;]", "", line.partition("#")[0]).replace("\N{MINUS SIGN}", "-") for line in lines]
    rows = list(dropwhile(lambda row: row[:1].isalpha(), filter(None, rows)))
    if not all(re.fullmatch("[+-]+", row) for row in rows):
        return []
    return [[1 if sign == "+" else -1 for sign in row] for row in rows]


def _select_entry(path: Path, entries: dict[str, Any], entry: str | None, option: str) -> Any:
    if not entries:
        raise UsageError(f"{path}: it contains no list of numbers.")
    if entry in entries:
        return entries[entry]
    if entry is None and len(entries) == 1:
        return next(iter(entries.values()))
    if list(entries) == [""]:
        raise UsageError(f"{path}: it has no named entries. Omit {option}.")
    names = truncate_text(", ".join(map(repr, entries)), 1000)
    if entry is None:
        raise UsageError(f"{path}: it contains {len(entries)} entries. Choose one with {option}: {names}.")
    spellings = {name.lower(): name for name in entries}
    matches = difflib.get_close_matches(entry.lower(), spellings, 1)
    hint = f" Did you mean {spellings[matches[0]]!r}?" if matches else ""
    raise UsageError(f"{path}: no entry is named {entry!r}.{hint} It contains {names}.")


def _read_npy(path: Path) -> Any:
    from numpy.lib import format as npy

    data = read_bytes(path, MAX_CONSTRUCTION_BYTES)
    try:
        array = npy.read_array(io.BytesIO(data), allow_pickle=False)
    except Exception as error:  # a damaged header raises anything that Python's parser can
        raise UsageError(f"{path}: not an .npy file of plain numbers: {error}") from None
    if math.prod(length or 1 for length in array.shape) > MAX_NUMBERS:
        raise UsageError(f"{path}: it contains more than {MAX_NUMBERS:,} numbers.")
    if array.dtype.kind not in "biufc":
        raise UsageError(f"{path}: its type is {array.dtype}. Save it as float64 or int64.")
    if array.dtype.kind == "f" and array.itemsize > 8:
        raise UsageError(f"{path}: its floats are wider than 64 bits. Save it as float64.")
    return array.tolist()


def _read_json(path: Path, text: str) -> dict[str, Any]:
    try:
        return _collect_json_entries(json.loads(text, object_pairs_hook=_to_unique_dict), ())
    except json.JSONDecodeError as error:
        raise UsageError(f"{path}, line {error.lineno}, column {error.colno}: not JSON: {error.msg}.") from None
    except RecursionError:
        raise UsageError(f"{path}: nested more than {MAX_DEPTH} deep.") from None
    except ValueError as error:
        raise UsageError(f"{path}: {error}.") from None


def _collect_json_entries(value: Any, keys: tuple[str, ...]) -> dict[str, Any]:
    """Return every list in `value`, named by its key path. `keys` is the path of `value`."""
    if len(keys) > MAX_DEPTH:
        raise RecursionError
    if isinstance(value, dict):
        lists = {key: item for key, item in value.items() if isinstance(item, list | dict)}
        children = [_collect_json_entries(item, (*keys, key)) for key, item in lists.items()]
        if keys and sum(map(len, children)) == 1 and len(lists) == 1:
            return {"/".join(keys): next(iter(children[0].values()))}  # the only inner key is redundant
    elif isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        children = [_collect_json_entries(item, (*keys, str(item.get("name", i)))) for i, item in enumerate(value)]
    else:
        return {"/".join(keys): value}
    return _to_unique_dict([pair for entries in children for pair in entries.items()])


def _to_unique_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for name, value in pairs:
        if name in result:
            raise ValueError(f"the name {truncate_text(name, 80)!r} is used twice")
        result[name] = value
    return result
