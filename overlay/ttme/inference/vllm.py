"""The client for vLLM servers: model checks, and /v1/completions requests in token ids."""

import asyncio
import re
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import aiohttp
import orjson

from ttme.exceptions import TtmeError
from ttme.inference import errors
from ttme.inference.endpoint import Endpoint
from ttme.inference.errors import KEY_VARIABLE, ServerUnreachableError, TransientServerError
from ttme.inference.idle_timeout import await_stream, has_queued_requests
from ttme.inference.types import Completion, Request, RequestFailedError

CHAT_API_HINT = "For any server but vLLM 0.22 or later, pass --api chat, with --model as that server names it."
_HUB_ID_PATTERN = re.compile(r"\w[\w.-]*/[\w.-]+")
_UNSUPPORTED_SERVERS = {"llamacpp": "llama.cpp", "library": "Ollama", "sglang": "SGLang"}  # by a model's owned_by


@dataclass(frozen=True)
class ExpectedModel:
    """The model that a server must serve."""

    model: str
    context_window: int
    tokenizer_sample: tuple[str, list[int]] | None = None  # a text and its tokens
    rope_override: str | None = None  # the --hf-overrides that vLLM needs for this model, after version 0.22


class VllmReplica:
    """One vLLM server."""

    def __init__(self, url: str, expected: ExpectedModel, idle_timeout: float) -> None:
        self.base_url = url.rstrip("/").removesuffix("/v1")
        self.url = errors.format_url(self.base_url)  # for messages
        self.expected = expected
        self.last_token_time = 0.0
        self._idle_timeout = idle_timeout
        self._status_timeout = max(min(idle_timeout, 60), 5)  # for /metrics and /v1/models
        self._key = errors.read_api_key(KEY_VARIABLE, "VLLM_API_KEY")
        self._model_name = ""

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(sock_connect=30),
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            read_bufsize=2**20,  # the first line of a stream repeats the whole prompt
        )

    async def close(self) -> None:
        await self._session.close()

    async def generate_completion(self, request: Request, tokens: list[int]) -> Completion:
        """Send `request`, and append each token to `tokens` as it arrives."""
        stream = self._stream_completion(request, tokens)
        return await await_stream(stream, tokens.__len__, lambda: self._may_be_queued(bool(tokens)), self._idle_timeout)

    async def _may_be_queued(self, has_tokens: bool) -> bool:
        if has_tokens:
            async with self._send_request("GET", "/metrics", timeout_seconds=self._status_timeout) as response:
                if (is_queued := has_queued_requests(await response.text(errors="replace"))) is not None:
                    return is_queued
        # A gateway may not forward /metrics. In that case, a live server counts as having a queue.
        return bool(await self._fetch_model_cards())

    async def _fetch_model_cards(self) -> list[dict[str, Any]]:
        async with self._send_request("GET", "/v1/models", timeout_seconds=self._status_timeout) as response:
            await self._require_success(response)
            return self._parse_response(await response.read(), "data")["data"]

    async def resolve_model_name(self) -> str:
        """Return the server's name for the model. The first call raises TtmeError if it differs from `expected`."""
        if self._model_name:
            return self._model_name
        expected = self.expected
        cards = await self._fetch_model_cards()
        card = self._select_model_card([card for card in cards if not card.get("parent")])  # adapters have a parent
        if (limit := card.get("max_model_len") or expected.context_window) < expected.context_window:
            raise TtmeError(
                f"{self.url} serves a context of {limit} tokens, and would truncate replies. Restart it with "
                f"--max-model-len {expected.context_window}, or pass --set context={limit}."
            )
        if expected.tokenizer_sample and not await self._has_same_tokenizer(card["id"], *expected.tokenizer_sample):
            raise TtmeError(f"{self.url} serves {card.get('root')}, whose tokenizer is not that of {expected.model}.")
        if expected.rope_override and not await self._supports_attn_factor():
            raise TtmeError(
                f"{self.url} is not vLLM 0.22, and later versions ignore attn_factor in the configuration of "
                f"{expected.model}, so they sample from another distribution. Start the server with "
                f"--hf-overrides '{expected.rope_override}', and pass --set endpoint_has_overrides=true."
            )
        self._model_name = card["id"]
        return self._model_name

    async def _supports_attn_factor(self) -> bool:
        async with self._send_request("GET", "/version", timeout_seconds=60) as response:
            return bool(re.search(r'"version":\s*"0\.22\.', await response.text(errors="replace")))

    async def _has_same_tokenizer(self, model_name: str, text: str, expected_tokens: list[int]) -> bool:
        """Return False only if /tokenize returns other tokens for `text`. A gateway may not forward that route."""
        body = {"model": model_name, "prompt": text, "add_special_tokens": False}
        async with self._send_request("POST", "/tokenize", body, timeout_seconds=60) as response:
            if response.status != 200:
                return True
            return self._parse_response(await response.read(), "tokens")["tokens"] == expected_tokens

    def _select_model_card(self, cards: list[dict[str, Any]]) -> dict[str, Any]:
        """Return the expected model's card. Raise TtmeError for another model, because token ids are model-specific."""
        model = self.expected.model
        for card in cards:
            if server := _UNSUPPORTED_SERVERS.get(card.get("owned_by", "")):
                hint = f"Pass --api chat --model {card['id']}"
                raise TtmeError(f"{self.url} is {server}, which returns no token ids. {hint}")
            if _get_model_basename(card.get("root") or card["id"]) == _get_model_basename(model):
                return card
        roots = {str(card.get("root") or card["id"]) for card in cards}
        # Only a hub id identifies a model: a directory may have any name.
        if len(roots) == 1 and not all(_HUB_ID_PATTERN.fullmatch(name) for name in (*roots, model)):
            return cards[0]
        served_models = ", ".join(sorted(roots))
        raise TtmeError(f"{self.url} serves {served_models}, not {model}. Pass that as --model. {CHAT_API_HINT}")

    async def _stream_completion(self, request: Request, tokens: list[int]) -> Completion:
        """Stream the reply, so that the idle timeout can distinguish a long reply from a stalled server."""
        body = await self._build_body(request)
        finish = cached_tokens = None
        logprobs: list[float] = []
        async with self._send_request("POST", "/v1/completions", body) as response:
            await self._require_success(response)
            async for line in response.content:
                line = line.removeprefix(b"data:").strip()
                if line in (b"", b"[DONE]") or line.startswith(b":"):
                    continue
                chunk = self._parse_response(line, "choices")
                for choice in chunk["choices"]:
                    if choice.get("text") and choice.get("token_ids") is None:
                        raise TtmeError(f"{self.url} returns no token ids. {CHAT_API_HINT}")
                    tokens += choice.get("token_ids") or []
                    logprobs += (choice.get("logprobs") or {}).get("token_logprobs") or []
                    finish = choice.get("finish_reason") or finish
                    self.last_token_time = time.monotonic()
                if usage := chunk.get("usage"):
                    cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        if finish not in ("stop", "length"):
            raise TransientServerError(f"the reply broke off ({finish or 'no finish reason'})")
        if finish == "length" and len(tokens) < request.max_tokens:
            self._model_name = ""  # check the server again: it may have restarted with a smaller context
            raise TransientServerError("the reply ended before the requested length")
        if "logprobs" in body and (len(logprobs) != len(tokens) or None in logprobs):
            raise TtmeError(f"{self.url} returned {len(logprobs)} log-probabilities for {len(tokens)} sampled tokens.")
        return Completion(tokens, finish, cached_tokens, logprobs or None)

    async def _build_body(self, request: Request) -> dict[str, Any]:
        """Set every sampling field, because the server takes omitted ones from the model's defaults."""
        return {
            "model": await self.resolve_model_name(),
            "prompt": request.prompt,
            "max_tokens": request.max_tokens,
            "temperature": request.temperature,
            "top_p": 1.0,
            "top_k": 0,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "seed": request.seed,
            "stop_token_ids": request.stop_tokens,
            "add_special_tokens": False,
            "return_token_ids": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        } | ({"structured_outputs": {"regex": request.pattern}} if request.pattern else {})

    @asynccontextmanager
    async def _send_request(
        self, method: str, route: str, body: dict[str, Any] | None = None, timeout_seconds: float | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        url = self.base_url + route
        data = orjson.dumps(body) if body else None
        headers = {"Content-Type": "application/json"}
        try:
            async with (
                asyncio.timeout(timeout_seconds),
                self._session.request(method, url, data=data, headers=headers, allow_redirects=False) as response,
            ):
                yield response
        except (aiohttp.ClientConnectorError, TimeoutError) as error:
            raise ServerUnreachableError(self._redact_error(error)) from None
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError) as error:
            raise TransientServerError(self._redact_error(error)) from None

    async def _require_success(self, response: aiohttp.ClientResponse) -> None:
        if response.status == 200:
            return
        cause = await self._describe_response(response)
        if errors.is_retryable_status(response.status):
            raise errors.make_status_error(response.status, cause, errors.parse_retry_after(response.headers))
        hint = f"Set {KEY_VARIABLE} to the server's key." if response.status in (401, 403) else CHAT_API_HINT
        raise TtmeError(f"{self.url} refused the request: {cause}. {hint}")

    async def _describe_response(self, response: aiohttp.ClientResponse) -> str:
        return f"HTTP {response.status} {self._redact_error(await response.text(errors='replace'))}"

    def _redact_error(self, cause: object) -> str:
        return errors.redact_error(cause, self._key, self.base_url)

    def _parse_response(self, data: bytes, required_key: str) -> dict[str, Any]:
        try:
            message = orjson.loads(data)
        except orjson.JSONDecodeError:
            raise TransientServerError("the reply is not JSON") from None
        if not isinstance(message, dict) or not isinstance(message.get(required_key), list):
            raise TransientServerError(f"the server sent {self._redact_error(message)}")
        return message


class VllmEndpoint(Endpoint[VllmReplica]):
    """A `TokenModel` on one or more vLLM replicas."""

    async def check_replicas(self) -> None:
        await self.send_to_each_replica(VllmReplica.resolve_model_name)

    async def generate_completion(self, request: Request) -> Completion:
        attempts: list[list[int]] = []

        async def send_attempt(replica: VllmReplica) -> Completion:
            attempts.append([])
            return await replica.generate_completion(request, attempts[-1])

        async def check_health(replica: VllmReplica) -> Completion:
            return await replica.generate_completion(Request(request.prompt[:1], 1, 1.0, 0, request.stop_tokens), [])

        try:
            completion = await self.send_request(send_attempt, request.affinity, check_health)
        except RequestFailedError as error:
            error.lost_tokens = sum(map(len, attempts))
            raise
        return replace(completion, lost_tokens=sum(map(len, attempts[:-1])))


def _get_model_basename(model: str) -> str:
    return model.rstrip("/").rpartition("/")[2].lower()
