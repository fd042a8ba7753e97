"""Builds the prompts of a method's requests and sends them to the run's model."""

import zlib
from dataclasses import dataclass, field
from typing import Literal

from ttme.config.settings import Settings
from ttme.inference.types import (
    RESERVED_TOKENS,
    LLMClient,
    Prompt,
    PromptTooLongError,
    ReasoningEffort,
    RequestFailedError,
)
from ttme.methods.queries import LLMRequest, RequestTooLongError
from ttme.methods.types import TruncatedReplyError, UnusableReplyError
from ttme.search.replay import Replayer
from ttme.store.events import RunEvent
from ttme.utils.log import logger

_LOW_EFFORT_OPERATIONS = ("select", "adapt", "propose")
_AFFINITY_PREFIX_LENGTH = 2000  # characters


@dataclass(frozen=True)
class MethodPromptBuilder:
    """Applies the run's settings and token limits to a method's prompts."""

    settings: Settings
    llm_client: LLMClient

    @property
    def max_reply_tokens(self) -> int:
        """memory.reply_tokens, scaled down to a server window smaller than `context`, but not below a quarter of it."""
        requested, window = self.settings.memory.reply_tokens, self.llm_client.context_window
        return min(requested, max(requested * window // self.settings.context, window // 4))

    @property
    def max_prompt_tokens(self) -> int:
        return self.llm_client.context_window - RESERVED_TOKENS - self.max_reply_tokens

    def count_tokens(self, prompt: str) -> int:
        return self.llm_client.count_tokens(self.build_prompt(prompt, "medium"))

    def build_prompt(self, text: str, effort: ReasoningEffort, pattern: str | None = None) -> Prompt:
        return Prompt(
            messages=[{"role": "user", "content": text}],
            max_reply_tokens=self.max_reply_tokens,
            thinking=self.settings.memory.thinking,
            reasoning_effort=effort,
            pattern=pattern if self.settings.constrain else None,
            affinity=zlib.crc32(text[:_AFFINITY_PREFIX_LENGTH].encode(errors="replace")),
            is_truncatable=True,
        )


@dataclass(frozen=True)
class CachedMethodLLM(MethodPromptBuilder):
    """A `MethodLLM` that sends requests through an `LLMClient` and caches the calls in the store."""

    replayer: Replayer
    _warned_operations: set[tuple[int, str]] = field(default_factory=set)

    async def send_request(self, request: LLMRequest) -> str:
        effort: ReasoningEffort = "low" if request.operation in _LOW_EFFORT_OPERATIONS else "medium"
        try:
            prompt = self.build_prompt(request.prompt, effort, request.pattern)
            reply = await self.llm_client.generate_reply(prompt, self.replayer.create_request_cache(request))
        except PromptTooLongError:
            raise RequestTooLongError from None
        except RequestFailedError as error:
            raise UnusableReplyError(f"the request failed: {error}") from None
        if reply.is_finished:
            return reply.answer
        if reply.answer.strip():
            raise TruncatedReplyError("it ran out of tokens. Be much briefer")
        raise TruncatedReplyError("it was still thinking when its tokens ran out. Think less")

    async def record_event(self, step: int, kind: Literal["cut", "fallback"], subject: str, detail: str) -> None:
        await self.replayer.async_store.put_event(RunEvent(step, kind, subject, detail))
        operation = subject.partition(" ")[0]
        if kind == "fallback" and (step, operation) not in self._warned_operations:
            self._warned_operations.add((step, operation))
            reason = detail.partition(". ")[0]
            logger.warning(f"in step {step}, {operation} gave no usable reply ({reason}). Continuing without it.")
