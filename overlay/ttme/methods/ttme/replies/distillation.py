"""Parsing the guidelines in a reply to Distill."""

import re

from ttme.methods.ttme.guidelines import ARROW
from ttme.methods.types import UnusableReplyError
from ttme.utils.text import collapse_whitespace

_PART_NAMES = "trigger|mechanism|action"
_ARROW_PATTERN = re.compile(r"\$?\\(?:to|(?:long)?rightarrow|implies)\b\$?|-{1,3}(?:>|&gt;)|={1,2}>|[→⇒⟶➔➜]", re.I)
_PART_NAME_PATTERN = re.compile(rf"</?(?:{_PART_NAMES})>:?|[(\[](?:{_PART_NAMES})[)\]]:?|\b(?:{_PART_NAMES}) ?:", re.I)
_LATER_PART_PATTERN = re.compile(r"[<(\[]?(mechanism|action) ?[>)\]:]", re.I)
_PLACEHOLDER_PATTERN = re.compile(rf"\W*({_PART_NAMES}|when|because|when <situation|reason|what to do)?\W*", re.I)
_BULLET_PATTERN = re.compile(r"[\s#>]*(?:[-*+•]\s+)?")
_NUMBERING_PATTERN = re.compile(
    r"""(?:\d{1,2}[.):]\s+)? <?(?:guideline|lesson)\ ?[<\#]?(?:\d{1,2}|n)\b>? \s*(?:[:.)]|-\ )?
      | (?:guideline|lesson)\ ?:
      | [<(]?\d{1,2}>?[.):](?!\d)""",
    re.I | re.VERBOSE,
)
_BOLD_PATTERN = re.compile(r"(?<![\w)\]])\*\*(?=\S)(.+?)\*\*")  # not a power, as in x**2
_MARKUP_PATTERN = re.compile(r"^\s*```\w*|</?guidelines?>|</guideline ?\d+>", re.I | re.MULTILINE)
_SENTENCE_PATTERN = re.compile(r"((?:when|if) [^,]+), (.+?)[.,]? (?:-> )?(because .+)", re.I)
_NO_GUIDELINES_PATTERN = re.compile(r"\W*(none|n/a|empty|no (new )?(guideline|lesson)s?\b.{0,80})\W*", re.I | re.DOTALL)


def parse_guidelines(answer: str) -> list[str]:
    """Return each guideline as `trigger -> mechanism -> action`, or [] if `answer` states that there are none."""
    _, opening_tag, rest = answer.partition("<guidelines>")
    for text in (rest, answer):  # models close the block early, and may not open it at all
        items = map(_parse_ordered_parts, _split_items(text))
        if guidelines := [ARROW.join(parts) for parts in items if len(parts) >= 3]:
            return guidelines
    block = rest.partition("</guidelines>")[0]
    if (opening_tag and not block.strip()) or _NO_GUIDELINES_PATTERN.fullmatch(block or answer):
        return []
    raise UnusableReplyError(
        "it held no guideline. Write each on one line, as three parts with an arrow (->) after the first and the "
        "second: when it applies, why, and what to do"
    )


def _split_items(text: str) -> list[str]:
    """Split `text` into one string per guideline. A guideline may span several lines."""
    items = [""]
    for line, is_separated in _normalize_lines(text):
        numbering = _NUMBERING_PATTERN.match(line)
        content = line[numbering.end() :] if numbering else line
        is_complete = len(_parse_ordered_parts(items[-1])) >= 3
        follows_complete_item = is_complete and (is_separated or content.lower().startswith("when "))
        starts_item = numbering or len(_split_parts(content)) >= 3 or _PART_NAME_PATTERN.match(content)
        if (starts_item or follows_complete_item) and not _LATER_PART_PATTERN.match(content.strip()):
            items.append("")
        items[-1] += f" {content}"
    return items


def _normalize_lines(text: str) -> list[tuple[str, bool]]:
    """Return each line without markup, and whether a bullet or blank line precedes it. Join lines at an arrow."""
    lines: list[tuple[str, bool]] = []
    is_after_blank = False
    for raw_line in _ARROW_PATTERN.sub("->", _BOLD_PATTERN.sub(r"\1", _MARKUP_PATTERN.sub("\n", text))).splitlines():
        line = _BULLET_PATTERN.sub("", raw_line, count=1).strip()
        is_continuation = line and lines and (line.startswith("->") or lines[-1][0].endswith("->"))
        if is_continuation and not _NUMBERING_PATTERN.match(line):
            lines[-1] = (f"{lines[-1][0]} {line}", lines[-1][1])
        elif line:
            lines.append((line, is_after_blank or line != raw_line.strip()))
        is_after_blank = not line
    return lines


def _parse_ordered_parts(item: str) -> list[str]:
    """Return the parts of `item` in the order trigger, mechanism, action. Also accept "When A, do B, because C"."""
    parts = _split_parts(item)
    if len(parts) < 3 and (sentence := _SENTENCE_PATTERN.fullmatch(ARROW.join(parts))):
        trigger, action, mechanism = sentence.groups()
        return [trigger, mechanism, action]
    return parts


def _split_parts(item: str) -> list[str]:
    """Split `item` at arrows and part names. Drop the prompt's placeholders, which a model may echo."""
    parts = (collapse_whitespace(part).strip(" ,;|") for part in _PART_NAME_PATTERN.sub("->", item).split("->"))
    unwrapped = (re.sub(r"^<([^<>]*)>\.?$", r"\1", part) for part in parts)
    return [part for part in unwrapped if not _PLACEHOLDER_PATTERN.fullmatch(part)]
