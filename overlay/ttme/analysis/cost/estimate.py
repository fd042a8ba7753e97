"""Estimate the cost of a run before it starts."""

from dataclasses import dataclass
from math import ceil
from typing import Any

from ttme.analysis.accounting import sort_operations
from ttme.analysis.cost.flops import Architecture
from ttme.analysis.cost.throughput import ThroughputProfile
from ttme.core.arms import get_arm
from ttme.core.framework_defaults import load_framework_defaults

STRATEGIES_PER_UPDATE = 6
IMPROVEMENT_RATE = 0.15  # the fraction of candidates that improve on their parent
BYTES_PER_TOKEN = 2  # in the store, compressed
BYTES_PER_CANDIDATE = 4000  # the program, its output and its database rows


@dataclass(frozen=True)
class ExpectedCost:
    """The estimated cost of one operation."""

    calls: int
    prompt_tokens: int
    cached_tokens: int
    reply_tokens: int
    flops: float | None  # None if the model's architecture is unknown


@dataclass(frozen=True, kw_only=True)
class CostEstimate:
    """A run's estimated cost. `seconds` includes `training_seconds`, and assumes a dedicated server and cores."""

    operations: dict[str, ExpectedCost]
    seconds: float
    server_seconds: float  # at the server's maximum throughput
    core_seconds: float
    disk_bytes: float
    training_seconds: float = 0.0

    @property
    def tokens(self) -> int:
        return sum(cost.prompt_tokens + cost.reply_tokens for name, cost in self.operations.items() if name != "train")

    @property
    def flops(self) -> float | None:
        known_flops = [cost.flops for cost in self.operations.values() if cost.flops is not None]
        return sum(known_flops) if known_flops else None


def estimate_run_cost(
    settings: dict[str, Any],
    model_config: dict[str, Any] | None,
    profile: ThroughputProfile,
    core_count: int,
    call_counts: dict[str, int] | None = None,
) -> CostEstimate:
    """Estimate the cost, assuming that a parent's prompt is computed once for its candidates and no call is retried."""
    model = Architecture.from_config(model_config)
    defaults = load_framework_defaults()[settings["framework"]]
    call_counts = call_counts or _estimate_call_counts(settings)
    steps, candidate_count = settings["steps"], call_counts["generate"]
    operations = {}
    for operation in filter(call_counts.get, sort_operations(call_counts)):
        count = call_counts[operation]
        prompt, reply = profile.tokens_per_call[operation]
        cached_count = count - steps * settings["parents"] if operation == "generate" else 0
        counts = [count - cached_count, cached_count]
        flops = float(model.count_inference_flops(prompt, [0, prompt], reply) @ counts) if model else None
        operations[operation] = ExpectedCost(count, count * prompt, cached_count * prompt, count * reply, flops)
    uncached_tokens = sum(cost.prompt_tokens - cost.cached_tokens for cost in operations.values())
    reply_tokens = sum(cost.reply_tokens for cost in operations.values())
    server_seconds = reply_tokens / profile.tokens_per_s + uncached_tokens / profile.prefill_tokens_per_s
    core_seconds = candidate_count * profile.mean_program_seconds
    disk_bytes = BYTES_PER_TOKEN * (uncached_tokens + reply_tokens) + BYTES_PER_CANDIDATE * candidate_count
    disk_bytes += 1e6 * defaults.archive_mb_per_parent.get(settings["task"], 0) * steps * settings["parents"]
    training_seconds = 0.0
    if get_arm(settings["arm"]).has_training:
        training_tokens = candidate_count * sum(profile.tokens_per_call["generate"])
        flops = candidate_count * estimate_sample_flops(settings, model, profile) if model else None
        operations["train"] = ExpectedCost(steps, training_tokens, cached_tokens=0, reply_tokens=0, flops=flops)
        training_seconds = training_tokens / profile.training_tokens_per_s
        disk_bytes += 1e9 * defaults.weights_gb
    latency_seconds = steps * _estimate_critical_path_seconds(settings, call_counts, profile)
    # Throughput and latency both bound the model time, and neither is the bottleneck throughout.
    model_seconds = max(server_seconds, latency_seconds) + min(server_seconds, latency_seconds) / 3
    program_seconds = max(core_seconds / core_count - model_seconds / 2, steps * profile.max_program_seconds)
    return CostEstimate(
        operations=operations,
        seconds=model_seconds + program_seconds + training_seconds,
        training_seconds=training_seconds,
        server_seconds=server_seconds,
        core_seconds=core_seconds,
        disk_bytes=disk_bytes,
    )


