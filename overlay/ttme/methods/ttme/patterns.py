"""Regular expressions for short, well-formed replies. Small models follow no format without them."""

from collections.abc import Sequence

_CLAUSE = r"[^\n<>.,`]{10,66}"
_SENTENCE_END = r"([^\n.`]|\.[0-9]){20,170}\."
_VERB = "(Add|Change|Increase|Make|Reduce|Replace|Try|Use)"
_LABEL = "(Adding|Changing|More|Larger|Smaller|Using)( [a-z-]{1,14}){1,4}"

GUIDELINES = (
    rf"<guidelines>\nGuideline 1: When the search {_CLAUSE} -> the score {_CLAUSE} -> {_VERB} {_CLAUSE}\n</guidelines>"
)
NOTE = rf"The second program (adds|changes|increases|reduces|replaces|uses) {_SENTENCE_END} This {_SENTENCE_END}"
ENTRY = (
    rf"Mechanism: The search {_SENTENCE_END}\nWays applied: By {_SENTENCE_END}\n"
    rf"Suits: Programs that {_SENTENCE_END}\nAdaptable: The {_SENTENCE_END}"
)
DIRECTION = rf"{_VERB} {_SENTENCE_END} It is done when {_SENTENCE_END}"
DIAGNOSIS = rf"The program {_SENTENCE_END} {_VERB} {_SENTENCE_END}"
TECHNIQUES = rf"<techniques>\nLabel: {_LABEL} \| Order: {_VERB} {_SENTENCE_END}\n</techniques>"
DUPLICATES = r'\{"duplicates": \[(\["s[0-9]{1,3}", "s[0-9]{1,3}"\])?\]\}'


def build_selection_pattern(ids: Sequence[str], limit: int) -> str:
    quoted_id = f'"({"|".join(ids)})"'
    return rf'\{{"method_ids": \[{quoted_id}(, {quoted_id}){{0,{limit - 1}}}\]\}}'


def build_grouping_pattern(ids: Sequence[str], note_count: int) -> str:
    label = f'"label": "{_LABEL}"'
    target = f'{label}|"family": "({"|".join(ids)})"' if ids else label
    items = ", ".join(rf'\{{"note": {index + 1}, ({target})\}}' for index in range(note_count))
    return rf'\{{"assignments": \[{items}\]\}}'
