"""Groups candidate errors that differ only in numbers or names by cause, and suggests a setting that fixes it."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping

_NAME_PATTERN = re.compile(r"(?<!\w)'[^']*'|\"[^\"]*\"|(?<=TypeError: )[\w.<>]+(?=\(\))")
_NUMBER_REGEX = r"-?(?:\b0x[\da-f]+|\b\d[\d,]*(?:\.\d+)?(?:e[+-]?\d+)?|\bnan\b|\binf\b)"
_NUMBERS_PATTERN = re.compile(rf"{_NUMBER_REGEX}(?:,? ?{_NUMBER_REGEX})*,?(?=\))|{_NUMBER_REGEX}")
_MISSING_MODULE_PATTERN = re.compile(r"No module named '([\w.]+)'")
_HINTS_BY_PREFIX = {
    "The reply ran out of tokens while": "Pass --thinking off or --thinking TOKENS, or raise reply_tokens and context.",
    "The reply ran out of tokens": "Raise reply_tokens and context.",
    "The reply has no SEARCH/REPLACE": "Small models rarely write diffs. TTT-Discover asks for whole programs instead.",
    "The prompt leaves no room": "Raise context, on the server too.",
    "The program was still running": "Raise --budget, if these programs should have more time.",
    "Invalid result: score() was still running": "Raise limits.score_seconds.",
    "The program used too much memory": "Raise limits.memory_mb.",
    "The program started too many": "Raise limits.processes.",
    "The program printed too much": "Raise limits.output_mb.",
    "The program wrote too much": "Raise limits.disk_mb.",
}


def group_errors_by_cause(error_counts: Mapping[str, int]) -> dict[str, Counter[str]]:
    """Return each cause's message counts, most frequent cause first. A cause with one message has it as its key."""
    groups: dict[str, Counter[str]] = defaultdict(Counter)
    for error, count in error_counts.items():
        groups[_NUMBERS_PATTERN.sub("#", _NAME_PATTERN.sub("'…'", error))][error] += count
    ranked = sorted(groups.items(), key=lambda group: (-group[1].total(), group[0]))
    return {pattern if len(messages) > 1 else next(iter(messages)): messages for pattern, messages in ranked}


def get_cause_hint(message_counts: Counter[str]) -> str | None:
    """Return advice on the setting that fixes the errors in `message_counts`, or None if no setting does."""
    matches = (_MISSING_MODULE_PATTERN.search(message) for message, _ in message_counts.most_common())
    if modules := [match[1] for match in matches if match]:
        return f"Programs lack {', '.join(modules[:5])}. Install that, or pass a Python that has it with --python."
    first_message = next(iter(message_counts))
    return next((hint for prefix, hint in _HINTS_BY_PREFIX.items() if first_message.startswith(prefix)), None)
