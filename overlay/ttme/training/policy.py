"""A transformers model with a LoRA adapter: log-probabilities, gradients and optimizer steps."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
import psutil
import torch
from peft import LoraConfig, get_peft_model
from peft.helpers import disable_input_dtype_casting
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ttme.exceptions import TtmeError
from ttme.inference.constraints import RegexConstraints, TokenMask
from ttme.training.packing import ATTENTION_NAME, Pack, build_packs
from ttme.training.resources import CPU_CHUNK_LOGITS, GPU_CHUNK_LOGITS, MAX_CPU_PACK_TOKENS, ModelShape
from ttme.training.types import (
    LORA_ALPHA,
    LORA_RANK,
    AdamParameters,
    GradientResult,
    Rollout,
    TokenValues,
    TrainingSample,
)

MAX_CPU_ACTIVATION_BYTES = 4 * 2**30

ChunkLoss = Callable[[Tensor, slice], Tensor]  # takes a chunk's log-probabilities and its rows in the pack


class LoraPolicy:
    """Adds an adapter to `base_model` in place, so an embedded engine on that model samples with the adapter.

    Log-probabilities are those of the sampling distribution: divided by `temperature`, and renormalized over the
    tokens that a rollout's pattern allows.
    """

    def __init__(
        self,
        base_model: Any,
        *,
        context_window: int,
        temperature: float = 1.0,
        seed: int = 0,
        constraints: RegexConstraints | None = None,
    ) -> None:
        self.shape = ModelShape.from_config(base_model.config.to_dict(), context_window)
        self.temperature = temperature
        self._base_model = base_model
        self._context_window = context_window
        self._constraints = constraints
        config = LoraConfig(
            task_type="CAUSAL_LM", r=LORA_RANK, lora_alpha=LORA_ALPHA, target_modules=self.shape.target_modules
        )
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.model = get_peft_model(base_model, config).eval()
        self.parameters = {name: value for name, value in self.model.named_parameters() if value.requires_grad}
        self.optimizer = torch.optim.AdamW(self.parameters.values())

    @property
    def device(self) -> torch.device:
        return self._base_model.device

    def move_to_device(self, device: str) -> None:
        """Move the weights and the optimizer state, and release the GPU memory that they occupied."""
        self.model.to(device)
        self.optimizer.load_state_dict(self.optimizer.state_dict())  # casts the state to its parameter's device
        torch.cuda.empty_cache()

    def compute_logprobs(self, rollouts: Sequence[Rollout], *, use_adapter: bool) -> list[TokenValues]:
        logprobs: dict[int, TokenValues] = {}
        adapter_context = nullcontext() if use_adapter else self.model.disable_adapter()
        with torch.no_grad(), self._use_packed_attention(), adapter_context:
            for pack in self._build_packs(rollouts):
                logprobs |= self._score_replies(pack, self._compute_hidden_states(pack))
        return [logprobs[index] for index in range(len(rollouts))]

    def accumulate_gradients(self, samples: Sequence[TrainingSample]) -> GradientResult:
        rollouts = [sample.rollout for sample in samples]
        logprobs: dict[int, TokenValues] = {}
        shared_lengths = [0] * len(samples)
        with torch.enable_grad(), self._use_packed_attention():
            for pack in self._build_packs(rollouts):
                logprobs |= self._backpropagate_pack(pack, [samples[index] for index in pack.indices])
                for index in pack.indices[1:]:
                    shared_lengths[index] = len(pack.prompt)
        ordered_logprobs = [logprobs[index] for index in range(len(samples))]
        return GradientResult(ordered_logprobs, shared_lengths, [len(rollout.prompt) for rollout in rollouts])

    def step_optimizer(self, parameters: AdamParameters) -> float:
        """Return the gradient's L2 norm before clipping."""
        max_norm = parameters.grad_clip_norm or torch.inf
        norm = torch.nn.utils.clip_grad_norm_(self.parameters.values(), max_norm)
        if not norm.isfinite():
            raise TtmeError(f"The gradient norm is {float(norm)}, so the update was not applied.")
        self.optimizer.param_groups[0].update(
            lr=parameters.learning_rate,
            betas=(parameters.beta1, parameters.beta2),
            eps=parameters.eps,
            weight_decay=parameters.weight_decay,
        )
        self.optimizer.step()
        self.optimizer.zero_grad()
        return float(norm)

    def _build_packs(self, rollouts: Sequence[Rollout]) -> Iterator[Pack]:
        window = self._context_window
        return build_packs(rollouts, window if self.device.type == "cuda" else min(window, MAX_CPU_PACK_TOKENS))

    def _backpropagate_pack(self, pack: Pack, samples: Sequence[TrainingSample]) -> dict[int, TokenValues]:
        sampled_logprobs = self._concatenate_values([sample.sampled_logprobs for sample in samples])
        advantages = self._concatenate_values([sample.advantages for sample in samples])

        def compute_loss(logprobs: Tensor, rows: slice) -> Tensor:
            return -(torch.exp(logprobs - sampled_logprobs[rows]) * advantages[rows]).sum()

        with self._checkpoint_layers(sum(pack.segment_lengths)):
            hidden_states = self._compute_hidden_states(pack)
        return self._score_replies(pack, hidden_states, compute_loss)

    def _concatenate_values(self, values: Sequence[TokenValues]) -> Tensor:
        return torch.from_numpy(np.concatenate(values)).to(self.device)

    def _compute_hidden_states(self, pack: Pack) -> Tensor:
        """Return one row for each reply token: the decoder output that predicts it."""
        with self._enable_autocast():
            output = self._base_model.get_decoder()(**pack.build_inputs(self.device))
        return output.last_hidden_state[0, pack.get_predictor_indices()]

    def _score_replies(
        self, pack: Pack, hidden_states: Tensor, compute_loss: ChunkLoss | None = None
    ) -> dict[int, TokenValues]:
        """Return log-probabilities by batch index. Only one chunk of logits exists at a time.

        With `compute_loss`, backpropagate through the output layer chunk by chunk, then once through the decoder.
        """
        targets = torch.tensor([token for rollout in pack.rollouts for token in rollout.reply], device=self.device)
        chunk_logits = GPU_CHUNK_LOGITS if self.device.type == "cuda" else CPU_CHUNK_LOGITS
        chunk_rows = max(chunk_logits // self.shape.vocabulary_size, 1)
        masks = self._generate_masks(pack)
        logprobs = torch.empty(len(targets), device=self.device)
        # Allocated once: a small tensor kept from each chunk would pin that chunk's freed memory in the C heap.
        gradients = torch.empty_like(hidden_states)
        for start in range(0, len(targets), chunk_rows):
            rows = slice(start, start + chunk_rows)
            chunk = hidden_states[rows].detach().requires_grad_(compute_loss is not None)
            with self._enable_autocast():
                logits = self._base_model.get_output_embeddings()(chunk).float()
            if self.temperature != 1:
                logits = logits / self.temperature
            if masks:
                is_allowed = torch.from_numpy(np.stack(list(islice(masks, chunk_rows)))).to(self.device)
                logits = logits.masked_fill(~is_allowed, -torch.inf)
            chunk_logprobs = -torch.nn.functional.cross_entropy(logits, targets[rows], reduction="none")
            del logits
            if compute_loss:
                compute_loss(chunk_logprobs, rows).backward()
                assert chunk.grad is not None
                gradients[rows] = chunk.grad
            logprobs[rows] = chunk_logprobs.detach()
        if compute_loss:
            hidden_states.backward(gradients)
        replies = logprobs.cpu().split([len(rollout.reply) for rollout in pack.rollouts])
        return {index: reply.numpy() for index, reply in zip(pack.indices, replies, strict=True)}

    def _generate_masks(self, pack: Pack) -> Iterator[TokenMask] | None:
        if not any(rollout.pattern for rollout in pack.rollouts):
            return None
        assert self._constraints
        replay_masks = self._constraints.replay_masks
        return chain.from_iterable(replay_masks(rollout.pattern, rollout.reply) for rollout in pack.rollouts)

    def _enable_autocast(self) -> Any:
        """Return the context in which the float32 adapter's matrix products run in the base model's dtype."""
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self._base_model.dtype == torch.bfloat16)

    @contextmanager
    def _use_packed_attention(self) -> Iterator[None]:
        config = self._base_model.config
        previous, config._attn_implementation = config._attn_implementation, ATTENTION_NAME
        try:
            with disable_input_dtype_casting(self.model):
                yield
        finally:
            config._attn_implementation = previous

    @contextmanager
    def _checkpoint_layers(self, token_count: int) -> Iterator[None]:
        """Recompute in the backward pass only the layers whose activations do not fit in available memory."""
        layer_bytes = self.shape.estimate_layer_activation_bytes(token_count, self._base_model.dtype.itemsize)
        retained_count = self._get_available_bytes(token_count) // layer_bytes
        layers = self._base_model.get_decoder().layers[: max(self.shape.layer_count - retained_count, 0)]
        for layer in layers:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        try:
            yield
        finally:
            for layer in layers:
                del layer.forward

    def _get_available_bytes(self, token_count: int) -> int:
        if self.device.type != "cuda":
            return min(psutil.virtual_memory().available // 4, MAX_CPU_ACTIVATION_BYTES)
        usable_bytes = torch.cuda.mem_get_info(self.device)[0] + torch.cuda.memory_reserved(self.device)
        return max(usable_bytes - self.shape.estimate_memory_bytes(token_count, is_on_gpu=True), 0) // 2
