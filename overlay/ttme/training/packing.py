"""Packs the replies to one prompt into one sequence, so that the prompt is computed once."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from ttme.training.types import Rollout

ATTENTION_NAME = "ttme_shared_prompt"


@dataclass(frozen=True)
class Pack:
    """Rollouts with the same prompt. The input is the prompt, then each reply without its last token."""

    indices: list[int]  # of the rollouts in the batch
    rollouts: list[Rollout]

    @property
    def prompt(self) -> tuple[int, ...]:
        return self.rollouts[0].prompt

    @property
    def segment_lengths(self) -> list[int]:
        return [len(self.prompt), *(len(rollout.reply) - 1 for rollout in self.rollouts)]

    def build_inputs(self, device: torch.device) -> dict[str, Any]:
        """Return the keyword arguments of the decoder. Each reply's positions start at the end of the prompt."""
        prompt_length, *reply_lengths = self.segment_lengths
        tokens = [*self.prompt, *(token for rollout in self.rollouts for token in rollout.reply[:-1])]
        positions = [torch.arange(prompt_length), *(prompt_length + torch.arange(length) for length in reply_lengths)]
        return {
            "input_ids": torch.tensor([tokens], device=device),
            "position_ids": torch.cat(positions)[None].to(device),
            "segment_lengths": [length for length in self.segment_lengths if length],
            "use_cache": False,
        }

    def get_predictor_indices(self) -> list[int]:
        """Return, for each reply token in order, the index of the input token whose output predicts it."""
        indices: list[int] = []
        start = len(self.prompt)
        for length in self.segment_lengths[1:]:
            indices += [len(self.prompt) - 1, *range(start, start + length)]
            start += length
        return indices


def build_packs(rollouts: Sequence[Rollout], max_tokens: int) -> Iterator[Pack]:
    """Group `rollouts` by prompt, first-fit decreasing. Only a pack of one rollout may exceed `max_tokens`."""
    bins_by_prompt: dict[tuple[int, ...], list[list[int]]] = defaultdict(list)
    for index in sorted(range(len(rollouts)), key=lambda index: -len(rollouts[index].reply)):
        bins = bins_by_prompt[rollouts[index].prompt]
        capacity = max_tokens - rollouts[index].token_count
        for indices in bins:
            if sum(len(rollouts[other].reply) for other in indices) <= capacity:
                indices.append(index)
                break
        else:
            bins.append([index])
    for bins in bins_by_prompt.values():
        yield from (Pack(indices, [rollouts[index] for index in indices]) for indices in bins)


def compute_packed_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, segment_lengths: list[int], **options: Any
) -> tuple[Tensor, None]:
    """Causal attention in which each reply attends to the prompt and to itself. Inputs are [1, heads, tokens, size]."""
    attend = partial(scaled_dot_product_attention, scale=options["scaling"], enable_gqa=True)
    if len(segment_lengths) <= 2:
        return attend(query, key, value, is_causal=True).transpose(1, 2), None
    segments = zip(*(tensor.split(segment_lengths, dim=2) for tensor in (query, key, value)), strict=True)
    (prompt_query, prompt_key, prompt_value), *replies = segments
    outputs = [attend(prompt_query, prompt_key, prompt_value, is_causal=True)]
    for reply_query, reply_key, reply_value in replies:
        keys = torch.cat([prompt_key, reply_key], dim=2)
        values = torch.cat([prompt_value, reply_value], dim=2)
        outputs.append(attend(reply_query, keys, values, causal_lower_right(reply_query.shape[2], keys.shape[2])))
    return torch.cat([output.transpose(1, 2) for output in outputs], dim=1), None


AttentionInterface.register(ATTENTION_NAME, compute_packed_attention)
