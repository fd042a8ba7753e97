"""In-process inference on a transformers model, with continuous batching."""

import asyncio
import threading
import warnings
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import AutoModelForCausalLM, DynamicCache
from transformers.cache_utils import DynamicLayer

from ttme.exceptions import TtmeError
from ttme.inference.constraints import RegexConstraints
from ttme.inference.template import ChatTemplate
from ttme.inference.types import Completion, Request

MAX_BATCH_SIZE = 32


@dataclass
class _BatchRow:
    request: Request
    future: Future[Completion]
    generator: torch.Generator
    matcher: Any  # an llguidance matcher, if the reply must match a pattern
    cached_tokens: int = 0
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)  # after the temperature and the pattern

    @property
    def token_count(self) -> int:
        return len(self.request.prompt) + len(self.tokens)


def load_model(directory: Path, device: str) -> Any:
    """Load the weights into host memory, in the dtype that is fastest on `device`."""
    # A CPU without bfloat16 instructions emulates them, many times slower.
    dtype = torch.bfloat16 if device != "cpu" or torch.cpu._is_avx512_bf16_supported() else torch.float32
    try:
        return AutoModelForCausalLM.from_pretrained(directory, dtype=dtype).eval()
    except (OSError, ValueError) as error:
        raise TtmeError(f"The weights in {directory} cannot be loaded: {str(error).partition('\n')[0]}") from None


def get_default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


class EmbeddedModel:
    """A `TokenModel` that generates on a thread of this process, on the device that `model` is on."""

    def __init__(self, model: Any, template: ChatTemplate) -> None:
        warnings.filterwarnings("ignore", "`past_key_values` is deprecated")  # pyproject.toml caps the version
        self._model = model
        self._device = model.device
        self._constraints = RegexConstraints(template, model.config.vocab_size)
        self._request_queue: SimpleQueue[_BatchRow | None] = SimpleQueue()
        self._rows: list[_BatchRow] = []
        self._cache: Any = None  # left-padded, so that every row ends in the last column
        self._thread = threading.Thread(target=self._run_batch_loop, daemon=True)
        self._thread.start()

    async def generate_completion(self, request: Request) -> Completion:
        matcher = self._constraints.create_matcher(request.pattern) if request.pattern else None
        row = _BatchRow(request, Future(), torch.Generator().manual_seed(request.seed), matcher)
        row.future.set_running_or_notify_cancel()
        self._request_queue.put(row)
        return await asyncio.wrap_future(row.future)

    async def close(self) -> None:
        self._request_queue.put(None)
        await asyncio.to_thread(self._thread.join, 1)

    def _run_batch_loop(self) -> None:
        torch.set_grad_enabled(False)
        while (new_rows := self._dequeue_rows()) is not None:
            try:
                new_rows.sort(key=lambda row: tuple(row.request.prompt))
                for _, same_prompt_rows in groupby(new_rows, key=lambda row: row.request.prompt):
                    self._prefill_rows(list(same_prompt_rows))
                self._remove_finished_rows()
                if self._rows and (self._request_queue.empty() or len(self._rows) >= MAX_BATCH_SIZE):
                    self._run_decode_step()
            except Exception as error:  # propagate every failure to the waiting callers
                for row in (*self._rows, *new_rows):
                    if not row.future.done():
                        row.future.set_exception(TtmeError(f"The embedded model failed: {error}"))
                self._rows = []

    def _dequeue_rows(self) -> list[_BatchRow] | None:
        new_rows: list[_BatchRow] = []
        while len(self._rows) + len(new_rows) < MAX_BATCH_SIZE:
            if (self._rows or new_rows) and self._request_queue.empty():
                break
            if (row := self._request_queue.get()) is None:
                return None
            new_rows.append(row)
        return new_rows

    def _prefill_rows(self, new_rows: list[_BatchRow]) -> None:
        """Compute the prompt that `new_rows` share once, reusing the longest prefix that a running row has cached."""
        prompt = new_rows[0].request.prompt
        cache, prefix_length = self._copy_cached_prefix(prompt[:-1])
        tokens = torch.tensor([prompt[prefix_length:]], device=self._device)
        logits = self._model(input_ids=tokens, past_key_values=cache, logits_to_keep=1).logits
        for row in new_rows:
            row.cached_tokens = prefix_length if row is new_rows[0] else len(prompt)
            self._sample_token(row, logits[0, -1])
        cache.batch_repeat_interleave(len(new_rows))
        if self._rows:
            width = max(len(prompt), self._cache.get_seq_length())
            for old, new in zip(self._cache.layers, cache.layers, strict=True):
                new.keys = _concatenate_padded(old.keys, new.keys, width)
                new.values = _concatenate_padded(old.values, new.values, width)
        self._rows = self._rows + new_rows
        self._cache = cache

    def _copy_cached_prefix(self, prompt: Any) -> tuple[Any, int]:
        lengths = [_get_common_prefix_length(prompt, row.request.prompt) for row in self._rows]
        if not (prefix_length := max(lengths, default=0)):
            return create_cache(), 0
        index = lengths.index(prefix_length)
        start = self._cache.get_seq_length() - (self._rows[index].token_count - 1)
        prefix = (slice(index, index + 1), slice(None), slice(start, start + prefix_length))
        return create_cache((layer.keys[prefix], layer.values[prefix]) for layer in self._cache.layers), prefix_length

    def _run_decode_step(self) -> None:
        lengths = torch.tensor([[row.token_count] for row in self._rows], device=self._device)
        columns = torch.arange(self._cache.get_seq_length() + 1, 0, -1, device=self._device)
        logits = self._model(
            input_ids=torch.tensor([row.tokens[-1:] for row in self._rows], device=self._device),
            attention_mask=columns <= lengths,
            position_ids=lengths - 1,
            past_key_values=self._cache,
        ).logits
        for row, row_logits in zip(self._rows, logits[:, -1], strict=True):
            self._sample_token(row, row_logits)
        self._remove_finished_rows()

    def _sample_token(self, row: _BatchRow, logits: torch.Tensor) -> None:
        request = row.request
        logits = logits.float().cpu()
        if row.matcher:
            is_allowed = torch.from_numpy(self._constraints.compute_mask(row.matcher))
            if row.matcher.is_error():
                raise ValueError(row.matcher.get_error())
            logits = logits.masked_fill(~is_allowed, -torch.inf)
        probabilities = torch.softmax(logits / max(request.temperature, 1e-5), -1)
        cumulative = probabilities.cumsum(-1, dtype=torch.float64)
        draw = torch.rand(1, generator=row.generator, dtype=torch.float64) * cumulative[-1]
        token = int(torch.searchsorted(cumulative, draw, right=True))
        row.tokens.append(token)
        row.logprobs.append(float(probabilities[token].log()))
        if token in request.stop_tokens or len(row.tokens) >= request.max_tokens:
            finish: Any = "stop" if token in request.stop_tokens else "length"
            row.future.set_result(Completion(row.tokens, finish, row.cached_tokens, row.logprobs))
        elif row.matcher:
            row.matcher.consume_token(token)

    def _remove_finished_rows(self) -> None:
        active_indices = [index for index, row in enumerate(self._rows) if not row.future.done()]
        if len(active_indices) < len(self._rows):
            self._rows = [self._rows[index] for index in active_indices]
            width = max((row.token_count for row in self._rows), default=2) - 1
            for layer in self._cache.layers:
                layer.keys = layer.keys[active_indices, :, -width:]
                layer.values = layer.values[active_indices, :, -width:]


