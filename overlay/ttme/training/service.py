"""The part of Tinker's SDK that upstream's train.py calls, implemented on a `Trainer`."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, fields
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
import tinker

from ttme.store import TrainingMetrics
from ttme.training.logprob_gap import verify_gap
from ttme.training.types import LORA_RANK, AdamParameters, Rollout, TokenValues, Trainer, TrainingSample


@dataclass(frozen=True)
class UpdateResult:
    """One optimizer step."""

    sequence_lengths: list[int]  # the token count of each sequence that was trained on
    metrics: TrainingMetrics


@dataclass(frozen=True)
class _CompletedFuture:
    """An SDK future. Each call finishes before it returns, which keeps the order in which upstream enqueues them."""

    result: Any = None

    async def result_async(self) -> Any:
        return self.result


class TrainingService:
    """Audited as "Trainer" (prompt): in the RL arms, upstream's Tinker SDK calls go to training.backend.

    Upstream still computes the advantages and the KL penalty. Tokens that were inserted and not sampled, such as those
    that end a capped thinking phase, get an advantage of 0, where upstream would train on them.
    """

    def __init__(
        self,
        trainer: Trainer,
        pattern: str | None,
        initial_gap: float | None,
        record_update: Callable[[UpdateResult], Awaitable[object]],
    ) -> None:
        self.last_update: UpdateResult | None = None  # None if the step had no sampled token
        self._trainer = trainer
        self._pattern = pattern
        self._initial_gap = initial_gap
        self._record_update = record_update
        self._rollouts: dict[bytes, Rollout] = {}
        self._reference_batch: dict[bytes, Rollout] = {}
        self._reference_pass: asyncio.Task[dict[bytes, TokenValues]] | None = None
        self._pending_update: Callable[[float | None], UpdateResult] | None = None

    def begin_step(self) -> None:
        self._rollouts, self._reference_batch = {}, {}
        self._reference_pass = self._pending_update = self.last_update = None

    def add_rollout(self, prompt: Sequence[int], reply: Sequence[int], mask: Sequence[float]) -> None:
        """Record a rollout. Upstream's later calls pass whole sequences, without the length of the prompt."""
        rollout = Rollout(tuple(prompt), tuple(reply), tuple(map(bool, mask)), self._pattern)
        self._rollouts[_hash_tokens([*prompt, *reply])] = rollout

    # The methods below have the SDK's names. This object is its module, and its service, training and sampling client.

    def ServiceClient(self, base_url: None) -> Self:
        return self

    async def create_lora_training_client_async(self, base_model: str, rank: int) -> Self:
        assert rank == LORA_RANK
        await self._trainer.initialize_adapter(None, self._pattern)
        return self

    async def create_training_client_from_state_with_optimizer_async(self, path: str) -> Self:
        await self._trainer.initialize_adapter(path, self._pattern)
        return self

    def create_sampling_client(self, model_path: str | None = None, base_model: str | None = None) -> Self:
        return self

    async def compute_logprobs_async(self, sequence: tinker.ModelInput) -> list[float | None]:
        """Return the base model's log-probabilities, with 0 over the prompt, which upstream masks.

        Upstream gathers one call for each sequence, so all are queued before the one batched pass starts.
        """
        key = _hash_tokens(sequence.to_ints())
        rollout = self._rollouts[key]
        if not any(rollout.mask):
            return [None, *[0.0] * (rollout.token_count - 1)]
        self._reference_batch[key] = rollout
        self._reference_pass = self._reference_pass or asyncio.create_task(self._run_reference_pass())
        return [None, *[0.0] * (len(rollout.prompt) - 1), *(await self._reference_pass)[key].tolist()]

    async def forward_backward_async(self, data: Sequence[tinker.Datum], loss_fn: str) -> _CompletedFuture:
        assert loss_fn == "importance_sampling"
        batch = [(key, sample) for key, sample in map(self._parse_datum, data) if any(sample.rollout.mask)]
        if batch:
            assert self._reference_pass
            references = await self._reference_pass
            await self._accumulate_gradients([sample for _, sample in batch], [references[key] for key, _ in batch])
        return _CompletedFuture(SimpleNamespace(loss_fn_outputs=[]))  # upstream discards the log-probabilities

    async def optim_step_async(self, adam_params: tinker.AdamParams) -> _CompletedFuture:
        if self._pending_update:
            parameters = {field.name: getattr(adam_params, field.name) for field in fields(AdamParameters)}
            self.last_update = self._pending_update(await self._trainer.step_optimizer(AdamParameters(**parameters)))
            await self._record_update(self.last_update)  # before the checkpoint, after which no resume repeats it
        return _CompletedFuture()

    async def save_state_async(self, name: str) -> _CompletedFuture:
        return _CompletedFuture(SimpleNamespace(path=await self._trainer.save_checkpoint(name)))

    async def save_weights_for_sampler_async(self, name: str) -> _CompletedFuture:
        return _CompletedFuture(SimpleNamespace(path=await self._trainer.publish_weights(name)))

    async def save_weights_and_get_sampling_client_async(self) -> Self:
        await self._trainer.publish_weights(None)
        return self

    async def _run_reference_pass(self) -> dict[bytes, TokenValues]:
        logprobs = await self._trainer.compute_reference_logprobs(list(self._reference_batch.values()))
        return dict(zip(self._reference_batch, logprobs, strict=True))

    def _parse_datum(self, datum: tinker.Datum) -> tuple[bytes, TrainingSample]:
        inputs = {name: tensor.to_numpy() for name, tensor in datum.loss_fn_inputs.items()}
        key = _hash_tokens([*datum.model_input.to_ints(), inputs["target_tokens"][-1]])
        rollout = self._rollouts[key]
        reply = slice(len(rollout.prompt) - 1, None)
        advantages = np.where(rollout.mask, inputs["advantages"][reply], np.float32(0))
        return key, TrainingSample(rollout, inputs["logprobs"][reply], advantages)

    async def _accumulate_gradients(self, samples: list[TrainingSample], references: list[TokenValues]) -> None:
        result = await self._trainer.accumulate_gradients(samples)
        mask = np.concatenate([sample.rollout.mask for sample in samples])
        sampler_logprobs = np.concatenate([sample.sampled_logprobs for sample in samples])[mask]
        advantages = np.concatenate([sample.advantages for sample in samples])[mask]
        trainer_logprobs = np.concatenate(result.logprobs)[mask]
        base_logprobs = np.concatenate(references)[mask]
        gap = verify_gap(sampler_logprobs, trainer_logprobs, base_logprobs, self._initial_gap)
        if self._initial_gap is None:
            self._initial_gap = gap
        self._pending_update = lambda grad_norm: UpdateResult(
            sequence_lengths=[sample.rollout.token_count for sample in samples],
            metrics=TrainingMetrics(
                loss=-float(np.sum(np.exp(trainer_logprobs - sampler_logprobs) * advantages, dtype=np.float64)),
                kl=float(np.mean(sampler_logprobs - base_logprobs, dtype=np.float64)),
                grad_norm=grad_norm,
                logprob_gap=gap,
                shared_lengths=result.shared_lengths,
                unscored_lengths=result.unscored_lengths,
            ),
        )


def _hash_tokens(tokens: Sequence[int]) -> bytes:
    return hashlib.sha256(np.array(tokens, np.int32).tobytes()).digest()
