"""Querying the model: truncate the prompt to the context window, send it, parse the reply, and retry once."""

import asyncio
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from ttme.methods.truncation import PromptInputs, Truncation, truncate_inputs
from ttme.methods.types import UnusableReplyError

RETRY_SUFFIX = "\n\nYou have answered this once already, and that reply could not be used: {problem}. Answer again."
SHRINK_FACTOR = 0.7  # applied to the token count of a prompt that the server rejected as too long
_OPERATION_NAME_PATTERN = re.compile(r"(?!(generate|execute|train|total)$)[a-z][a-z0-9_-]{0,39}")


@dataclass(frozen=True)
class LLMRequest:
    """One attempt at a query."""

    step: int
    operation: str
    subject: str
    attempt: int
    prompt: str
    pattern: str | None


class RequestTooLongError(Exception):
    """The server rejected a prompt as too long, although the local token count was within the limit."""


class MethodLLM(Protocol):
    """The model client that a method uses, and the run's event log."""

    @property
    def max_prompt_tokens(self) -> int: ...

    def count_tokens(self, prompt: str) -> int: ...

    async def send_request(self, request: LLMRequest) -> str:
        """Return the reply without its thinking. Raise TruncatedReplyError or RequestTooLongError."""

    async def record_event(self, step: int, kind: Literal["cut", "fallback"], subject: str, detail: str) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Query[T]:
    """A prompt whose inputs can be truncated to fit. The three callbacks receive the truncated inputs."""

    step: int
    operation: str  # under which its cost is counted
    subject: str  # unique within the step and operation
    inputs: PromptInputs
    truncations: Sequence[Truncation]  # least useful first
    render_prompt: Callable[[PromptInputs], str]
    parse_reply: Callable[[str, PromptInputs], T]  # raises UnusableReplyError
    build_pattern: Callable[[PromptInputs], str] | None = None  # the regex that `constrain` enforces on the reply

    def __post_init__(self) -> None:
        if not _OPERATION_NAME_PATTERN.fullmatch(self.operation):
            raise ValueError(f"{self.operation!r} cannot name an operation. Use one lower-case word, such as 'reflect'")

    @property
    def name(self) -> str:
        return f"{self.operation} {self.subject}"


@dataclass(frozen=True)
class QueryRunner:
    """Runs queries, and records an event for each one that is truncated or fails."""

    method_llm: MethodLLM

    async def run_query[T](self, query: Query[T]) -> T:
        """Return the parsed reply to `query`. Raise UnusableReplyError if the retry also fails."""
        try:
            return await self._attempt_query(query, 0, "")
        except UnusableReplyError as error:
            try:
                return await self._attempt_query(query, 1, RETRY_SUFFIX.format(problem=error))
            except UnusableReplyError as retry_error:
                await self.method_llm.record_event(query.step, "fallback", query.name, str(retry_error))
                raise

    async def run_query_or_none[T](self, query: Query[T]) -> T | None:
        try:
            return await self.run_query(query)
        except UnusableReplyError:
            return None

    async def _attempt_query[T](self, query: Query[T], attempt: int, prompt_suffix: str) -> T:
        max_tokens = self.method_llm.max_prompt_tokens

        def render_prompt(inputs: PromptInputs) -> str:
            return query.render_prompt(inputs) + prompt_suffix

        def is_within_limit(inputs: PromptInputs) -> bool:
            return self.method_llm.count_tokens(render_prompt(inputs)) <= max_tokens

        while truncated := await asyncio.to_thread(truncate_inputs, query.inputs, query.truncations, is_within_limit):
            if shortened := [key for key, value in query.inputs.items() if truncated[key] is not value]:
                detail = f"shortened to fit: {', '.join(shortened)}"
                await self.method_llm.record_event(query.step, "cut", query.name, detail)
            prompt = render_prompt(truncated)
            pattern = query.build_pattern(truncated) if query.build_pattern else None
            request = LLMRequest(query.step, query.operation, query.subject, attempt, prompt, pattern)
            try:
                return query.parse_reply(await self.method_llm.send_request(request), truncated)
            except RequestTooLongError:
                max_tokens = int(self.method_llm.count_tokens(prompt) * SHRINK_FACTOR)
        raise UnusableReplyError("the question does not fit the context, however it is cut")
