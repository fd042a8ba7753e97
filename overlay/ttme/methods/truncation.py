"""Truncating a prompt's inputs, least useful first, until the prompt fits the context window."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ttme.utils.text import truncate_start, truncate_text

PromptInputs = dict[str, Any]


@dataclass(frozen=True)
class Truncation:
    """Shortens the input `input_name`: a string, a list, or the string `field_name` of each item in a list."""

    input_name: str
    min_size: int = 0  # lower bound, until every truncation has reached its own `min_size`
    field_name: str | None = None
    should_keep_end: bool = False  # applies to strings only

    def get_size(self, inputs: PromptInputs) -> int:
        value = inputs[self.input_name]
        if self.field_name:
            return max((len(getattr(item, self.field_name)) for item in value), default=0)
        return len(value)

    def truncate_input(self, inputs: PromptInputs, size: int) -> PromptInputs:
        value = inputs[self.input_name]
        shorten = truncate_start if self.should_keep_end else truncate_text
        if field := self.field_name:
            value = [replace(item, **{field: shorten(getattr(item, field), size)}) for item in value]
        else:
            value = shorten(value, size) if isinstance(value, str) else value[:size]
        return inputs | {self.input_name: value}


def truncate_inputs(
    inputs: PromptInputs, truncations: Sequence[Truncation], is_within_limit: Callable[[PromptInputs], bool]
) -> PromptInputs | None:
    """Return `inputs` with the least truncation that satisfies `is_within_limit`, or None if none does."""
    if is_within_limit(inputs):
        return inputs
    for truncation in [*truncations, *(replace(truncation, min_size=0) for truncation in truncations)]:
        if truncation.get_size(inputs) <= truncation.min_size:
            continue
        smallest = truncation.truncate_input(inputs, truncation.min_size)
        if is_within_limit(smallest):
            return _truncate_to_limit(inputs, truncation, is_within_limit)
        inputs = smallest
    return None


def _truncate_to_limit(
    inputs: PromptInputs, truncation: Truncation, is_within_limit: Callable[[PromptInputs], bool]
) -> PromptInputs:
    sizes = range(truncation.min_size + 1, truncation.get_size(inputs))
    extra_size = bisect_left(sizes, True, key=lambda size: not is_within_limit(truncation.truncate_input(inputs, size)))
    return truncation.truncate_input(inputs, truncation.min_size + extra_size)
