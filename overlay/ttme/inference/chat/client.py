"""The `LLMClient` for chat servers: reply length limits, thinking control, and detection of truncated prompts."""

import random
import re
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ttme.exceptions import TtmeError
from ttme.inference.chat import token_counts
from ttme.inference.chat.errors import ContextExceededError
from ttme.inference.chat.replica import ChatReplica, Json, StreamedReply, UnfinishedReplyError
from ttme.inference.endpoint import Endpoint
from ttme.inference.thinking import ANY_TAG_PATTERN, detect_reply_tags
from ttme.inference.types import (
    CallCache,
    LLMCall,
    Messages,
    Prompt,
    PromptTooLongError,
    Reply,
    RequestFailedError,
    ThinkingMode,
)
from ttme.utils.text import escape_matches

FORCED_ANSWER_PROMPT = (
    "# Your work on this so far\n{work}\n\nThere is no more time to think. Give your whole final answer now."
)
MIN_CONTEXT_WINDOW = 256  # the minimum of any server, so a lower prompt token count is not a truncation
MAX_UNFINISHED_REPLIES = 4  # per request
HEALTH_CHECK_MESSAGES = [{"role": "user", "content": "What is 17 times 3?"}]
HEALTH_CHECK_TOKENS = 16
HIDDEN_THINKING_MARGIN = 100  # tokens

_CONTEXT_WINDOW_HINT = "Restart the server with a larger context. For Ollama, set OLLAMA_CONTEXT_LENGTH"
_FILTER_FINISH_REASONS = re.compile("content_filter|refusal|safety|recitation|prohibited_content", re.IGNORECASE)
_CONTROL_TOKENS = re.compile(
    rf"<[|\uff5c][^\s<>]{{1,40}}[|\uff5c]>|</?s>|<(start|end)_of_turn>|\[/?INST\]|{ANY_TAG_PATTERN.pattern}"
)


type _Attempt = tuple[StreamedReply, float]  # a reply and the time at which its request was sent


class ThinkingNotDisabledError(TtmeError):
    """The server generated thinking for a request that turned it off."""

    def __init__(self, model: str) -> None:
        super().__init__(
            f"{model} generates thinking although the request disables it, so its thinking cannot be turned off or "
            "capped on this server. Leave thinking and memory.thinking unset. Set provider options in chat.extra_body."
        )


