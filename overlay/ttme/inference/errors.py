"""Transient server errors, API keys, and the redaction of keys and URLs in messages."""

import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from urllib.parse import urlsplit

from ttme.exceptions import UsageError
from ttme.utils.text import collapse_whitespace, truncate_text

KEY_VARIABLE = "TTME_API_KEY"
_PUBLIC_PATH_SEGMENT = re.compile(r"|v\d(alpha|beta)?\d?|api|openai|chat|completions|inference|services|tinker-prod")
OVERLOAD_STATUSES = (408, 409, 429, 503, 529)


class TransientServerError(Exception):
    """A retryable failure. `retry_after_seconds` is the delay that the server requested, or 0."""

    def __init__(self, cause: str, retry_after_seconds: float = 0.0) -> None:
        super().__init__(cause)
        self.retry_after_seconds = retry_after_seconds


class ServerUnreachableError(TransientServerError):
    """The connection to the server failed."""


class ServerOverloadedError(TransientServerError):
    """The server is overloaded or rate-limited, regardless of the request's content."""


def is_retryable_status(status: int) -> bool:
    return status in OVERLOAD_STATUSES or status >= 500


def make_status_error(status: int, cause: str, retry_after_seconds: float) -> TransientServerError:
    return (ServerOverloadedError if status in OVERLOAD_STATUSES else TransientServerError)(cause, retry_after_seconds)


def parse_retry_after(headers: Mapping[str, str]) -> float:
    """Return the delay in seconds, or 0. The Retry-After header holds either seconds or a date."""
    value = headers.get("Retry-After", "")
    with suppress(ValueError):
        return max(0.0, float(value))
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(value).timestamp() - time.time())
    return 0.0


def read_api_key(*variables: str) -> str:
    """Return the value of the first of the environment `variables` that is set, or an empty string."""
    for name in variables:
        if key := os.environ.get(name, "").strip():
            if not (key.isascii() and key.isprintable()):
                raise UsageError(f"{name} contains a non-ASCII or unprintable character. Copy the key again.")
            return key
    return ""


def format_url(url: str) -> str:
    """Return `url` for a message. Some gateways take a key in the path, so its unknown segments are hidden."""
    parts = url.split("/")
    return "/".join(parts[:3] + [part if _PUBLIC_PATH_SEGMENT.fullmatch(part) else "***" for part in parts[3:]])


def redact_arguments(text: str) -> str:
    """Return command-line text without the private part of each URL, or the value of a key option."""
    text = re.sub(r"https?://[\w.:\[\]-]+/[^\s\"',\]\\]*", lambda url: format_url(url[0]), text)
    return re.sub(r"(--(?:hf[-_]token|api[-_]key)[= ]+)[^\s\"'\\]+", r"\1***", text)


def redact_error(cause: object, key: str, url: str) -> str:
    """Return `cause` on one line, without `key` and without the path of `url`, which a server may echo."""
    text = str(cause) or type(cause).__name__
    for segment in urlsplit(url).path.split("/"):
        if not _PUBLIC_PATH_SEGMENT.fullmatch(segment):
            text = re.sub(rf"(?<!\w){re.escape(segment)}(?!\w)", "***", text)
    return truncate_text(collapse_whitespace(text.replace(key, "[key]") if key else text), 400).rstrip(".")
