"""Replacements for Tinker's SDK in the frozen arms."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Self


class NullTrainer:
    """No-op implementations of the SDK calls that `train.main` makes outside the RL update."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def get_tokenizer(self) -> Any:
        return self._tokenizer

    def ServiceClient(self, base_url: None) -> Self:
        return self

    async def _return_self(self, *_: Any, **__: Any) -> Self:
        return self

    create_lora_training_client_async = save_weights_and_get_sampling_client_async = _return_self
    save_state_async = save_weights_for_sampler_async = _return_self

    async def result_async(self) -> Any:
        return SimpleNamespace(path="frozen")


@dataclass(frozen=True)
class EncodedTextChunk:
    """A contiguous sequence of a prompt's tokens."""

    tokens: Sequence[int]

    @property
    def length(self) -> int:
        return len(self.tokens)


@dataclass(frozen=True)
class ModelInput:
    """A tokenized prompt."""

    chunks: Sequence[EncodedTextChunk]

    @classmethod
    def from_ints(cls, tokens: Sequence[int]) -> Self:
        return cls([EncodedTextChunk(tokens)])

    @classmethod
    def empty(cls) -> Self:
        return cls([])

    @property
    def length(self) -> int:
        return sum(chunk.length for chunk in self.chunks)

    def to_ints(self) -> list[int]:
        return [token for chunk in self.chunks for token in chunk.tokens]


SDK_REPLACEMENTS = {
    "tinker.ModelInput": ModelInput,
    "tinker.types.EncodedTextChunk": EncodedTextChunk,
    "tinker.SamplingParams": SimpleNamespace,
}
