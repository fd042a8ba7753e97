"""The HTTP client for one OpenAI-compatible chat server. Importing the openai SDK would slow every start."""

import json
import re
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import httpx2

from ttme.inference import errors
from ttme.inference.chat.errors import UnsupportedFieldsError, classify_error
from ttme.inference.chat.token_counts import Usage
from ttme.inference.errors import ServerUnreachableError, TransientServerError
from ttme.inference.idle_timeout import await_stream, has_queued_requests

Json = dict[str, Any]

_ABORT_FINISH_REASONS = (None, "abort", "error", "insufficient_system_resource")


class UnfinishedReplyError(TransientServerError):
    """The stream ended cleanly after some tokens, with no finish reason. Ollama does that to a repetitive reply."""


@dataclass
class StreamedReply:
    """The part of a reply that has been received."""

    thinking: list[str] = field(default_factory=list)
    content: list[str] = field(default_factory=list)
    finish_reason: str | None = None
    usage: Usage = field(default_factory=Usage)
    model: str | None = None
    fingerprint: str | None = None

    @property
    def chunk_count(self) -> int:
        """The number of text chunks received, which approximates the token count."""
        return len(self.thinking) + len(self.content)

    def add_chunk(self, chunk: Json) -> None:
        self.usage = Usage.from_json(chunk["usage"]) if chunk.get("usage") else self.usage
        self.model = str(chunk["model"]) if chunk.get("model") else self.model
        self.fingerprint = chunk.get("system_fingerprint") or self.fingerprint
        for choice in chunk.get("choices") or []:
            part = choice.get("delta") or choice.get("message") or {}
            if thought := part.get("reasoning_content") or part.get("reasoning"):
                self.thinking.append(str(thought))
            if content := part.get("content"):
                self.content.append(_extract_text(content))
            self.finish_reason = choice.get("finish_reason") or self.finish_reason


class ChatReplica:
    """One chat server. An optional field that it rejects is omitted from later requests."""

    def __init__(self, url: str, idle_timeout: float) -> None:
        self.base_url = normalize_base_url(url)
        self.url = errors.format_url(self.base_url)  # for messages
        self.last_token_time = 0.0
        self._idle_timeout = idle_timeout
        self._key = errors.read_api_key(errors.KEY_VARIABLE)
        self._unsupported_fields: set[str] = set()
        self._client = httpx2.AsyncClient(
            base_url=self.base_url,
            headers={"Authorization": f"Bearer {self._key or 'none'}"},
            timeout=httpx2.Timeout(None, connect=30),
            limits=httpx2.Limits(max_connections=None),
            verify=urlsplit(url).scheme == "https",  # loading certificates is slow, and no redirect is followed
        )

    async def close(self) -> None:
        await self._client.aclose()

    async def generate_completion(self, body: Json, reply: StreamedReply | None = None) -> StreamedReply:
        """Send `body`, and add each chunk to `reply` as it arrives."""
        reply = reply or StreamedReply()
        may_be_queued = partial(self._may_be_queued, reply)
        while True:
            supported_body = {name: value for name, value in body.items() if name not in self._unsupported_fields}
            stream = self._stream_completion(supported_body, reply)
            try:
                return await await_stream(stream, lambda: reply.chunk_count, may_be_queued, self._idle_timeout)
            except UnsupportedFieldsError as error:
                self._unsupported_fields.update(error.fields)

    async def fetch_list(self, url: str, key: str) -> list[Json]:
        """Return the objects under `key` in the JSON at `url`, or an empty list if the server has no such route."""
        with suppress(httpx2.HTTPError, ValueError, LookupError, TypeError):
            payload = (await self._client.get(url, timeout=30)).json()
            return [item for item in payload[key] if isinstance(item, dict)]
        return []

    async def _may_be_queued(self, reply: StreamedReply) -> bool:
        if not reply.chunk_count:  # the server may also be generating hidden thinking
            return True
        with suppress(httpx2.HTTPError):
            url = f"{self.base_url.removesuffix('/v1')}/metrics"
            if (is_queued := has_queued_requests((await self._client.get(url, timeout=30)).text)) is not None:
                return is_queued
        return time.monotonic() - self.last_token_time < self._idle_timeout  # other requests are receiving tokens

    async def _stream_completion(self, body: Json, reply: StreamedReply) -> StreamedReply:
        """Stream the reply, so that the idle timeout can distinguish a long reply from a stalled server."""
        try:
            async with aclosing(self._read_chunks(body)) as chunks:
                async for chunk in chunks:
                    if error := chunk.get("error"):  # inside a reply that began with status 200
                        code = error.get("code") if isinstance(error, dict) else None
                        status = code if isinstance(code, int) and code >= 400 else 500
                        raise classify_error(self.url, status, self._describe_error(error), body)
                    reply.add_chunk(chunk)
                    if reply.chunk_count:
                        self.last_token_time = time.monotonic()
        except httpx2.HTTPError as error:
            error_type = TransientServerError if reply.model else ServerUnreachableError
            raise error_type(errors.redact_error(error, self._key, self.base_url)) from None
        except (ValueError, AttributeError, TypeError):
            raise TransientServerError("the reply is not a chat completion") from None
        if reply.finish_reason in _ABORT_FINISH_REASONS:
            error_type = UnfinishedReplyError if reply.chunk_count and not reply.finish_reason else TransientServerError
            raise error_type(f"the reply broke off ({reply.finish_reason or 'no finish reason'})")
        return reply

    async def _read_chunks(self, body: Json) -> AsyncGenerator[Any]:
        async with self._client.stream("POST", "/chat/completions", json=body) as response:
            if not response.is_success:
                await response.aread()
                message = self._describe_error(_parse_error(response.text))
                retry_after_seconds = errors.parse_retry_after(response.headers)
                raise classify_error(self.url, response.status_code, message, body, retry_after_seconds)
            if "application/json" in response.headers.get("Content-Type", ""):  # some gateways do not stream
                yield json.loads(await response.aread())
                return
            response.headers["Content-Type"] = "text/event-stream"  # EventSource requires it, and some servers omit it
            async for event in httpx2.EventSource(response):
                if event.data.strip() not in ("", "[DONE]"):
                    yield json.loads(event.data)

    def _describe_error(self, error: Any) -> str:
        details = error if isinstance(error, dict) else {}
        parts = [details[key] for key in ("message", "type", "code", "param") if isinstance(details.get(key), str)]
        cause = " | ".join(dict.fromkeys(parts)) if details.get("message") else error
        return errors.redact_error(cause, self._key, self.base_url)


def _parse_error(text: str) -> Any:
    with suppress(ValueError, AttributeError):
        return (body := json.loads(text)).get("error", body)
    return text or "with no body"


def normalize_base_url(url: str) -> str:
    """Return `url` without /chat/completions, and with /v1 appended unless its path contains a version."""
    url = url.rstrip("/").removesuffix("/chat/completions")
    return url if re.search(r"/v\d", urlsplit(url).path) else f"{url}/v1"


def _extract_text(content: str | list[Json]) -> str:
    """Return the text of `content`. Some servers send a list of parts, one of which is the thinking."""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
