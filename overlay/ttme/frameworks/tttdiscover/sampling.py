"""The renderers and completers through which upstream's environments and rollouts call the model."""

from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

from ttt_discover.tinker_utils import renderers
from ttt_discover.tinker_utils.completers import TokensWithLogprobs

from ttme.config.settings import Settings
from ttme.frameworks.tttdiscover.sdk_replacements import ModelInput
from ttme.inference.template import ChatTemplate
from ttme.inference.thinking import CHANNEL_TAGS
from ttme.inference.token_client import TokenClient
from ttme.inference.types import (
    RESERVED_TOKENS,
    CallCache,
    LLMClient,
    Messages,
    Prompt,
    PromptTooLongError,
    Reply,
    SampledSequence,
)


class ChatSampler:
    """Samples from a chat API. The prompt remains a message list, and upstream's "tokens" are UTF-8 bytes."""

    tokenizer = None

    def __init__(self, llm_client: LLMClient) -> None:
        self.renderer = self
        self._llm_client = llm_client

    def build_generation_prompt(self, messages: Messages) -> Any:
        return SimpleNamespace(messages=messages, length=0)

    def get_stop_sequences(self) -> list[int]:
        return []

    def parse_response(self, response: list[int]) -> tuple[dict[str, str], bool]:
        return {"role": "assistant", "content": bytes(response).decode()}, True

    async def generate_reply(self, completer: Any, observation: Any, prompt: Prompt, cache: CallCache) -> Reply:
        return await self._llm_client.generate_reply(replace(prompt, messages=observation.messages), cache)

    def build_action(self, reply: Reply | None) -> TokensWithLogprobs:
        tokens = list(reply.text.encode()) if reply else []
        return TokensWithLogprobs(tokens, [0.0] * len(tokens))


class TokenSampler:
    """Audited as "Chat format" (prompt): only Qwen3 and gpt-oss use upstream's renderers, only gpt-oss its completer.

    Other models use their own chat template and stop tokens, and sample in one phase unless their thinking is capped.
    gpt-oss's prompt has the run's start date. A prompt that exceeds the context fails its candidate, not the run.
    """

    def __init__(self, settings: Settings, llm_client: TokenClient) -> None:
        self._settings = settings
        self._llm_client = llm_client
        self._template = template = llm_client.template
        self.tokenizer = template.tokenizer
        self.renderer: Any
        if settings.thinking == "off" or template.family == "other":
            self.renderer = _TemplateRenderer(template, settings)
        elif template.family == "gpt-oss":
            self.renderer = renderers.GptOssRenderer(template.tokenizer, True, "high", template.prompt_date.isoformat())
        else:
            self.renderer = renderers.Qwen3Renderer(template.tokenizer)

    async def generate_reply(self, completer: Any, observation: ModelInput, prompt: Prompt, cache: CallCache) -> Reply:
        if self._template.thinking_tags is CHANNEL_TAGS and prompt.thinking in (None, "on"):
            return await self._sample_phases(completer, observation, prompt, cache)
        return await self._llm_client.generate_from_tokens(observation.to_ints(), prompt, cache)

    def build_action(self, reply: Reply | None) -> TokensWithLogprobs:
        if reply is None or reply.sequence is None:
            return TokensWithLogprobs(self._template.stop_tokens[:1], [0.0], maybe_mask=[0.0])
        sampled = reply.sequence
        mask = [float(is_sampled) for is_sampled in sampled.mask] if sampled.forced_range else None
        return replace(_attach_logprobs(sampled.tokens, sampled.logprobs), maybe_mask=mask)

    async def _sample_phases(self, completer: Any, observation: ModelInput, prompt: Prompt, cache: CallCache) -> Reply:
        """Sample the thinking and then the answer with upstream's two-phase `completer`."""
        context, stop_tokens = self._settings.context, self._template.stop_tokens
        limit = min(context - RESERVED_TOKENS, observation.length + (prompt.max_reply_tokens or context))
        thinking_limit = min(limit, self._settings.thinking_limit)
        if observation.length >= thinking_limit:
            raise PromptTooLongError
        client = _SamplingClient(self._llm_client, prompt, cache)
        completer = replace(
            completer, sampling_client=client, phase1_max_tokens=thinking_limit, context_window=limit + RESERVED_TOKENS
        )
        action = await completer(observation, stop_tokens)
        masked = [index for index, is_sampled in enumerate(action.mask) if not is_sampled]
        forced_range = range(masked[0], masked[-1] + 1) if masked else range(0)
        sampled = SampledSequence(observation.to_ints(), action.tokens, action.logprobs, forced_range)
        is_finished = any(token in stop_tokens for token in action.tokens[-1:])
        return self._llm_client.parse_reply(sampled, is_finished=is_finished)


class _TemplateRenderer(renderers.Renderer):
    """Renders with the model's own chat template."""

    def __init__(self, template: ChatTemplate, settings: Settings) -> None:
        self.tokenizer = template.tokenizer
        self._template = template
        self._thinking = settings.thinking

    def build_generation_prompt(self, messages: Messages) -> ModelInput:
        text = self._template.render_prompt(Prompt(messages, None, self._thinking))
        return renderers.tinker.ModelInput.from_ints(self._template.encode_text(text))  # the SDK's class in RL arms

    def get_stop_sequences(self) -> list[int]:
        return self._template.stop_tokens

    def parse_response(self, response: list[int]) -> Any:
        stop_tokens = self._template.stop_tokens
        stop_token = next((token for token in response[-1:] if token in stop_tokens), stop_tokens[0])
        return renderers.parse_response_for_stop_token(response, self.tokenizer, stop_token)


@dataclass
class _SamplingClient:
    """The part of Tinker's sampling client that upstream's two-phase completer calls."""

    llm_client: TokenClient
    prompt: Prompt
    call_cache: CallCache
    phase: int = 0

    async def sample_async(self, prompt: ModelInput, num_samples: int, sampling_params: Any) -> Any:
        self.phase += 1
        completion = await self.llm_client.get_completion(
            prompt.to_ints(), sampling_params.max_tokens, self.prompt, self.call_cache, self.phase
        )
        return SimpleNamespace(sequences=[_attach_logprobs(completion.tokens, completion.logprobs)])


def _attach_logprobs(tokens: list[int], logprobs: list[float] | None) -> TokensWithLogprobs:
    # Only the RL update reads log-probabilities, but upstream always requires them.
    return TokensWithLogprobs(tokens, logprobs or [0.0] * len(tokens))


def create_model_sampler(settings: Settings, llm_client: LLMClient) -> ChatSampler | TokenSampler:
    return TokenSampler(settings, llm_client) if isinstance(llm_client, TokenClient) else ChatSampler(llm_client)
