"""Seeds and checkpoints upstream's PUCT sampler, and orders its updates. Selection and eviction are unchanged."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from ttt_discover.tinker_utils.sampler import PUCTSampler
from ttt_discover.tinker_utils.state import State

from ttme.frameworks.tttdiscover.constructions import CompactConstruction, hash_construction
from ttme.search.replay import derive_seed
from ttme.store import Store

_STATE_FIELDS = ("id", "timestep", "value", "code", "construction", "parent_values", "parents", "observation")


@contextmanager
def seed_generators(seed: int, name: str) -> Iterator[None]:
    """Audited as "Seeds" (prompt): the run's seed determines initial states, their refreshes and the model's sampling.

    Upstream creates unseeded NumPy generators.
    """
    seeds = np.random.SeedSequence(derive_seed(seed, name))
    default_rng = np.random.default_rng
    vars(np.random)["default_rng"] = lambda seed=None: default_rng(seeds.spawn(1)[0] if seed is None else seed)
    try:
        yield
    finally:
        vars(np.random)["default_rng"] = default_rng


def load_checkpoint(store: Store, checkpoint: dict[str, Any]) -> dict[str, Any]:
    states = []
    for blob in checkpoint["states"]:
        state = State(0, None, "")
        vars(state).update(store.blobs.get_data(blob), blob=blob)
        if isinstance(state.construction, dict):
            state.construction = CompactConstruction(**state.construction)
        states.append(state)
    return checkpoint | {"states": states}


class ArchiveSampler(PUCTSampler):
    """Audited as "Bookkeeping" (speed): each state gets an id from its step and position, and is stored only once.

    Constructions stay in the run's store until they are needed, and the duplicate check compares their digests.
    """

    fixed_parents: Sequence[State] = ()  # a probe's parents
    has_initial_solution = False

    def __init__(self, seed: int, checkpoint: dict[str, Any] | None, **arguments: Any) -> None:
        self._seed = seed
        self._checkpoint = checkpoint
        with seed_generators(seed, "initial states"):
            super().__init__(**arguments | {"resume_step": checkpoint and checkpoint["step"]})
        for index, state in enumerate(self._initial_states):
            state.id = f"seed-{index}"

    def sample_states(self, num_states: int) -> list[State]:
        if self.fixed_parents:
            return list(self.fixed_parents)
        with seed_generators(self._seed, f"refresh {self._current_step}"):
            states: list[State] = super().sample_states(num_states)
        for state in states:
            if not state.parents:  # upstream may have given it a new construction
                state.key = state.blob = None
        return states

    def list_entries(self) -> list[tuple[str, float]]:
        return [(state.id, state.value) for state in self._states]

    def build_checkpoint(self, store: Store) -> dict[str, Any]:
        for state in self._states:
            if not getattr(state, "blob", None):
                fields = {field: getattr(state, field) for field in _STATE_FIELDS}
                if isinstance(state.construction, CompactConstruction):
                    fields["construction"] = state.construction.flush_to_store(store)
                state.blob = store.blobs.put_data(fields)
        blobs = [state.blob for state in self._states]
        return {"step": self._current_step, "states": blobs, "n": self._n, "m": self._m, "T": self._T}

    def _save(self, step: int) -> None:
        """Do nothing: the step's commit calls `build_checkpoint` instead."""

    def _load(self, step: int) -> None:
        assert self._checkpoint
        self._states = list(self._checkpoint["states"])
        self._initial_states = [state for state in self._states if not state.parents]
        self._n, self._m, self._T = (self._checkpoint[key] for key in ("n", "m", "T"))

    def _refresh_random_construction(self, state: State) -> None:
        if not self.has_initial_solution:
            super()._refresh_random_construction(state)

    def _get_construction_key(self, state: State) -> Any:
        if isinstance(state.construction, CompactConstruction):
            return state.construction.key
        if not state.construction:
            return super()._get_construction_key(state)
        if not getattr(state, "key", None):
            state.key = hash_construction(state.construction)
        return state.key


class PendingUpdate:
    """Replaces the sampler while a candidate runs, and buffers its child so that children are added in order."""

    def __init__(self) -> None:
        self.child: State | None = None

    def update_states(self, states: list[State], parent_states: list[State], save: bool) -> None:
        (self.child,) = states

    def override_value(self, value: float | None) -> None:
        if value is None:
            self.child = None
        elif self.child:
            self.child.value = value

    def apply_update(self, sampler: ArchiveSampler, parent: State) -> None:
        if self.child is None:
            sampler.record_failed_rollout(parent)
        else:
            sampler.update_states([self.child], [parent], save=False)
