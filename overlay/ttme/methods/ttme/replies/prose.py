"""Parsing prose replies (notes, entries, directions and techniques), and summarizing an entry."""

import re

from ttme.methods.context import require_nonblank
from ttme.methods.types import UnusableReplyError
from ttme.utils.code_blocks import remove_code_blocks
from ttme.utils.text import collapse_whitespace, truncate_text

MAX_NOTES_PER_CASE = 3

_REGEX_FLAGS = re.IGNORECASE | re.MULTILINE
_HEADING_TEMPLATE = r"^[ \t#*_\d.():-]*(?:part \d\W+)?(?:{})\b"
_LATER_PART_PATTERN = re.compile(
    _HEADING_TEMPLATE.format("ways? applied|(?:observed )?execution modes|suits|adaptable")
    + r"|\b(?:ways applied|suits|adaptable)[*_]*:",
    _REGEX_FLAGS,
)
_MECHANISM_PATTERN = re.compile(_HEADING_TEMPLATE.format("(?:core )?mechanism") + r"[\s*_:-]*", _REGEX_FLAGS)
_PROMPT_ECHO_PATTERN = re.compile(r"\A.*^# Your job[ \t]*\n(?=\s*\S)", re.DOTALL | re.MULTILINE)
_PREAMBLE_PATTERN = re.compile(
    r"^[\s#*_]*(?:here is[^\n.]{0,80}|direction|instructions?|answer|idea)[*_]*(?::[*_]*|\n)", re.I
)
_TECHNIQUE_PATTERN = re.compile(
    r"\blabel[*_]*:[*_ ]*([^|\n]{1,80}?)[\s|*_-]*\border[*_]*:[*_\s]*([^\n]+)", re.IGNORECASE
)
_LABELLED_LINE_PATTERN = re.compile(  # models often replace the word "Label" with the label itself
    r"^[ \t*#\d.)-]*(?!label\b|order\b)([^\W\d][^:|\n*]{0,59})[*_]*:[*_ ]+(\S[^\n]*)", _REGEX_FLAGS
)


def parse_notes(answer: str) -> list[str]:
    answer = _PROMPT_ECHO_PATTERN.sub("", answer)
    parts = [part.strip() for part in re.split(r"^[ \t*`]*={3,}[ \t\r*`]*$", answer, flags=re.MULTILINE)]
    return [require_nonblank(note) for note in list(filter(None, parts)) or [""]][:MAX_NOTES_PER_CASE]


def parse_entry(answer: str) -> str:
    return require_nonblank(_PROMPT_ECHO_PATTERN.sub("", answer))


def parse_techniques(answer: str, max_chars: int) -> list[tuple[str, str]]:
    """Return each technique's label and direction, or [] if `answer` states that there are none."""
    text = re.sub(r"</?techniques>", "", answer)
    block = answer.partition("<techniques>")[2].partition("</techniques>")[0]
    matches = _TECHNIQUE_PATTERN.findall(text) or _LABELLED_LINE_PATTERN.findall(block)
    pairs = [(label.strip("<>"), order.strip("<>|* ")) for label, order in matches]
    if pairs := [(label, parse_direction(order, max_chars)) for label, order in pairs if order != "what to do"]:
        return pairs
    if re.fullmatch(r"\W*(none|no new .{0,80})?\W*", text, re.IGNORECASE) and answer.strip():
        return []
    raise UnusableReplyError("it held no technique. Write each on one line, as Label: ... | Order: ...")


def build_summary(label: str, entry: str, max_chars: int) -> str:
    """Return `label` and the first part of `entry`, which describes the mechanism, within `max_chars`."""
    first_part = _LATER_PART_PATTERN.split(entry, maxsplit=1)[0]
    mechanism = _MECHANISM_PATTERN.split(first_part, maxsplit=1)[-1].strip("*#_ \n")
    return truncate_text(collapse_whitespace(f"{label}: {mechanism or entry}"), max_chars)


def parse_direction(answer: str, max_chars: int) -> str:
    """Return `answer` without preamble or code, within `max_chars`. End at a sentence boundary if over half remains."""
    answer = _PROMPT_ECHO_PATTERN.sub("", answer)
    text = _PREAMBLE_PATTERN.sub("", remove_code_blocks(require_nonblank(answer)).replace("```", "")).strip()
    if not text:
        raise UnusableReplyError("it held only code. Write 2-4 sentences of plain prose")
    if len(text) <= max_chars:
        return text
    period_index = max(text.rfind(f".{space}", 0, max_chars + 1) for space in " \n")
    return text[: period_index + 1] if period_index > max_chars // 2 else truncate_text(text, max_chars)
