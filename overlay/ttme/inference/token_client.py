"""The `LLMClient` for models that take and return token ids. It applies the chat template locally."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from ttme.inference.template import ChatTemplate
from ttme.inference.types import (
    RESERVED_TOKENS,
    CallCache,
    Completion,
    LLMCall,
    Prompt,
    PromptTooLongError,
    Reply,
    Request,
    RequestFailedError,
    SampledSequence,
    TokenModel,
)

FORCED_ANSWER_TEXT = "\n\nI have no more time to think, so I will answer now."


@dataclass(frozen=True)
class TokenClient:
    """An `LLMClient` on a `TokenModel`."""

    model: TokenModel
    template: ChatTemplate
    context_window: int
    temperature: float

    def count_tokens(self, prompt: Prompt) -> int:
        return len(self.template.encode_text(self.template.render_prompt(prompt)))

    def escape_control_tokens(self, text: str) -> str:
        return self.template.escape_control_tokens(text)

    async def generate_reply(self, prompt: Prompt, call_cache: CallCache) -> Reply:
        prompt_ids = self.template.encode_text(self.template.render_prompt(prompt))
        return await self.generate_from_tokens(prompt_ids, prompt, call_cache)

    async def generate_from_tokens(self, prompt_ids: Sequence[int], prompt: Prompt, call_cache: CallCache) -> Reply:
        """Generate a reply with the options of `prompt`, and with `prompt_ids` in place of its messages."""
        available_tokens = self.context_window - RESERVED_TOKENS - len(prompt_ids)
        max_tokens = min(prompt.max_reply_tokens or self.context_window, available_tokens)
        if max_tokens <= 0:
            raise PromptTooLongError
        # With a thinking limit, at least half of `max_tokens` is reserved for the answer.
        first_limit = min(prompt.thinking, max(max_tokens // 2, 1)) if isinstance(prompt.thinking, int) else max_tokens
        completion = await self.get_completion(prompt_ids, first_limit, prompt, call_cache, phase=1)
        sequence = SampledSequence(prompt_ids, completion.tokens, completion.logprobs)
        if completion.finish == "length" and first_limit < max_tokens:
            sequence, completion = await self._force_answer(prompt_ids, completion, max_tokens, prompt, call_cache)
        return self.parse_reply(sequence, is_finished=completion.finish == "stop")

    def parse_reply(self, sequence: SampledSequence, is_finished: bool) -> Reply:
        text = self.template.decode_tokens(sequence.tokens)
        answer = self.template.extract_answer(self.template.decode_prompt(tuple(sequence.prompt)), text)
        return Reply(text, answer or "", is_finished, sequence)

    async def get_completion(
        self, prompt_ids: Sequence[int], max_tokens: int, prompt: Prompt, call_cache: CallCache, phase: int
    ) -> Completion:
        """Return the completion from `call_cache`, or else request it from the model and store it."""
        text = self.template.decode_prompt(tuple(prompt_ids))
        if cached := await call_cache.load_call(phase, text):
            if cached.finish_reason == "error":
                raise RequestFailedError(cached.reply)
            return cached.completion or Completion(self.template.encode_text(cached.reply), cached.finish_reason)
        seed, stop_tokens = call_cache.get_seed(phase), self.template.stop_tokens
        request = Request(prompt_ids, max_tokens, self.temperature, seed, stop_tokens, prompt.pattern, prompt.affinity)
        start_time = time.time()
        try:
            completion = await self.model.generate_completion(request)
        except RequestFailedError as error:
            failed_call = LLMCall(text, str(error), "error", len(prompt_ids), 0, lost_tokens=error.lost_tokens)
            await call_cache.save_call(phase, failed_call, start_time)
            raise
        llm_call = LLMCall(
            prompt=text,
            reply=self.template.decode_tokens(completion.tokens),
            finish_reason=completion.finish,
            prompt_tokens=len(prompt_ids),
            reply_tokens=len(completion.tokens),
            cached_tokens=completion.cached_tokens,
            completion=completion,
            lost_tokens=completion.lost_tokens,
            model=self.template.model_version,
        )
        await call_cache.save_call(phase, llm_call, start_time)
        return completion

    async def _force_answer(
        self, prompt_ids: Sequence[int], partial: Completion, max_tokens: int, prompt: Prompt, call_cache: CallCache
    ) -> tuple[SampledSequence, Completion]:
        """Continue `partial`, after inserting the end of the thinking if the model has not generated it."""
        template = self.template
        prompt_text = template.decode_prompt(tuple(prompt_ids))
        is_thinking = template.extract_answer(prompt_text, template.decode_tokens(partial.tokens)) is None
        forced = template.encode_text(FORCED_ANSWER_TEXT + template.thinking_tags.closing_tag) if is_thinking else []
        prefix = partial.tokens + forced
        if (remaining_tokens := max_tokens - len(prefix)) <= 0:
            return SampledSequence(prompt_ids, partial.tokens, partial.logprobs), partial
        continuation = await self.get_completion([*prompt_ids, *prefix], remaining_tokens, prompt, call_cache, phase=2)
        logprobs = partial.logprobs and [*partial.logprobs, *[0.0] * len(forced), *(continuation.logprobs or [])]
        forced_range = range(len(partial.tokens), len(prefix))
        return SampledSequence(prompt_ids, prefix + continuation.tokens, logprobs, forced_range), continuation