def _concatenate_padded(old: torch.Tensor, new: torch.Tensor, width: int) -> torch.Tensor:
    return torch.cat([pad(part, (0, 0, width - part.shape[-2], 0)) for part in (old, new)])


def _get_common_prefix_length(first: Any, second: Any) -> int:
    differing = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


SPARE_COLUMNS = 64


class _PreallocatedLayer(DynamicLayer):
    """Writes each token into spare columns. Its base class copies the whole cache for each token."""

    keys: Tensor
    values: Tensor
    _buffers: tuple[Tensor, ...] = ()  # the keys and the values, with their spare columns

    def update(self, new_keys: Tensor, new_values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if not (start := self.get_seq_length()):
            return super().update(new_keys, new_values)
        end = start + new_keys.shape[-2]
        if not self._has_capacity(end):
            padding = (0, 0, 0, end - start + SPARE_COLUMNS)
            self._buffers = (pad(self.keys, padding), pad(self.values, padding))
        for buffer, new_columns in zip(self._buffers, (new_keys, new_values), strict=True):
            buffer[..., start:end, :] = new_columns
        self.keys, self.values = (buffer[..., :end, :] for buffer in self._buffers)
        return self.keys, self.values

    def _has_capacity(self, column_count: int) -> bool:
        # Adding or removing a batch row replaces `keys`, which is then no longer a view of the buffer.
        is_view = bool(self._buffers) and self.keys.data_ptr() == self._buffers[0].data_ptr()
        return is_view and column_count <= self._buffers[0].shape[-2]


def create_cache(layers: Iterable[tuple[Tensor, Tensor]] = ()) -> Any:
    """Return a cache that is initialized with a copy of the keys and values in `layers`."""
    cache = DynamicCache()
    cache.layer_class_to_replicate = _PreallocatedLayer
    for index, (keys, values) in enumerate(layers):
        cache.update(keys, values, index)
    return cache