@dataclass
class ChatClient:
    """Audited as "Chat path" (score): with --api chat, the server applies its own chat template to upstream's messages.

    Upstream's parser receives only the answer, so it extracts no code from the thinking.
    """

    endpoint: Endpoint[ChatReplica]
    model: str
    context_window: int
    temperature: float
    omitted_fields: Collection[str] = ()
    length_field: str = "max_tokens"
    extra_body: Mapping[str, Any] = field(default_factory=dict)
    server_context_window: int | None = None  # as the server reports it
    _max_request_tokens: int | None = None  # a limit below `context_window` that an error response reported

    def count_tokens(self, prompt: Prompt) -> int:
        return token_counts.estimate_prompt_tokens(prompt.messages)

    def escape_control_tokens(self, text: str) -> str:
        return escape_matches(_CONTROL_TOKENS, text)

    async def generate_reply(self, prompt: Prompt, call_cache: CallCache) -> Reply:
        if not isinstance(prompt.thinking, int):
            return _parse_reply(await self._load_or_run_call(prompt, call_cache, phase=1))
        max_tokens = self._get_max_tokens(prompt, self.context_window)
        capped_prompt = replace(prompt, max_reply_tokens=min(prompt.thinking, max_tokens // 2 + 1))
        first_call = await self._load_or_run_call(capped_prompt, call_cache, phase=1)
        if first_call.finish_reason == "stop":
            return _parse_reply(first_call)
        # Servers have no common way to continue a reply, so a second prompt includes it and requests the answer.
        *earlier, last = prompt.messages
        suffix = FORCED_ANSWER_PROMPT.format(work=ANY_TAG_PATTERN.sub("\n", first_call.reply).strip())
        messages = [*earlier, last | {"content": f"{last['content']}\n\n{suffix}"}]
        remaining_tokens = max(max_tokens - first_call.reply_tokens, 1)
        forced_prompt = replace(prompt, messages=messages, thinking="off", max_reply_tokens=remaining_tokens)
        return _parse_reply(await self._load_or_run_call(forced_prompt, call_cache, phase=2))

    def build_body(self, prompt: Prompt, max_tokens: int, seed: int) -> Json:
        body: dict[str, Any] = {
            "model": self.model,
            "messages": prompt.messages,
            self.length_field: max_tokens,
            "temperature": self.temperature,
            "seed": seed % 2**31,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        # Each server supports one of these two fields, and ignores or rejects the other.
        if prompt.thinking is not None:
            should_think = prompt.thinking != "off"
            body["chat_template_kwargs"] = {"enable_thinking": should_think, "thinking": should_think}
            body["reasoning_effort"] = "medium" if should_think else "none"
        if "gpt-oss" in self.model.lower() and prompt.thinking != "off":
            body["reasoning_effort"] = prompt.reasoning_effort
        return {name: value for name, value in body.items() if name not in self.omitted_fields} | dict(self.extra_body)

    async def check_health(self, replica: ChatReplica, thinking: ThinkingMode = None) -> StreamedReply:
        body = self.build_body(Prompt(HEALTH_CHECK_MESSAGES, None, thinking), HEALTH_CHECK_TOKENS, seed=0)
        return await replica.generate_completion(body)

    def _get_max_tokens(self, prompt: Prompt, context_window: int) -> int:
        """Return the reply's token limit. It has a lower bound, because the prompt's count is only an estimate."""
        available_tokens = max(context_window - self.count_tokens(prompt), context_window // 8)
        return min(prompt.max_reply_tokens or context_window, available_tokens)

    async def _load_or_run_call(self, prompt: Prompt, call_cache: CallCache, phase: int) -> LLMCall:
        escape = self.escape_control_tokens
        messages = [message | {"content": escape(message["content"])} for message in prompt.messages]
        if not (llm_call := await call_cache.load_call(phase, _format_transcript(messages))):
            llm_call, start_time = await self._run_call(replace(prompt, messages=messages), call_cache.get_seed(phase))
            await call_cache.save_call(phase, llm_call, start_time)
        if llm_call.finish_reason == "error":
            raise RequestFailedError(llm_call.reply)
        return llm_call

    async def _run_call(self, prompt: Prompt, seed: int) -> tuple[LLMCall, float]:
        """Return the call, which may have failed, and the time at which its last attempt was sent."""
        attempts: list[_Attempt] = []
        try:
            self._check_reply(prompt, await self._send_request(prompt, seed, attempts))
            cause = None
        except RequestFailedError as error:
            cause = str(error)
        *earlier_attempts, (reply, start_time) = attempts
        lost_tokens = sum(lost_reply.chunk_count for lost_reply, _ in earlier_attempts)
        llm_call = replace(to_llm_call(prompt.messages, reply), lost_tokens=lost_tokens)
        return replace(llm_call, reply=cause, finish_reason="error") if cause else llm_call, start_time

    async def _send_request(self, prompt: Prompt, seed: int, attempts: list[_Attempt]) -> StreamedReply:
        """Append each attempt to `attempts`. After a ContextExceededError, retry with a lower reply limit."""
        window = min(self.context_window, self._max_request_tokens or self.context_window)
        unfinished_count = 0

        async def send_attempt(replica: ChatReplica) -> StreamedReply:
            nonlocal unfinished_count
            attempts.append((reply := StreamedReply(), time.time()))
            # The first retry repeats the seed, since a proxy may have ended the stream.
            new_seed = unfinished_count > 1 and random.Random(f"{seed}/{unfinished_count}").getrandbits(31)
            body = self.build_body(prompt, self._get_max_tokens(prompt, window), new_seed or seed)
            try:
                return await replica.generate_completion(body, reply)
            except UnfinishedReplyError:
                if (unfinished_count := unfinished_count + 1) < MAX_UNFINISHED_REPLIES:
                    raise
                raise RequestFailedError(
                    f"the server ended the reply with no finish reason {unfinished_count} times, as Ollama does to a "
                    "reply that repeats itself"
                ) from None

        while True:
            try:
                return await self.endpoint.send_request(send_attempt, prompt.affinity, self.check_health)
            except ContextExceededError as error:
                if error.context_window and error.context_window < window:
                    window = self._max_request_tokens = error.context_window
                elif window - self.count_tokens(prompt) > window // 8:
                    window = window * 3 // 4
                else:
                    raise PromptTooLongError from None

    def _check_reply(self, prompt: Prompt, reply: StreamedReply) -> None:
        """Raise if `reply` was filtered, has hidden thinking despite thinking="off", or answers a truncated prompt."""
        if _FILTER_FINISH_REASONS.search(reply.finish_reason or ""):
            raise RequestFailedError(f"the server's content filter ended the reply ({reply.finish_reason})")
        prompt_tokens, reply_tokens = reply.usage.prompt_tokens or 0, reply.usage.reply_tokens or 0
        if prompt.thinking == "off" and reply_tokens > 2 * count_visible_tokens(reply) + HIDDEN_THINKING_MARGIN:
            raise ThinkingNotDisabledError(self.model)
        if self._is_prompt_truncated(prompt.messages, prompt_tokens):
            cause = f"the server read only {prompt_tokens:,} tokens of a longer prompt"
        elif self.server_context_window and prompt_tokens + reply_tokens > self.server_context_window:
            # The server dropped the oldest tokens.
            cause = (
                f"{prompt_tokens:,} prompt tokens and {reply_tokens:,} reply tokens overflow the server's context of "
                f"{self.server_context_window:,}"
            )
        else:
            return
        raise PromptTooLongError if prompt.is_truncatable else RequestFailedError(f"{cause}. {_CONTEXT_WINDOW_HINT}")

    def _is_prompt_truncated(self, messages: Messages, prompt_tokens: int) -> bool:
        """Return whether `prompt_tokens` is too low for `messages`. A truncating server counts only what it kept."""
        if prompt_tokens < MIN_CONTEXT_WINDOW:
            return False
        text = "".join(message["content"] for message in messages)
        offset = min(abs(prompt_tokens - self.context_window), prompt_tokens % 1024, -prompt_tokens % 1024)
        is_near_window_size = offset <= 8  # the configured window, or a multiple of 1024
        return prompt_tokens < token_counts.estimate_min_tokens(text) * (1 if is_near_window_size else 0.7)


def count_visible_tokens(reply: StreamedReply) -> int:
    """Return an upper estimate of the token count of the text that the server sent."""
    return max(reply.chunk_count, token_counts.estimate_max_tokens("".join(reply.thinking + reply.content)))


def to_llm_call(messages: Messages, reply: StreamedReply) -> LLMCall:
    """Convert `reply`. Thinking from a separate field is put between tags, which are closed even if it is truncated."""
    text = "".join(reply.content)
    if reply.thinking:
        text = f"<think>{''.join(reply.thinking)}</think>{text}"
    return LLMCall(
        prompt=_format_transcript(messages),
        reply=text.encode(errors="replace").decode(),  # JSON can contain a lone surrogate
        finish_reason="length" if reply.finish_reason == "length" else "stop",
        prompt_tokens=reply.usage.prompt_tokens or token_counts.estimate_prompt_tokens(messages),
        reply_tokens=reply.usage.reply_tokens or token_counts.estimate_max_tokens(text),
        cached_tokens=reply.usage.cached_tokens,
        model=reply.model,
    )


def _parse_reply(llm_call: LLMCall) -> Reply:
    answer = detect_reply_tags(llm_call.reply).extract_answer(llm_call.reply) or ""
    return Reply(text=answer, answer=answer, is_finished=llm_call.finish_reason == "stop")


def _format_transcript(messages: Messages) -> str:
    return "\n\n".join(f"[{message['role']}]\n{message['content']}" for message in messages)
