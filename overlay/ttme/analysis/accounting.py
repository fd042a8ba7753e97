"""The display order of operations, and the elapsed time of a run."""

from collections.abc import Iterable

from ttme.store import Store

_OPERATION_ORDER = ("generate", "select", "adapt", "propose", "distill", "extract", "group", "consolidate")


def sort_operations(operations: Iterable[str]) -> list[str]:
    """Return the distinct `operations`: the paper's first, then custom ones by name, and "train" last."""
    ranks = {name: index for index, name in enumerate(_OPERATION_ORDER)}
    return sorted(set(operations), key=lambda name: (name == "train", ranks.get(name, len(ranks)), name))


def compute_run_seconds(store: Store, step_count: int = 2**31) -> float:
    """Return the time in which any of the first `step_count` steps, or a call or RL update of one, was running."""
    total = 0.0
    latest_end = float("-inf")
    for started, ended in store.steps.list_busy_intervals(step_count):
        total += max(ended - max(started, latest_end), 0)
        latest_end = max(latest_end, ended)
    return total
