"""The tokens that a regular expression allows at each position of a reply, computed by llguidance."""

import json
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ttme.inference.template import ChatTemplate

TokenMask = NDArray[np.bool_]


class RegexConstraints:
    """With `should_force_tokens`, literal text allows only its canonical tokens. vLLM's default engine allows any."""

    def __init__(self, template: ChatTemplate, vocabulary_size: int, *, should_force_tokens: bool = True) -> None:
        self._template = template
        self._vocabulary_size = vocabulary_size
        self._should_force_tokens = should_force_tokens

    @cached_property
    def _vocabulary(self) -> Any:
        import llguidance.hf

        eos_token = self._template.stop_tokens[0]
        return llguidance.hf.from_tokenizer(self._template.tokenizer, self._vocabulary_size, eos_token)

    def create_matcher(self, pattern: str) -> Any:
        import llguidance

        grammar = json.loads(llguidance.LLMatcher.grammar_from_regex(pattern))
        if not self._should_force_tokens:
            grammar["grammars"][0]["lark_grammar"] += '\n%llguidance {"no_forcing": true}'
        return llguidance.LLMatcher(self._vocabulary, json.dumps(grammar), log_level=0)

    def compute_mask(self, matcher: Any) -> TokenMask:
        return np.frombuffer(matcher.compute_logit_bias(), np.uint8)[: self._vocabulary_size] != 0

    def replay_masks(self, pattern: str | None, reply: Sequence[int]) -> Iterator[TokenMask]:
        """Yield the mask under which each token of `reply` was sampled.

        Another engine may allow a token that llguidance rejects. From that token on, nothing is masked.
        """
        matcher = self.create_matcher(pattern) if pattern else None
        for token in reply:
            if matcher and (mask := self.compute_mask(matcher))[token]:
                matcher.consume_token(token)
                yield mask
            else:
                matcher = None
                yield np.ones(self._vocabulary_size, bool)
