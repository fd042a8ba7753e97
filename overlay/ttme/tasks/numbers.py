"""Validating a construction: finite numbers in nested lists or, for some task files, any JSON value."""

import math
import re
import reprlib

MAX_NUMBERS = 1_000_000
MAX_DEPTH = 16


def check_numbers(construction: object) -> None:
    """Raise ValueError unless `construction` is a finite int or float, or non-empty nested lists of them."""
    _count_numbers(construction, ())


def is_numbers(construction: object) -> bool:
    try:
        check_numbers(construction)
    except ValueError:
        return False
    return True


def check_json(construction: object) -> None:
    """Raise ValueError unless `construction` consists of dicts, lists, strings, finite numbers, booleans and None."""
    if construction is None:
        raise ValueError("the construction is None")
    pending: list[tuple[object, tuple[object, ...]]] = [(construction, ())]
    count = 1
    while pending:
        value, index_path = pending.pop()
        if isinstance(value, dict | list):
            if (count := count + len(value)) > MAX_NUMBERS:
                raise ValueError(f"the construction holds more than {MAX_NUMBERS:,} values")
            if len(index_path) >= MAX_DEPTH:
                raise ValueError(f"the construction is nested more than {MAX_DEPTH} deep")
            items = value.items() if isinstance(value, dict) else enumerate(value)
            pending += [(part, (*index_path, key)) for key, item in items for part in (item, key)]
        elif isinstance(value, str):
            if re.search("[\ud800-\udfff]", value):
                raise ValueError(f"{_format_location(index_path)} holds half of a character")
        elif not isinstance(value, bool | None) and (error := _get_number_error(value)):
            error = error.replace("a real number or a list", "a JSON value")
            raise ValueError(f"{_format_location(index_path)} {error}")


def _count_numbers(value: object, index_path: tuple[int, ...]) -> int:
    if not isinstance(value, list):
        if error := _get_number_error(value):
            raise ValueError(f"{_format_location(index_path)} {error}")
        return 1
    if not value:
        raise ValueError(f"{_format_location(index_path)} is an empty list")
    if len(index_path) >= MAX_DEPTH:
        raise ValueError(f"the construction is nested more than {MAX_DEPTH} lists deep")
    count = len(value)
    if count <= MAX_NUMBERS and not _is_flat_number_list(value):
        count = 0
        for index, item in enumerate(value):
            count += _count_numbers(item, (*index_path, index))
            if count > MAX_NUMBERS:
                break
    if count > MAX_NUMBERS:
        raise ValueError(f"the construction holds more than {MAX_NUMBERS:,} numbers")
    return count


def _is_flat_number_list(values: list[float]) -> bool:
    """Check the common case of a flat list without a Python loop, since this runs for every candidate."""
    types = set(map(type, values))
    if not types <= {int, float}:
        return False
    if int in types and not -(2**63) <= min(values) <= max(values) < 2**63:
        return False
    return math.isfinite(sum(values))


def _get_number_error(value: object) -> str | None:
    if isinstance(value, float):
        return None if math.isfinite(value) else f"is {value}, not a finite number"
    if type(value) is int:
        return None if -(2**63) <= value < 2**63 else "is an integer that does not fit 64 bits"
    preview = f" ({reprlib.repr(value)})" if isinstance(value, str | bool | complex) else ""
    description = "None" if value is None else f"a {type(value).__name__}{preview}"
    return f"is {description}, not a real number or a list"


def _format_location(index_path: tuple[object, ...]) -> str:
    return "item " + "".join(f"[{index!a}]" for index in index_path) if index_path else "the construction"
