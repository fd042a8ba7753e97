"""Algorithm 1: plan a step, then observe its outcomes.

Neither call waits for the model. Each memory is a future, and each task awaits only the memories that it reads, so
scheduling affects timing but never a step's inputs.
"""

import asyncio
from collections.abc import Awaitable, Sequence
from dataclasses import replace

from ttme.core.memory import PRE_RUN_STEP, Guideline, Memory, Note
from ttme.methods.context import Context
from ttme.methods.protocol import Method
from ttme.methods.ttme.direction_planner import DirectionPlanner, split
from ttme.methods.ttme.guidelines import maintain_guidelines
from ttme.methods.ttme.operations import Operations
from ttme.methods.ttme.strategies import extract_notes, update_strategy_memory
from ttme.methods.types import Brief, Direction, Outcome, Parent, Plan


class TTME(Method):
    """The paper's method. With one memory disabled it is an ablation, and with both disabled it changes no prompt."""

    proposes = True  # a slot that no strategy fills gets a new idea

    def __init__(
        self, context: Context, *, guidelines: bool = True, strategies: bool = True, is_state_complete: bool = False
    ) -> None:
        """`is_state_complete` enables `Memory.complete_through`. A subclass with more state must leave it False."""
        self.context = context
        self.operations = Operations(context)
        self.uses_guidelines = guidelines
        self.uses_strategies = strategies
        self._is_state_complete = is_state_complete
        memory = context.memory
        self.guidelines = context.start(_return_value(memory.guidelines or ()))
        self.strategies = context.start(_return_value(Memory(strategies=memory.strategies or (), notes=memory.notes)))
        self._complete_through = PRE_RUN_STEP if memory.complete_through is None else memory.complete_through
        self._outcomes: list[Outcome] = []
        self._extractions: list[Awaitable[list[Note]]] = []

    async def plan(self, step: int, parents: Sequence[Parent]) -> Plan:
        context = self.context
        slots = split(context.candidates, context.settings) if self.uses_strategies else [None] * context.candidates
        planner = DirectionPlanner(self.operations, step, parents, self.guidelines, self.strategies, self.proposes)
        plan = []
        for index, parent in enumerate(parents):
            briefs = {}
            for slot in dict.fromkeys(slots):
                direction = context.start(_return_value(None) if slot is None else planner.get_direction(index, slot))
                briefs[slot] = context.start(self.brief(parent, self.guidelines, self.strategies, direction))
            plan.append([briefs[slot] for slot in slots])
        return plan

    async def brief(
        self,
        parent: Parent,
        guidelines: Awaitable[tuple[Guideline, ...]],
        strategies: Awaitable[Memory],
        direction: Awaitable[Direction | None],
    ) -> Brief:
        """Return a candidate's brief (Eqs. 7 and 8). A direct candidate waits only for `guidelines`."""
        return self.operations.brief(parent, await guidelines, await direction)

    async def observe(self, step: int, outcomes: Sequence[Outcome], best: float | None) -> None:
        update_step = self.next_update(step)
        if self.uses_guidelines:
            self._outcomes += outcomes
            if self.distills_after(step):
                update = self._update_guidelines(step, self.guidelines, self._outcomes, best)
                self.guidelines = self.context.start(update)
                self._outcomes = []
        if self.uses_strategies and update_step < self.context.steps:
            self._extractions.append(self.context.start(extract_notes(self.operations, step, outcomes)))
            if step == update_step:
                self.strategies = self.context.start(self.update_strategies(step, self.strategies, self._extractions))
                self._extractions = []
        if step == update_step or not (self.uses_guidelines or self.uses_strategies):
            self._complete_through = step

    def state(self) -> Awaitable[Memory]:
        complete_through = self._complete_through if self._is_state_complete else None
        return self.context.start(self._gather_memory(self.guidelines, self.strategies, complete_through))

    def next_update(self, step: int) -> int:
        """Return the first step t >= `step` for which (t + 1) mod K = 0."""
        interval = self.context.settings.interval
        return step - step % interval + interval - 1

    def distills_after(self, step: int) -> bool:
        return step == self.next_update(step)

    async def distill(
        self, step: int, outcomes: list[Outcome], guidelines: tuple[Guideline, ...], best: float | None
    ) -> list[str] | None:
        return await self.operations.distill(step, outcomes, guidelines, best)

    async def update_strategies(
        self, step: int, before: Awaitable[Memory], extractions: list[Awaitable[list[Note]]]
    ) -> Memory:
        """Return the memory `before`, updated with the notes from `extractions` (Eq. 4)."""
        notes = [note for notes in await asyncio.gather(*extractions) for note in notes]
        return await update_strategy_memory(self.operations, step, await before, notes)

    async def _update_guidelines(
        self, step: int, previous: Awaitable[tuple[Guideline, ...]], outcomes: list[Outcome], best: float | None
    ) -> tuple[Guideline, ...]:
        """Return the `previous` guidelines, updated from `outcomes` (Eq. 3)."""
        guidelines = await previous
        if (proposals := await self.distill(step, outcomes, guidelines, best)) is None:
            return guidelines
        return maintain_guidelines(guidelines, proposals, step, self.context.settings)

    async def _gather_memory(
        self, guidelines: Awaitable[tuple[Guideline, ...]], strategies: Awaitable[Memory], complete_through: int | None
    ) -> Memory:
        memory = await strategies if self.uses_strategies else Memory()
        current_guidelines = await guidelines if self.uses_guidelines else None
        return replace(memory, guidelines=current_guidelines, complete_through=complete_through)


async def _return_value[T](value: T) -> T:
    return value
