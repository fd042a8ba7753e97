"""Classifies a chat server's error responses. Servers share no error codes, so the message text is matched."""

import re
from collections.abc import Collection

from ttme.exceptions import TtmeError
from ttme.inference.errors import KEY_VARIABLE, is_retryable_status, make_status_error
from ttme.inference.types import RequestFailedError

_QUOTA_EXCEEDED = re.compile(r"insufficient[_ ](quota|balance|credits?|funds)|billing_hard_limit|credit balance", re.I)
_CONTEXT_EXCEEDED = re.compile(
    r"context[_ ](length|size|window)|(prompt|input) is too long|maximum prompt length|input (token count|length)", re.I
)
_REPORTED_CONTEXT_WINDOW = re.compile(r"context (?:length|size|window)(?: is| of)?(?: only)? \(?(\d{3,9})\b")
_TOKEN_RATE_LIMIT = re.compile(r"request too large.*?\blimit:? (\d{3,9})\b", re.I)
_CONTENT_FILTER = re.compile(r"content[_ ](filter|policy|management)|invalid_prompt|\bflagged\b|moderation", re.I)
# The optional request fields, each with the pattern of the error message that rejects it.
_OPTIONAL_FIELD_PATTERNS = {
    "chat_template_kwargs": "chat_template_kwargs",
    "reasoning_effort": r"reasoning[_. ]effort|support thinking|think value",
    "stream_options": "stream_options",
}
_HINTS_BY_PATTERN = {
    r"max_tokens.*not supported|use .?max_completion_tokens|(unsupported|unknown|unrecognized).{0,40}max_tokens": (
        "Pass --set chat.length_field=max_completion_tokens."
    ),
    r"max_(completion_|new_)?tokens": "Pass --set reply_tokens=N and --set memory.reply_tokens=N, within its limit.",
    r"\btemperature\b": "Pass --set temperature=1, or leave it to the server with --set chat.omit=temperature.",
    r"\bseed\b": "Pass --set chat.omit=seed, or chat.omit=seed,temperature to leave out both.",
}


class ContextExceededError(Exception):
    """The prompt and the requested reply length exceed the server's context window."""

    def __init__(self, context_window: int | None) -> None:
        self.context_window = context_window  # None if the server did not report it


class UnsupportedFieldsError(Exception):
    """The same request may succeed without `fields`."""

    def __init__(self, fields: Collection[str]) -> None:
        self.fields = fields


def classify_error(
    url: str, status: int, message: str, request_fields: Collection[str], retry_after_seconds: float = 0.0
) -> Exception:
    """Return the exception for an error response to a request with `request_fields`. `message` must be redacted."""
    cause = f"HTTP {status} {message}"
    if status == 402 or _QUOTA_EXCEEDED.search(message):
        return TtmeError(f"{url} reports that the quota is exhausted: {cause}. Add credit.")
    if limit := _TOKEN_RATE_LIMIT.search(message):  # retrying at this size would never succeed
        return ContextExceededError(int(limit[1]))
    if status not in (401, 429) and _CONTENT_FILTER.search(message):
        return RequestFailedError(f"the server's content filter refused it: {cause}")
    if is_retryable_status(status):
        return make_status_error(status, cause, retry_after_seconds)
    if status == 413 or _CONTEXT_EXCEEDED.search(message):
        reported = _REPORTED_CONTEXT_WINDOW.search(message)
        return ContextExceededError(int(reported[1]) if reported else None)
    named_fields = [field for field, regex in _OPTIONAL_FIELD_PATTERNS.items() if re.search(regex, message, re.I)]
    if rejected_fields := [field for field in named_fields if field in request_fields]:
        return UnsupportedFieldsError(rejected_fields)
    hint = _get_hint(status, message)
    if status in (400, 422, 451) and not hint:
        return RequestFailedError(f"the server refused it: {cause}")
    return TtmeError(f"{url} refused the request: {cause}. {hint}".strip())


def _get_hint(status: int, message: str) -> str:
    if status in (401, 403):
        return f"Set {KEY_VARIABLE} to the server's key."
    if status in (404, 405):
        return "Check --endpoint, and that --model is the name that the server uses."
    return next((hint for regex, hint in _HINTS_BY_PATTERN.items() if re.search(regex, message, re.I)), "")
