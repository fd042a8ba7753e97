"""Parsers for the model's replies to the operations.

A parser accepts any unambiguous reply, whatever its numbering, emphasis or arrows. Otherwise it raises
UnusableReplyError with the reason, which the retry sends to the model.
"""

from ttme.methods.ttme.replies.choices import find_strategy, parse_duplicates, parse_grouping, parse_selection
from ttme.methods.ttme.replies.distillation import parse_guidelines
from ttme.methods.ttme.replies.prose import build_summary, parse_direction, parse_entry, parse_notes, parse_techniques

__all__ = [
    "build_summary",
    "find_strategy",
    "parse_direction",
    "parse_duplicates",
    "parse_entry",
    "parse_grouping",
    "parse_guidelines",
    "parse_notes",
    "parse_selection",
    "parse_techniques",
]
