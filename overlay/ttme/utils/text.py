"""Escaping, truncation, formatting and diffs of text, and flattening of nested dicts."""

import re
from collections.abc import Mapping
from difflib import unified_diff
from typing import Any

_CONTROL_CHARS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_control_chars(text: str) -> str:
    """Replace the characters that a terminal would interpret with backslash escapes."""
    return _CONTROL_CHARS.sub(lambda match: ascii(match[0])[1:-1], text)


def escape_surrogates(text: str) -> str:
    """Replace lone surrogates, which UTF-8 cannot encode, with backslash escapes."""
    return text.encode(errors="backslashreplace").decode()


def truncate_text(text: str, max_length: int) -> str:
    return text if len(text) <= max_length else text[: max(max_length - 1, 0)].rstrip() + "…"[:max_length]


def collapse_whitespace(text: str) -> str:
    return " ".join(text.split())


def format_count(count: int, noun: str) -> str:
    """Return text such as "1 step" or "2,048 candidates"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def truncate_start(text: str, max_length: int) -> str:
    return truncate_text(text[::-1], max_length)[::-1]


def escape_matches(pattern: re.Pattern[str], text: str) -> str:
    """Insert a zero-width space into each match of `pattern`, so that a tokenizer treats it as plain text."""
    return pattern.sub(lambda match: f"{match[0][0]}\u200b{match[0][1:]}", text)


def flatten_dict(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the nested mappings in `values` as one dict with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flatten_dict(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value}
    return flat


def compute_diff(old_code: str, new_code: str) -> str:
    """Return a unified diff without its file header."""
    return "\n".join(list(unified_diff(old_code.splitlines(), new_code.splitlines(), lineterm="", n=2))[2:])
