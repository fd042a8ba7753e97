"""Verifies, before a run samples, that vLLM applies every part of an adapter and reports the right probabilities.

vLLM accepts an adapter and silently skips the modules that it was not started for. A new adapter is zero and would
hide that, so each probe uses a random one.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch

from ttme.exceptions import TtmeError
from ttme.inference.types import Completion, Request
from ttme.inference.vllm_adapters import AdapterEndpoint, format_adapter_flags
from ttme.training.checkpoints import INITIAL_CHECKPOINT, CheckpointDirectory
from ttme.training.logprob_gap import MIN_SIGNIFICANT_GAP
from ttme.training.policy import LoraPolicy
from ttme.training.resources import OUTPUT_LAYER
from ttme.training.types import LORA_RANK, Rollout

AdapterPart = Literal["attention layers", "MLP layers", "output layer"]

ROUNDING_GAP = 0.05  # nats per token, between two engines in bfloat16
MAX_BASE_GAP = 0.2
PROBE_TEMPERATURE = 2.0  # at which raw and processed log-probabilities are far apart
_MODULE_MARKERS: dict[AdapterPart, str] = {
    "attention layers": ".self_attn.",
    "MLP layers": ".mlp.",
    "output layer": f".{OUTPUT_LAYER}.",
}
_RELATIVE_PERTURBATION = 2.0  # the norm of a random adapter's update, over that of the weight


@dataclass(frozen=True)
class ProbeResult:
    """One reply of the server at `url`. `part` of the adapter was random, or all of it was zero if `part` is None."""

    url: str
    part: AdapterPart | None
    request: Request
    completion: Completion


class SamplerCheck:
    """Compares vLLM with the policy. Sampling and verification are separate calls, since the two may share a GPU."""

    def __init__(
        self, policy: LoraPolicy, endpoint: AdapterEndpoint, checkpoints: CheckpointDirectory, request: Request
    ) -> None:
        self._policy = policy
        self._endpoint = endpoint
        self._checkpoints = checkpoints
        self._request = replace(request, temperature=1.0)

    async def sample_probes(self, pattern: str | None) -> list[ProbeResult]:
        """Leave the zero adapter loaded: vLLM's CPU build applies the last adapter's output layer to the base model."""
        probes = []
        for index, (part, marker) in enumerate(_MODULE_MARKERS.items()):
            if any(marker in name for name in self._policy.parameters):
                with self._randomize_adapter(part):
                    directory = self._checkpoints.save_adapter(f"probe-{index}")
                await self._endpoint.switch_adapter(directory)
                probes += await self._sample_replicas(part, self._request)
        await self._endpoint.switch_adapter(self._checkpoints.save_adapter(INITIAL_CHECKPOINT))
        base_probes = await self._sample_replicas(None, self._request)
        if pattern or self._policy.temperature != 1:
            base_probes += await self._sample_replicas(None, replace(self._request, temperature=PROBE_TEMPERATURE))
        return base_probes + probes

    def verify_probes(self, probes: Sequence[ProbeResult]) -> None:
        """Raise TtmeError, with the cause, for the first probe that the policy does not reproduce."""
        flags = format_adapter_flags(LORA_RANK, self._policy.shape.target_modules)
        for probe in probes:
            base_gap = self._measure_gap(probe, use_adapter=False)
            if probe.part:
                with self._randomize_adapter(probe.part):
                    adapter_gap = self._measure_gap(probe, use_adapter=True)
                if not adapter_gap < max(base_gap / 2, ROUNDING_GAP):
                    raise TtmeError(
                        f"{probe.url} does not apply an adapter's {probe.part}: its log-probabilities are "
                        f"{adapter_gap:.3g} nats per token from the adapter's and {base_gap:.3g} from the base "
                        f"model's. Start vLLM with {flags}"
                    )
            elif probe.request.temperature != 1:
                raw_probe = replace(probe, request=replace(probe.request, temperature=1.0))
                if self._measure_gap(raw_probe, use_adapter=False) + MIN_SIGNIFICANT_GAP < base_gap:
                    raise TtmeError(
                        f"{probe.url} reports log-probabilities from before temperature and constraints are applied, "
                        f"which are not those that it samples from. Start vLLM with {flags}"
                    )
            elif not base_gap < MAX_BASE_GAP:
                raise TtmeError(
                    f"The log-probabilities of {probe.url} are {base_gap:.3g} nats per token from the trainer's. "
                    "It serves other weights than --model, or a quantized copy."
                )

    async def _sample_replicas(self, part: AdapterPart | None, request: Request) -> list[ProbeResult]:
        completions = await self._endpoint.sample_each_replica(request)
        return [ProbeResult(url, part, request, completion) for url, completion in completions]

    def _measure_gap(self, probe: ProbeResult, *, use_adapter: bool) -> float:
        reply = tuple(probe.completion.tokens)
        rollout = Rollout(tuple(probe.request.prompt), reply, (True,) * len(reply))
        run_temperature, self._policy.temperature = self._policy.temperature, probe.request.temperature
        try:
            (logprobs,) = self._policy.compute_logprobs([rollout], use_adapter=use_adapter)
        finally:
            self._policy.temperature = run_temperature
        return float(np.abs(logprobs - np.asarray(probe.completion.logprobs)).mean())

    @contextmanager
    def _randomize_adapter(self, part: AdapterPart) -> Iterator[None]:
        """Fill the B matrices of `part` with seeded noise, and set them back to their initial zeros on exit."""
        generator = torch.Generator().manual_seed(0)
        matrices = {
            name: parameter.data
            for name, parameter in self._policy.parameters.items()
            if _MODULE_MARKERS[part] in name and ".lora_B." in name
        }
        for name, matrix in matrices.items():
            weight = self._policy.model.get_submodule(name.partition(".lora_B.")[0]).get_base_layer().weight
            row_norm = float(weight[:64].float().norm(dim=1).mean())
            deviation = _RELATIVE_PERTURBATION * row_norm / math.sqrt(LORA_RANK / 3)  # A's rows have norm sqrt(1/3)
            matrix.copy_(deviation * torch.randn(matrix.shape, generator=generator))
        try:
            yield
        finally:
            for matrix in matrices.values():
                matrix.zero_()
