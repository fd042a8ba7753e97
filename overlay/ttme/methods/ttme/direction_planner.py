"""Strategy-guided search for one step (Eqs. 5 and 6): each parent's selection, and each slot's direction."""

import asyncio
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

from ttme.core.memory import Guideline, Memory
from ttme.methods.settings import MemorySettings
from ttme.methods.ttme.operations import Operations
from ttme.methods.types import Direction, Parent

SelectedIds = frozenset[str]  # strategy ids


def split(candidates: int, settings: MemorySettings) -> list[int | None]:
    """Return, for each of a parent's `candidates`, the index of its direction, or None if it is direct."""
    guided_count = (1 - Fraction(settings.direct_share).limit_denominator(10**6)) * candidates
    slot_size = guided_count // settings.directions
    guided_slots: list[int | None] = [slot for slot in range(settings.directions) for _ in range(slot_size)]
    return [None] * (candidates - len(guided_slots)) + guided_slots


@dataclass(frozen=True, eq=False)
class DirectionPlanner:
    """Computes a step's directions. A parent's direction waits for its own selection, but not for later parents."""

    operations: Operations
    step: int
    parents: Sequence[Parent]
    guidelines: Awaitable[tuple[Guideline, ...]]
    strategies: Awaitable[Memory]
    should_propose: bool

    async def get_direction(self, parent_index: int, direction_index: int) -> Direction | None:
        """Return a direction for the parent at `parent_index` (Eq. 6), or None to make the slot's candidates direct."""
        selected_ids = await self._selections[parent_index]
        strategies = (await self.strategies).strategies or ()
        parent = self.parents[parent_index]
        subject = f"{parent_index}.{direction_index}"
        if direction_index < len(selected_ids):
            strategy = next(strategy for strategy in strategies if strategy.id == selected_ids[direction_index])
            return await self.operations.adapt(self.step, subject, parent, strategy)
        return await self.operations.propose(self.step, subject, parent, strategies) if self.should_propose else None

    @cached_property
    def _selections(self) -> list[asyncio.Task[list[str]]]:
        """One selection task per parent, started when the first direction is requested."""
        context = self.operations.context
        selections = []
        selected_ids = context.start(self._merge_selected_ids(None, None))
        for index in range(len(self.parents)):
            selections.append(context.start(self._select_strategies(index, selected_ids)))
            if context.settings.selection == "in_turn":
                selected_ids = context.start(self._merge_selected_ids(selected_ids, selections[-1]))
        return selections

    async def _merge_selected_ids(
        self, previous_ids: Awaitable[SelectedIds] | None, selection: Awaitable[list[str]] | None
    ) -> SelectedIds:
        """Add `selection` to `previous_ids`. Skip it if all strategies are selected, so later parents need not wait."""
        if previous_ids is None or selection is None:
            return frozenset()
        selected_ids = await previous_ids
        if len(selected_ids) == len((await self.strategies).strategies or ()):
            return selected_ids
        return selected_ids.union(await selection)

    async def _select_strategies(self, parent_index: int, previous_ids: Awaitable[SelectedIds]) -> list[str]:
        """Select strategies for one parent, given the `previous_ids` that earlier parents selected (Eq. 5)."""
        selected_ids = await previous_ids
        if not (strategies := (await self.strategies).strategies):
            return []
        guidelines = await self.guidelines
        parent = self.parents[parent_index]
        return await self.operations.select(self.step, parent_index, parent, guidelines, strategies, selected_ids)
