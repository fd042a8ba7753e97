"""Propose for every guided slot, with no memory.

A control for Strategy Memory: is it the memory that helps, or being given any direction at all?

    ttme run tttdiscover --arm examples/methods/fresh_ideas.py
"""

from collections.abc import Sequence

from ttme.methods import Brief, Method, Operations, Parent, Plan, split


class FreshIdeas(Method):
    async def plan(self, step: int, parents: Sequence[Parent]) -> Plan:
        slots = split(self.context.candidates, self.context.settings)  # None marks a direct candidate
        plan = []
        for index, parent in enumerate(parents):
            # Each brief is a task, so that no candidate waits for an idea that is not its own.
            briefs = {slot: self.context.start(self.brief(step, index, parent, slot)) for slot in dict.fromkeys(slots)}
            plan.append([briefs[slot] for slot in slots])
        return plan

    async def brief(self, step: int, index: int, parent: Parent, slot: int | None) -> Brief:
        operations = Operations(self.context)
        idea = None if slot is None else await operations.propose(step, f"{index}.{slot}", parent)
        return operations.brief(parent, direction=idea)
