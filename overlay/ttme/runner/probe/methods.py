"""The methods that plan a probe's single step. Each returns a parent's briefs grouped by condition."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from inspect import isawaitable

from ttme.config.settings import Settings
from ttme.core.memory import PRE_RUN_STEP, Memory
from ttme.exceptions import UnrecoverableRunError
from ttme.methods import Brief, Context, Direction, Method, Operations, Parent, Plan
from ttme.methods.ttme.direction_planner import DirectionPlanner
from ttme.runs.lineage import load_outcomes, load_parents
from ttme.store import Store
from ttme.store.probe import ProbeDesign


class AblationProbeMethod(Method):
    """Applies TTME's two memories, separately and together, in their state when each parent was selected."""

    def __init__(self, context: Context, run_store: Store, design: ProbeDesign) -> None:
        self.context = context
        self._run_store = run_store
        self._design = design
        self._operations = Operations(context)

    async def plan(self, step: int, parents: Sequence[Parent]) -> Plan:
        design, store, operations = self._design, self._run_store, self._operations
        needs_directions = {"strategy", "both"} & set(design.conditions)
        start, fixed_memory = self.context.start, self.context.memory
        selected: list[tuple[Parent, Memory]] = []
        directions: list[Awaitable[Direction | None]] = []
        for run_step, slots in _group_parent_indices(design).items():
            memory = store.memories.get_memory_after(run_step - 1) if fixed_memory.is_empty else fixed_memory
            group = [parent for slot, parent in enumerate(load_parents(store, run_step)) if slot in slots]
            guidelines_task = start(_resolve_awaitable(memory.guidelines or ()))
            memory_task = start(_resolve_awaitable(memory))
            planner = DirectionPlanner(operations, run_step, group, guidelines_task, memory_task, should_propose=True)
            selected += [(parent, memory) for parent in group]
            directions += [start(planner.get_direction(i, 0)) for i in range(len(group)) if needs_directions]

        async def build_brief(index: int, condition: str) -> Brief:
            parent, memory = selected[index]
            guidelines = memory.guidelines or () if condition in ("guidelines", "both") else ()
            if condition in ("none", "guidelines"):
                return operations.brief(parent, guidelines)
            direction_index = (index + len(selected) // 2) % len(selected) if condition == "placebo" else index
            return operations.brief(parent, guidelines, await directions[direction_index])

        rows = [[start(build_brief(index, name)) for name in design.conditions] for index in range(len(selected))]
        return [[brief for brief in row for _ in range(design.candidates)] for row in rows]


class BlackBoxProbeMethod(Method):
    """Wraps any other method, and replays the run's steps to it unless --memory-from supplies its memory."""

    def __init__(
        self,
        context: Context,
        run_store: Store,
        design: ProbeDesign,
        run_settings: Settings,
        build_method: Callable[[Context], Method],
    ) -> None:
        self.context = context
        self._run_store = run_store
        self._design = design
        self._should_replay = not design.asked["memory_from"]
        memory = context.memory
        if self._should_replay and design.arm == run_store.metadata.settings["arm"]:
            memory = replace(run_store.memories.get_memory_after(PRE_RUN_STEP), complete_through=PRE_RUN_STEP)
        steps, candidates, seed = run_settings.steps, run_settings.candidates, run_settings.seed
        self._method = build_method(replace(context, steps=steps, candidates=candidates, seed=seed, memory=memory))

    async def plan(self, step: int, parents: Sequence[Parent]) -> Plan:
        slots_by_step = _group_parent_indices(self._design)
        rows = []
        for run_step in range(max(slots_by_step) + 1) if self._should_replay else slots_by_step:
            run_parents = load_parents(self._run_store, run_step)
            slots = slots_by_step.get(run_step, [])
            if not self._should_replay:
                run_parents, slots = [run_parents[slot] for slot in slots], list(range(len(slots)))
            briefs = await self._plan_briefs(run_step, run_parents)
            rows += [briefs[slot] for slot in slots]
            if self._should_replay and run_step < max(slots_by_step):
                best_score = self._run_store.steps.get_best_after(run_step).score
                await self._method.observe(run_step, load_outcomes(self._run_store, run_step, run_parents), best_score)
        count = self._design.candidates
        # Evenly spaced indices preserve the proportions of the method's briefs for a parent.
        return [[Brief()] * count + [row[int((k + 0.5) * len(row) / count)] for k in range(count)] for row in rows]

    async def _plan_briefs(self, step_index: int, parents: list[Parent]) -> list[list[Brief]]:
        plan = await self._method.plan(step_index, parents)
        if not isinstance(plan, Sequence) or len(plan) != len(parents) or not all(plan):
            raise UnrecoverableRunError(f"{self._design.arm}: plan should return a list of briefs for each parent.")
        tasks = {id(brief): self.context.start(_resolve_awaitable(brief)) for row in plan for brief in row}
        await asyncio.gather(*tasks.values())
        return [[tasks[id(brief)].result() for brief in row] for row in plan]


def _group_parent_indices(design: ProbeDesign) -> dict[int, list[int]]:
    slots = defaultdict(list)
    for step, slot in design.picks:
        slots[step].append(slot)
    return dict(slots)


async def _resolve_awaitable[T](value: T | Awaitable[T]) -> T:
    return await value if isawaitable(value) else value
