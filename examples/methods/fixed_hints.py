"""Guidelines that are given and never learned.

A control for Guideline Memory: is it the learning that helps, or would any sound advice do?
With --memory-from, that memory's guidelines take the place of the hints below.

    ttme run tttdiscover --arm examples/methods/fixed_hints.py
"""

from collections.abc import Sequence

from ttme.methods import Context, Guideline, Memory, Method, Operations, Parent, Plan

HINTS = (
    "A search has no clock -> it is stopped and scores nothing -> check the time, and return the best so far early",
    "A result breaks a constraint -> it is rejected -> repair and score it before returning it",
    "A search starts from nothing -> earlier gains are lost -> start from the parent's result where there is one",
)


class FixedHints(Method):
    def __init__(self, context: Context) -> None:
        self.context = context
        self.guidelines = context.memory.guidelines or tuple(Guideline(hint) for hint in HINTS)

    async def plan(self, step: int, parents: Sequence[Parent]) -> Plan:
        operations = Operations(self.context)  # words the guidelines just as the arm ttme does
        return [[operations.brief(parent, self.guidelines)] * self.context.candidates for parent in parents]

    def state(self) -> Memory:
        return Memory(guidelines=self.guidelines)
