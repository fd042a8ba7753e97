"""The `local` back end: PEFT and PyTorch on this machine, sampling from the engine of the frozen arms."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ttme.exceptions import TtmeError
from ttme.inference.types import Completion, Request, TokenModel
from ttme.inference.vllm_adapters import AdapterEndpoint
from ttme.training.checkpoints import INITIAL_CHECKPOINT, CheckpointDirectory
from ttme.training.policy import LoraPolicy
from ttme.training.sampler_check import SamplerCheck
from ttme.training.types import AdamParameters, GradientResult, Rollout, TokenValues, TrainingSample


class LocalTrainer:
    """A `Trainer` whose `sampler` runs on the policy's own modules, and so needs no weight transfer."""

    checkpoint_interval: int | None = 1

    def __init__(self, policy: LoraPolicy, sampler: TokenModel, checkpoints: CheckpointDirectory) -> None:
        self._policy = policy
        self._sampler = sampler
        self._checkpoints = checkpoints
        self._checkpoint_name: str | None = None
        self._has_unsaved_update = False

    async def generate_completion(self, request: Request) -> Completion:
        return await self._sampler.generate_completion(request)

    async def initialize_adapter(self, checkpoint_path: str | None, pattern: str | None) -> None:
        if checkpoint_path:
            await asyncio.to_thread(self._checkpoints.load_checkpoint, checkpoint_path)
            self._checkpoint_name = self._checkpoints.get_path(checkpoint_path).name
        await self.delete_old_checkpoints()

    async def compute_reference_logprobs(self, rollouts: Sequence[Rollout]) -> list[TokenValues]:
        return await self._run_policy(self._policy.compute_logprobs, rollouts, use_adapter=False)

    async def accumulate_gradients(self, samples: Sequence[TrainingSample]) -> GradientResult:
        return await self._run_policy(self._policy.accumulate_gradients, samples)

    async def step_optimizer(self, parameters: AdamParameters) -> float | None:
        self._has_unsaved_update = True
        return await self._run_policy(self._policy.step_optimizer, parameters)

    async def save_checkpoint(self, name: str) -> str:
        """Upstream saves the last step twice, so unchanged weights keep the checkpoint that they have."""
        if self._has_unsaved_update or not self._checkpoint_name:
            await asyncio.to_thread(self._checkpoints.save_checkpoint, name)
            self._checkpoint_name, self._has_unsaved_update = name, False
        return self._checkpoint_name

    async def publish_weights(self, name: str | None) -> str | None:
        return self._checkpoint_name

    async def delete_old_checkpoints(self) -> None:
        if self._checkpoint_name:
            await asyncio.to_thread(self._checkpoints.export_adapter, self._checkpoint_name)
        await asyncio.to_thread(self._checkpoints.delete_other_checkpoints, self._checkpoint_name or INITIAL_CHECKPOINT)

    async def _run_policy[T](self, function: Callable[..., T], *arguments: Any, **keywords: Any) -> T:
        try:
            return await asyncio.to_thread(function, *arguments, **keywords)
        except torch.OutOfMemoryError as error:
            raise TtmeError(
                f"The trainer ran out of memory on {self._policy.device}: {str(error).partition(' GPU ')[0]} "
                "Stop the other processes on that device, or resume on a larger one."
            ) from None


class VllmTrainer(LocalTrainer):
    """Samples from vLLM, which loads each checkpoint as an adapter.

    With `shared_device`, vLLM and the policy alternate on that GPU: one is in host memory while the other runs.
    """

    def __init__(
        self,
        policy: LoraPolicy,
        endpoint: AdapterEndpoint,
        checkpoints: CheckpointDirectory,
        probe_request: Request,
        shared_device: str | None = None,
    ) -> None:
        super().__init__(policy, endpoint, checkpoints)
        self._endpoint = endpoint
        self._probe_request = probe_request
        self._shared_device = shared_device
        self._is_sampler_suspended = False
        self._published_name: str | None = None

    async def initialize_adapter(self, checkpoint_path: str | None, pattern: str | None) -> None:
        check = SamplerCheck(self._policy, self._endpoint, self._checkpoints, self._probe_request)
        probes = await check.sample_probes(pattern)
        await self._run_policy(check.verify_probes, probes)
        await super().initialize_adapter(checkpoint_path, pattern)

    async def publish_weights(self, name: str | None) -> str | None:
        if self._is_sampler_suspended:
            await asyncio.to_thread(self._policy.move_to_device, "cpu")
            await self._endpoint.wake_servers()
            self._is_sampler_suspended = False
        if self._checkpoint_name and self._checkpoint_name != self._published_name:
            await self._endpoint.switch_adapter(self._checkpoints.get_path(self._checkpoint_name))
            self._published_name = self._checkpoint_name
        return self._checkpoint_name

    async def _run_policy[T](self, function: Callable[..., T], *arguments: Any, **keywords: Any) -> T:
        if self._shared_device and not self._is_sampler_suspended:
            await self._endpoint.suspend_servers()
            self._is_sampler_suspended = True
            await super()._run_policy(self._policy.move_to_device, self._shared_device)
        return await super()._run_policy(function, *arguments, **keywords)
