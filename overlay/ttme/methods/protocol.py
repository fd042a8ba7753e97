"""The three calls that a run makes on a method."""

from collections.abc import Awaitable, Sequence
from typing import Protocol

from ttme.core.memory import Memory
from ttme.methods.context import Context
from ttme.methods.types import Outcome, Parent, Plan


class Method(Protocol):
    """Builds the candidates' briefs and learns from their outcomes. Subclass it and implement `plan`.

    It must be deterministic given the same parents, outcomes and model replies, because resuming a run replays them.
    """

    context: Context

    def __init__(self, context: Context) -> None:
        self.context = context

    async def plan(self, step: int, parents: Sequence[Parent]) -> Plan:
        """Return, for each of `parents`, one brief for each of its `context.candidates` candidates."""

    async def observe(self, step: int, outcomes: Sequence[Outcome], best: float | None) -> None:
        """Learn from a step's `outcomes`. `best` is the run's best score so far. The next `plan` waits for this."""
        return

    def state(self) -> Memory | Awaitable[Memory]:
        """Return the learned state, for the run to store and display. Called after each `observe`."""
        return Memory()
