"""Parses SEARCH/REPLACE replies, and builds the regex that constrains them."""

import re
from collections import Counter

from ttme.utils.text import truncate_text

_SEARCH_MARKER = "<<<<<<< SEARCH"
_REPLACE_MARKER = ">>>>>>> REPLACE"
_NUMBER = re.compile(r"(?<![\w.])\d+(\.\d+)?")
_MAX_ALTERNATIVES = 200


def strip_trailing_text(reply: str) -> str:
    """Audited as "Diffs" (speed): text after a reply's last diff, which can match nothing, is not searched.

    Upstream's regex takes cubic time on diffs that are opened and never closed.
    """
    return "".join(reply.rpartition(_REPLACE_MARKER)[:2])


def extract_last_diff(reply: str) -> str:
    """Return the last diff in `reply`, even if it is incomplete, for use in an error's detail."""
    _, start, rest = reply.rpartition(_SEARCH_MARKER)
    return truncate_text(start + "".join(rest.partition(_REPLACE_MARKER)[:2]), 1000) if start else ""


def build_diff_pattern(code: str) -> str:
    """Return a regex for a diff of one number in `code`. With a looser one, a small model copies or corrupts lines."""
    numbers = [(line, match) for line in code.split("\n") for match in _NUMBER.finditer(line.partition("#")[0])]
    counts = Counter(match[0] for _, match in numbers)
    # A repeated number is often a size, whose occurrences must all change together.
    unique_numbers = [(line, match) for line, match in numbers if counts[match[0]] == 1]
    choices = []
    for line, match in unique_numbers or numbers:
        prefix, suffix = _escape_regex(line[: match.start()]), _escape_regex(line[match.end() :])
        choices.append(rf"{_escape_regex(line)}\n=======\n{prefix}{_build_number_pattern(match[0])}{suffix}")
    any_line = r"[^\n]{1,120}\n=======\n[^\n]{1,120}"
    return rf"{_SEARCH_MARKER}\n({'|'.join(choices[:_MAX_ALTERNATIVES]) or any_line})\n{_REPLACE_MARKER}"


def _build_number_pattern(excluded_number: str) -> str:
    pattern = "[0-9]{1,2}"
    for character in reversed(excluded_number):
        pattern = f"([{'0123456789'.replace(character, '')}][0-9]{{0,3}}|{_escape_regex(character)}{pattern})"
    return pattern


def _escape_regex(text: str) -> str:
    """Escape `text` like `re.escape`, except for spaces: servers' regex engines reject escaped spaces."""
    return re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text)
