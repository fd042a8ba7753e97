"""Parsing the replies to Select, Group and Merge. The prompts ask for JSON, which models often write malformed."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import json_repair

from ttme.core.memory import Strategy
from ttme.methods.types import UnusableReplyError
from ttme.utils.text import collapse_whitespace, truncate_text

MAX_LABEL_CHARS = 80
MAX_LISTED_IDS = 60

_ID_PATTERN = re.compile(
    r"\W*(?:(?:strategy|family|method|id)[ _]*)?s?[ _]?0*(\d{1,9})\s*(?:$|[^\w\s].*)", re.I | re.DOTALL
)
_PLACEHOLDER_PATTERN = re.compile(r"\W*(new)? ?(family|label|note|id|s|none|null|n/a)?[\W\d]*|<.*>", re.I)
_STRING_PATTERN = r"""(?:"(?:[^"\\\n]|\\.){0,400}+"|'[^'\n]{0,400}+')(?=\s*[,:}\]])"""  # may contain braces
_FLAT_OBJECT_PATTERN = re.compile(rf"\{{(?>{_STRING_PATTERN}|[^{{}}]){{1,4000}}+(?:\}}|\Z)")
_NOTE_LINE_PATTERN = re.compile(r"^\W*note ?(\d{1,3})\W+(.+)$", re.IGNORECASE | re.MULTILINE)


def find_strategy(name: object, strategies: Sequence[Strategy]) -> Strategy | None:
    """Return the strategy whose label or id is `name`, ignoring case, punctuation and prefixes such as "strategy"."""
    text = collapse_whitespace(str(name))
    for strategy in strategies:
        if _split_words(strategy.label) == _split_words(text):
            return strategy
    match = _ID_PATTERN.fullmatch(text) or re.match(r"\W*s(\d{1,9})\b", text, re.IGNORECASE)
    return next((strategy for strategy in strategies if match and strategy.id == f"s{match[1]}"), None)


def parse_selection(answer: str, strategies: Sequence[Strategy]) -> list[str]:
    """Return the selected ids, best first. An empty list is a valid selection."""
    entries = [entry for item in _parse_json_objects(answer) for entry in item.items()]
    lists = [value for key, value in entries if re.match(r"(method|strategy)_?ids?$|ids?$", key)]
    if lists and lists[-1] == []:
        return []
    if lists:
        names = list(_flatten_values(lists[-1]))
    else:
        # Prose that mentions several ids may be comparing them, so accept only a bare list or a single id.
        names = list(dict.fromkeys(re.findall(r"\bs\d{1,9}\b", answer.lower()))) or [answer]
        if len(names) > 1 and re.search(r"[a-z]{4}", answer):
            names = []
    if ids := [strategy.id for name in names if (strategy := find_strategy(name, strategies))]:
        return list(dict.fromkeys(ids))
    known_ids = ", ".join(strategy.id for strategy in strategies[:MAX_LISTED_IDS])
    hint = f'Reply with {{"method_ids": [...]}}, using only these ids: {known_ids}'
    raise UnusableReplyError(f"it named no known strategy. {hint}")


def parse_grouping(answer: str, note_count: int, strategies: Sequence[Strategy]) -> dict[int, Strategy | str]:
    """Map the index of each assigned note to its strategy, or to the label of a new strategy."""
    assignments = list(_parse_assignments(answer))
    targets: dict[int, Strategy | str] = {}
    for note, names in assignments or [(number, [text]) for number, text in _NOTE_LINE_PATTERN.findall(answer)]:
        match = re.fullmatch(r"\D{0,8}(\d{1,3})\W*", str(note))
        existing = (find_strategy(name, strategies) for name in names)
        target = next(filter(None, existing), None) or next(filter(None, map(_normalize_label, names)), None)
        if target and match and 1 <= int(match[1]) <= note_count:
            targets.setdefault(int(match[1]) - 1, target)
    if not targets:
        raise UnusableReplyError(
            f"it placed no note. Give each of the notes 1 to {note_count} the id of a listed family, or a new label "
            "of a few words"
        )
    return targets


def parse_duplicates(answer: str, strategies: Sequence[Strategy]) -> list[list[Strategy]]:
    """Return disjoint sets of two or more duplicate `strategies`."""
    lists = re.findall(r"\[([^\[\]]*)\]", answer)
    if not lists and not re.search(r"\b(no|none)\b", answer, re.IGNORECASE):
        raise UnusableReplyError('it held no list. Reply with {"duplicates": [...]}')
    sets: list[list[Strategy]] = []
    for names in lists:
        named = dict.fromkeys(find_strategy(name, strategies) for name in names.split(","))
        members = [strategy for strategy in named if strategy and not any(strategy in earlier for earlier in sets)]
        if len(members) > 1:
            sets.append(members)
    return sets


def _parse_assignments(answer: str) -> Iterator[tuple[object, Sequence[object]]]:
    """Yield each note reference in the JSON of `answer`, with the names given for its strategy."""
    for item in _parse_json_objects(answer):
        names = [item[key] for key in item if re.search("family|label|^id$|^name$", key)]
        note_values = [item[key] for key in item if re.match(r"notes?(_?(ids?|numbers?))?$", key)]
        if notes := [note for value in note_values for note in _flatten_values(value)]:
            yield from ((note, names) for note in notes)
        else:
            yield from ((key, [value]) for key, value in item.items() if isinstance(value, str))


def _parse_json_objects(answer: str) -> Iterator[dict[str, Any]]:
    """Yield each innermost JSON object in `answer`, with lower-case keys. Ignore the enclosing structure."""
    for text in _FLAT_OBJECT_PATTERN.findall(answer):
        with suppress(RecursionError, ValueError):
            if isinstance(value := json_repair.loads(text), dict):
                yield {str(key).lower(): item for key, item in value.items()}


def _flatten_values(value: Any) -> Iterator[object]:
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, str) and re.fullmatch(r"\W*s?\d+(\W+s?\d+)+\W*", item):
            yield from re.findall(r"s?\d+", item)
        else:
            yield item


def _normalize_label(name: object) -> str:
    """Return `name` as a label, or "" if it is a placeholder or the id of a nonexistent strategy."""
    if not isinstance(name, str):
        return ""
    label = collapse_whitespace(name.replace("_", " ")).strip("*`\"' .")
    label = re.sub(r"^(s\d+|new( family| label)?) ?: ?", "", label, flags=re.IGNORECASE)
    if _PLACEHOLDER_PATTERN.fullmatch(label):
        return ""
    return truncate_text(label.encode(errors="replace").decode(), MAX_LABEL_CHARS)  # JSON allows lone surrogates


def _split_words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text.casefold())
