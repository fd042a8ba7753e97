"""Token counts on the chat API: estimates made without a tokenizer, and the usage that a server reports."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from ttme.inference.types import Messages

TEMPLATE_TOKENS = 300  # an upper estimate of what a chat template adds: some add a system message

# Tokens are seldom shorter than a match of the first pattern, and never longer than a match of the second.
_SHORTEST_TOKEN_PATTERN = re.compile(r"[A-Za-z]{1,6}|\s{2,4}|[^ ]")
_LONGEST_TOKEN_PATTERN = re.compile(r"[^\r\n\w]?[^\W\d]+|\d{1,3}|[^\s\w]+")


def estimate_max_tokens(text: str) -> int:
    continuation_bytes = len(text.encode(errors="replace")) - len(text)
    return len(_SHORTEST_TOKEN_PATTERN.findall(text)) + continuation_bytes // 2


def estimate_min_tokens(text: str) -> int:
    return len(_LONGEST_TOKEN_PATTERN.findall(text))


def estimate_prompt_tokens(messages: Messages) -> int:
    return TEMPLATE_TOKENS + sum(estimate_max_tokens(message["content"]) for message in messages)


@dataclass(frozen=True)
class Usage:
    """The token counts of one request. A count is None if the server did not report it."""

    prompt_tokens: int | None = None
    reply_tokens: int | None = None  # thinking included
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None

    @classmethod
    def from_json(cls, usage: Any) -> Self:
        """Parse a `usage` object. Gemini omits thinking from completion_tokens, and counts it only in total_tokens."""
        prompt_tokens = _get_count(usage, "prompt_tokens")
        reply_tokens = _get_count(usage, "completion_tokens")
        if prompt_tokens and (total_tokens := _get_count(usage, "total_tokens")):
            reply_tokens = max(reply_tokens or 0, total_tokens - prompt_tokens)
        cached_tokens = _get_count(usage, "prompt_tokens_details", "cached_tokens")
        reasoning_tokens = _get_count(usage, "completion_tokens_details", "reasoning_tokens")
        return cls(prompt_tokens, reply_tokens, cached_tokens, reasoning_tokens)


def _get_count(value: Any, *keys: str) -> int | None:
    with suppress(LookupError, TypeError, ValueError):
        for key in keys:
            value = value[key]
        return int(float(value)) if 0 <= float(value) < 2**31 else None
    return None
