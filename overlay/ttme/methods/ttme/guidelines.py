"""Guideline Memory (Eq. 3): the Maintain operation, and shortening a guideline for a prompt."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from ttme.core.memory import Guideline
from ttme.methods.settings import MemorySettings
from ttme.utils.text import truncate_text

ARROW = " -> "
MIN_MECHANISM_CHARS = 60  # a shorter mechanism is uninformative, so it is omitted


def shorten_guideline(text: str, max_chars: int) -> str:
    """Shorten `text` to `max_chars`: first the mechanism, then the trigger (to a third of it), and last the action."""
    parts = text.split(ARROW)
    if len(text) <= max_chars or len(parts) < 3:
        return truncate_text(text, max_chars)
    trigger, *mechanism, action = parts
    if (remaining := max_chars - len(trigger) - len(action) - 2 * len(ARROW)) >= MIN_MECHANISM_CHARS:
        return ARROW.join([trigger, truncate_text(ARROW.join(mechanism), remaining), action])
    trigger = truncate_text(trigger, max(max_chars - len(action) - len(ARROW), max_chars // 3))
    return truncate_text(trigger + ARROW + action, max_chars)


def fit_guideline(text: str, max_chars: int) -> str | None:
    """Return `text`, or else its trigger and action alone, if that fits `max_chars` without a cut."""
    trigger, *_, action = text.split(ARROW)
    return next((option for option in (text, trigger + ARROW + action) if len(option) <= max_chars), None)


def compute_similarity(first: str, second: str) -> float:
    words, other_words = (set(re.findall(r"\w+", text.lower())) for text in (first, second))
    return len(words & other_words) / len(words | other_words) if words or other_words else 1.0


def limit_proposals(proposals: Iterable[str], guidelines: Sequence[Guideline], settings: MemorySettings) -> list[str]:
    """Return up to `guidelines_proposed` distinct `proposals`, with new ones before repeats of `guidelines`."""

    def is_repeat(text: str) -> bool:
        return any(compute_similarity(text, guideline.text) >= settings.match_threshold for guideline in guidelines)

    return sorted(dict.fromkeys(proposals), key=is_repeat)[: settings.guidelines_proposed]


def maintain_guidelines(
    guidelines: Sequence[Guideline], proposals: Iterable[str], step: int, settings: MemorySettings
) -> tuple[Guideline, ...]:
    memory = list(guidelines)
    for text in proposals:
        similarities = [compute_similarity(text, guideline.text) for guideline in memory]
        if max(similarities, default=0) >= settings.match_threshold:
            nearest = similarities.index(max(similarities))
            memory[nearest] = replace(memory[nearest], count=memory[nearest].count + 1, affirmed=step)
        else:
            memory.append(Guideline(text, count=1, created=step, affirmed=step))
    unexpired = [guideline for guideline in memory if step - guideline.affirmed <= settings.expiry_steps]
    unexpired.sort(key=lambda guideline: (-guideline.count, -guideline.affirmed))
    return tuple(unexpired[: settings.guidelines_kept])
