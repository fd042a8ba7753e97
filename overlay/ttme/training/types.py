"""The `Trainer` protocol and the types of its arguments and results."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ttme.inference.types import TokenModel

LORA_RANK = 32  # upstream's DiscoverConfig.lora_rank
LORA_ALPHA = 32

TokenValues = NDArray[np.float32]  # one value for each reply token


@dataclass(frozen=True)
class Rollout:
    """A prompt and the reply that was sampled for it, as token ids."""

    prompt: tuple[int, ...]
    reply: tuple[int, ...]
    mask: tuple[bool, ...]  # False for each reply token that was inserted and not sampled
    pattern: str | None = None  # the regular expression that constrained sampling

    @property
    def token_count(self) -> int:
        return len(self.prompt) + len(self.reply)


@dataclass(frozen=True)
class TrainingSample:
    """A rollout with the inputs of the importance-sampling loss."""

    rollout: Rollout
    sampled_logprobs: TokenValues
    advantages: TokenValues


@dataclass(frozen=True)
class GradientResult:
    """The output of a forward and backward pass. Each list has one entry for each sample."""

    logprobs: list[TokenValues]
    shared_lengths: list[int]  # prompt tokens whose layer activations were computed for another sample
    unscored_lengths: list[int]  # prompt tokens that skipped the output layer


@dataclass(frozen=True)
class AdamParameters:
    """The hyperparameters of one AdamW step."""

    learning_rate: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float = 0.0
    grad_clip_norm: float = 0.0  # 0 disables clipping


class Trainer(TokenModel, Protocol):
    """Trains one LoRA adapter. `generate_completion` samples from the weights that were last published.

    Every method raises TtmeError for a failure that the user can act on.
    """

    checkpoint_interval: int | None  # in steps; None keeps upstream's interval

    async def initialize_adapter(self, checkpoint_path: str | None, pattern: str | None) -> None:
        """Create the adapter, or restore it and its optimizer state from `checkpoint_path`.

        Also verify, before any candidate is sampled, that the back end supports what the run will call.
        """

    async def compute_reference_logprobs(self, rollouts: Sequence[Rollout]) -> list[TokenValues]:
        """Return each reply's log-probabilities under the base model."""

    async def accumulate_gradients(self, samples: Sequence[TrainingSample]) -> GradientResult:
        """Add the gradient of -sum(exp(logprob - sampled_logprob) * advantage), summed over all reply tokens."""

    async def step_optimizer(self, parameters: AdamParameters) -> float | None:
        """Apply and clear the gradient. Return its L2 norm, or None if the back end does not report it."""

    async def save_checkpoint(self, name: str) -> str:
        """Save the weights and the optimizer state. Return the `checkpoint_path` that restores them."""

    async def publish_weights(self, name: str | None) -> str | None:
        """Make `generate_completion` use the current weights. With a `name`, save them and return their path."""

    async def delete_old_checkpoints(self) -> None:
        """Delete each checkpoint but the latest. Call this only once the latest one's path is on disk."""