def estimate_sample_flops(settings: dict[str, Any], model: Architecture, profile: ThroughputProfile) -> float:
    """Return the mean cost of training on one candidate. The local back end computes a prompt once for each pack."""
    prompt, reply = profile.tokens_per_call["generate"]
    is_lora = load_framework_defaults()[settings["framework"]].trains_lora
    if settings["training"]["backend"] != "local":
        return model.count_training_flops([prompt + reply], is_lora, reference_passes=1)
    pack_size = min(max((settings["context"] - prompt) // reply, 1), settings["candidates"])
    shared_lengths = [0, *[prompt] * (pack_size - 1)]
    return model.count_training_flops([prompt + reply] * pack_size, is_lora, 1, shared_lengths, prompt) / pack_size


def estimate_concurrent_seconds(runs: list[CostEstimate], max_parallel_runs: int, core_count: int) -> float:
    """Estimate the time of `runs` on one server and one pool of cores. It never exceeds their sequential time."""
    sequential = sum(run.seconds for run in runs)
    latency = max(sequential / max_parallel_runs, *(run.seconds for run in runs))
    busy = max(sum(run.server_seconds for run in runs), sum(run.core_seconds for run in runs) / core_count)
    return min(max(latency, busy) + min(latency, busy) / len(runs), sequential)


def _estimate_critical_path_seconds(
    settings: dict[str, Any], call_counts: dict[str, int], profile: ThroughputProfile
) -> float:
    """Estimate the time of one step's chain of dependent calls, which server capacity cannot reduce."""
    replies = {name: profile.tokens_per_call[name][1] * bool(call_counts.get(name)) for name in profile.tokens_per_call}
    memory = settings["memory"]
    sequential_selections = settings["parents"] if memory["selection"] == "in_turn" and settings["steps"] > 1 else 1
    update = max(replies["distill"], replies["extract"] + replies["group"] + replies["consolidate"])
    direction = sequential_selections * replies["select"] + max(replies["adapt"], replies["propose"])
    tokens = update / memory["interval"] + direction + replies["generate"] * profile.max_reply_ratio
    return tokens / profile.sequence_tokens_per_s


def _estimate_call_counts(settings: dict[str, Any]) -> dict[str, int]:
    steps, parents, candidates = settings["steps"], settings["parents"], settings["candidates"]
    memory = settings["memory"]
    arm = get_arm(settings["arm"])
    updates = steps // memory["interval"]
    counts = {"generate": steps * parents * candidates}
    if arm.has_guidelines:
        counts["distill"] = updates
    if arm.has_strategies:
        cases = memory["interval"] * min(memory["cases_per_step"], ceil(IMPROVEMENT_RATE * parents * candidates))
        directions = min(memory["directions"], candidates - ceil(memory["direct_share"] * candidates))
        empty_steps = 0 if settings.get("memory_from") else min(steps, memory["interval"])  # before the first strategy
        counts |= {
            "select": (steps - empty_steps) * parents if directions else 0,
            "adapt": (steps - empty_steps) * parents * directions,
            "propose": empty_steps * parents * directions,
            "extract": updates * cases,
            "group": updates,
            "consolidate": updates * min(STRATEGIES_PER_UPDATE, cases),
        }
    return counts
