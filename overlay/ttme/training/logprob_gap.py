"""Compares the sampler's log-probabilities with the trainer's, to detect a sampler that is not using the adapter."""

import numpy as np

from ttme.exceptions import TtmeError
from ttme.training.types import TokenValues

MAX_GAP = 0.5  # nats per token
MIN_SIGNIFICANT_GAP = 1e-3


class SamplerMismatchError(TtmeError):
    """A step's replies were not sampled from the policy that is being trained."""


def measure_gap(first: TokenValues, second: TokenValues) -> float:
    """Return the mean absolute difference, in nats per token."""
    return float(np.abs(first - second).mean())


def verify_gap(
    sampler_logprobs: TokenValues, trainer_logprobs: TokenValues, base_logprobs: TokenValues, initial_gap: float | None
) -> float:
    """Return the gap between `sampler_logprobs` and `trainer_logprobs`, or raise SamplerMismatchError.

    `initial_gap` is the first update's gap. The adapter is zero then, so it is the rounding error between the engines.
    """
    gap = measure_gap(sampler_logprobs, trainer_logprobs)
    base_gap = measure_gap(sampler_logprobs, base_logprobs)
    if initial_gap is not None and gap > 2 * initial_gap + MIN_SIGNIFICANT_GAP and base_gap < gap / 2:
        raise SamplerMismatchError(
            f"The sampler is not using the adapter: its log-probabilities are {gap:.3g} nats per token from the "
            f"trainer's, and {base_gap:.3g} from the base model's."
        )
    if not gap <= MAX_GAP:
        raise SamplerMismatchError(
            f"The sampler is not using the trainer's weights: its log-probabilities are {gap:.3g} nats per token from "
            f"the trainer's, and the limit is {MAX_GAP}."
        )
    return gap
