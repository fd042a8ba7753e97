"""The stored design of a probe, a one-step search on another run's parents, and its link to that run."""

import json
from dataclasses import dataclass
from typing import Any, Self

from ttme.store.database import compute_digest, encode_text
from ttme.store.store import Store

MIN_PARENT_COUNT = 6  # the fewest with which a two-sided sign-flip test can reach p < 0.05


@dataclass(frozen=True, kw_only=True)
class ProbeDesign:
    """A probe's parameters, fixed before sampling. A parent's candidates are in the order of `conditions`."""

    run: str  # the probed run's directory, relative to the probe's
    arm: str
    asked: dict[str, Any]  # the options that created the probe
    picks: list[list[int]]  # the step and slot of each parent in the probed run
    eligible: int  # the number of eligible parents
    conditions: list[str]
    full: str  # the condition that uses the full method
    candidates: int  # per parent and condition
    learning_tokens: dict[str, float]  # by condition: the tokens per candidate that the run used to build that memory
    served: int  # the number of candidates that would share the probe's memory calls in a run
    copied_tokens: int  # the tokens of the calls that were copied from the run
    # Store format 3 has none of the following fields.
    inputs_digest: str | None = None  # of the probe's settings, memory, method and prompts
    run_step_count: int = 0  # the number of steps that the run had finished
    run_digest: str | None = None  # of those steps

    @classmethod
    def from_store(cls, store: Store) -> Self | None:
        return cls(**fields) if (fields := store.metadata.probe) else None

    def get_condition(self, position: int) -> str:
        return self.conditions[position // self.candidates % len(self.conditions)]


def compute_run_digest(run_store: Store, step_count: int) -> str:
    """Hash everything that a probe reads from the run's first `step_count` steps."""
    steps, candidates, memories = range(step_count), run_store.candidates, run_store.memories
    history = [(candidates.list_candidates(step), memories.get_memory_after(step - 1)) for step in steps]
    task_json = json.dumps(run_store.metadata.load_document("task"))
    return compute_digest(encode_text(task_json + repr([run_store.parents.list_parents(steps), history])))


def is_probe_of_run(probe_store: Store, run_store: Store) -> bool:
    """Return False if `probe_store` is not a probe, or if another run has replaced the probed one in `run_store`."""
    if not (design := ProbeDesign.from_store(probe_store)):
        return False
    if design.run_digest:
        return design.run_digest == compute_run_digest(run_store, design.run_step_count)
    probe_launches, run_launches = probe_store.metadata.starts, run_store.metadata.starts
    return not (probe_launches and run_launches) or probe_launches[0]["time"] > run_launches[0]["time"]
