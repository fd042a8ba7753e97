"""Warnings about conditions that make a run's result unreliable."""

from collections import Counter
from dataclasses import dataclass

from ttme.analysis.accounting import sort_operations
from ttme.core.arms import ADAPTIVE_ARM, get_arm
from ttme.core.error_groups import group_errors_by_cause
from ttme.store import Store
from ttme.utils.text import collapse_whitespace, format_count, truncate_text

RECENT_STEP_COUNT = 4  # the number of finished steps that the rate warnings cover
MIN_VALID_RATE = 0.05
MAX_FAILURE_RATE = 0.1  # fraction of one operation's requests
MAX_TRUNCATION_RATE = 0.25  # fraction of the candidates' replies


@dataclass(frozen=True)
class MemoryCallCounts:
    """The outcomes of one memory operation's requests."""

    asked: int
    retried: int
    failed: int  # no usable reply, even after the retry


def count_memory_calls(store: Store, first_step: int = 0) -> dict[str, MemoryCallCounts]:
    requested = store.calls.count_attempts(0, first_step)
    retried = store.calls.count_attempts(1, first_step)
    failed = Counter(event.subject.partition(" ")[0] for event in store.events.list_events("fallback", first_step))
    return {
        name: MemoryCallCounts(max(requested[name], failed[name]), retried[name], failed[name])
        for name in sort_operations(requested + failed)
    }


def is_checkout_modified(store: Store) -> bool:
    """Return whether any start of the run used a checkout that failed the audit."""
    return any(audit.get("clean") is False for audit in [store.metadata.upstream, *store.metadata.starts])


def is_pinned_commit(store: Store) -> bool:
    return store.metadata.upstream.get("is_pin") is not False


def collect_run_warnings(store: Store) -> list[str]:
    warnings = []
    if is_checkout_modified(store):
        warnings.append("It ran on a modified checkout, so more than the adaptation method may differ.")
    if not is_pinned_commit(store):
        warnings.append("It ran on upstream code other than the pinned commit.")
    if store.metadata.noisy:
        warnings.append(_format_noise_warning(store))
    if changed := [name for name, versions in store.metadata.prompt_versions.items() if len(versions) > 1]:
        warnings.append(f"Its prompt templates changed when it resumed: {', '.join(changed)}.")
    reply_counts = {model: count for model, count in store.metadata.reply_counts_by_model.items() if count}
    if len(reply_counts) > 1:
        shares = ", ".join(f"{model} gave {count:,}" for model, count in reply_counts.items())
        warnings.append(f"Its replies came from {len(reply_counts)} models: {shares}.")
    if store.events.list_events("drift"):
        warnings.append("Its method did not reach the same state again when the run resumed.")
    first_step = max(store.steps.finished_count - RECENT_STEP_COUNT, 0)
    return [
        *warnings,
        *_get_validity_warnings(store, first_step),
        *_get_truncation_warnings(store, first_step),
        *(_get_memory_call_warnings(store, 0) or _get_memory_call_warnings(store, first_step)),
        *_get_empty_memory_warnings(store),
    ]


def _format_noise_warning(store: Store) -> str:
    evaluator = "evaluator" if store.metadata.task.is_folder else "score()"
    best = store.steps.get_best_after(store.steps.finished_count - 1)
    if best.standard_error is None:
        return f"Its {evaluator} is noisy, so the best score is likely an overestimate."
    return (
        f"Its {evaluator} is noisy. The best is the mean of {len(best.draws)} draws, with a standard error of "
        f"{best.standard_error:.2g}. A candidate's score is a single draw."
    )


def _get_validity_warnings(store: Store, first_step: int) -> list[str]:
    counts = store.candidates.get_counts(first_step)
    if not store.steps.finished_count or counts.valid >= MIN_VALID_RATE * counts.total:
        return []
    cause, messages = next(iter(group_errors_by_cause(store.candidates.count_errors(first_step)).items()))
    return [
        f"Candidates keep failing: {counts.valid:,} of {counts.total:,} were valid since step {first_step}."
        f" The commonest cause ({messages.total():,}): {truncate_text(collapse_whitespace(cause), 160)}"
    ]


def _get_truncation_warnings(store: Store, first_step: int) -> list[str]:
    total = store.candidates.get_counts(first_step).total
    errors = store.candidates.count_errors(first_step).items()
    truncated = sum(count for error, count in errors if error.startswith("The reply ran out of tokens"))
    if truncated <= MAX_TRUNCATION_RATE * total:
        return []
    hint = "Raise reply_tokens and context, or limit the thinking with --thinking."
    return [f"{truncated:,.0f} of {total:,} replies since step {first_step} ran out of tokens. {hint}"]


def _get_memory_call_warnings(store: Store, first_step: int) -> list[str]:
    failing = [
        f"{operation} {counts.failed:,} of {counts.asked:,}"
        for operation, counts in count_memory_calls(store, first_step).items()
        if counts.failed > MAX_FAILURE_RATE * counts.asked
    ]
    if not failing:
        return []
    latest = store.events.list_events("fallback")[-1].detail.partition(". ")[0]
    hint = " Raise memory.reply_tokens, or set memory.thinking." if "tokens" in latest or "cut off" in latest else ""
    return [
        f"Memory calls gave nothing usable since step {first_step}: {', '.join(failing)}. So this run is closer to the"
        f" arm `none` than its name says. The latest: {truncate_text(collapse_whitespace(latest), 160)}.{hint}"
    ]


def _get_empty_memory_warnings(store: Store) -> list[str]:
    settings = store.metadata.settings
    arm = get_arm(settings["arm"])
    if settings["arm"] == ADAPTIVE_ARM:  # it stores only changes, and retiring every entry is a valid result
        kinds = {effect.kind for effect in store.memories.get_memory_after().effects}
        steps = store.steps.finished_count
        is_overdue = steps >= min(settings["steps"], 2 * settings["memory"]["interval"] + 1)
        missing = [kind for kind in ("guideline", "strategy") if is_overdue and kind not in kinds]
        return [f"No {kind} was written in {format_count(steps, 'step')}." for kind in missing]
    history = store.memories.get_guideline_history()
    update_counts = {}
    if arm.has_guidelines and not any(history.values()):
        update_counts["Guideline"] = sum(step >= 0 for step in history)
    if arm.has_strategies and not store.memories.list_strategies_with_steps():
        update_counts["Strategy"] = store.memories.count_strategy_updates()
    return [
        f"{name} Memory is still empty after {count} update{'' if count == 1 else 's'}."
        if count
        else f"The run ended before {name} Memory's first update. Raise --steps, or lower memory.interval."
        for name, count in update_counts.items()
        if count >= 2 or store.steps.finished_count >= settings["steps"]
    ]
