"""The measured cost of a run in tokens, FLOPs and time, by operation and by step."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Self

import numpy as np

from ttme.analysis.accounting import sort_operations
from ttme.analysis.cost.flops import Architecture, FloatArray
from ttme.store import Store, TrainingRecord

STEP_COLUMN, START_COLUMN, END_COLUMN, PROMPT_COLUMN, CACHED_COLUMN, REPLY_COLUMN, FLOPS_COLUMN = range(7)


@dataclass(frozen=True, kw_only=True)
class Cost:
    """The cost of a set of calls. `seconds` is the time in which at least one of them was running."""

    calls: float
    prompt_tokens: float
    cached_tokens: float
    reply_tokens: float
    flops: float | None  # None if the model's architecture is unknown
    seconds: float

    @property
    def tokens(self) -> float:
        return self.prompt_tokens + self.reply_tokens

    @property
    def uncached_tokens(self) -> float:
        return self.tokens - self.cached_tokens


@dataclass(frozen=True)
class ResourceUsage:
    """Every call and RL update of one run."""

    rows_by_operation: dict[str, FloatArray]  # a row for each call or RL update, indexed by the *_COLUMN constants
    has_flops: bool
    is_cache_assumed: bool  # the server never reported cached tokens

    @classmethod
    def from_store(cls, store: Store) -> Self:
        model = Architecture.from_config(store.metadata.model.get("config"))
        rows = defaultdict(list)
        seen_prompts = set()
        calls = list(store.calls.iterate_calls())
        has_cache_counts = any(call.cached_tokens is not None for call in calls)
        for call in calls:
            cached = call.cached_tokens or 0  # vLLM 0.22 omits a count of 0
            if not has_cache_counts and (call.step, call.prompt) in seen_prompts:
                cached = call.prompt_tokens
            seen_prompts.add((call.step, call.prompt))
            row = (call.step, call.started, call.ended, call.prompt_tokens, cached, call.reply_tokens, 0)
            rows[call.operation].append(row)
        tables = {name: np.array(rows[name], float) for name in sort_operations(rows)}
        if model:
            for table in tables.values():
                token_counts = table[:, PROMPT_COLUMN], table[:, CACHED_COLUMN], table[:, REPLY_COLUMN]
                table[:, FLOPS_COLUMN] = model.count_inference_flops(*token_counts)
        if updates := [_build_update_row(record, model) for record in store.steps.list_training_records()]:
            tables["train"] = np.array(updates, float)
        return cls(tables, has_flops=model is not None, is_cache_assumed=bool(calls) and not has_cache_counts)

    def _select_rows(self, operation: str, step_count: int) -> FloatArray:
        tables = [table for name, table in self.rows_by_operation.items() if operation in (name, "total")]
        rows = np.vstack([np.empty((0, FLOPS_COLUMN + 1)), *tables])
        return rows[rows[:, STEP_COLUMN] < step_count]

    def get_cost(self, operation: str, step_count: int) -> Cost:
        """Return the cost of `operation` in the first `step_count` steps. "total" selects all operations."""
        rows = self._select_rows(operation, step_count)
        sums = rows.sum(axis=0).tolist()
        return Cost(
            calls=len(rows),
            prompt_tokens=sums[PROMPT_COLUMN],
            cached_tokens=sums[CACHED_COLUMN],
            reply_tokens=sums[REPLY_COLUMN],
            flops=sums[FLOPS_COLUMN] if self.has_flops else None,
            seconds=compute_busy_seconds(rows[:, START_COLUMN], rows[:, END_COLUMN]),
        )

    def get_cumulative_cost(self, unit: str, step_count: int) -> FloatArray:
        """Return the FLOPs if `unit` is "FLOPs", else the uncached tokens, up to the end of each step."""
        rows = self._select_rows("total", step_count)
        tokens = rows[:, PROMPT_COLUMN] - rows[:, CACHED_COLUMN] + rows[:, REPLY_COLUMN]
        amounts = rows[:, FLOPS_COLUMN] if unit == "FLOPs" else tokens
        return np.bincount(rows[:, STEP_COLUMN].astype(int), amounts, step_count).cumsum(dtype=float)


def _build_update_row(update: TrainingRecord, model: Architecture | None) -> tuple[float, ...]:
    skipped = (update.metrics.shared_lengths, update.metrics.unscored_lengths) if update.metrics else (0, 0)
    flops = model.count_training_flops(update.lengths, update.lora, update.reference_passes, *skipped) if model else 0
    return update.step, update.started, update.ended, sum(update.lengths), 0, 0, flops


def compute_busy_seconds(start_times: FloatArray, end_times: FloatArray) -> float:
    """Return the length of the union of the intervals from `start_times` to `end_times`."""
    order = np.argsort(start_times)
    latest_ends = np.maximum.accumulate(end_times[order])
    previous_ends = np.concatenate([[-np.inf], latest_ends])[:-1]
    return float((latest_ends - np.maximum(start_times[order], previous_ends)).sum())
