"""The method as the authors' release runs it, which differs from their paper. docs/method.md compares them."""

import ast
import asyncio
from collections.abc import Awaitable
from dataclasses import dataclass, replace
from itertools import islice

from ttme.core.memory import Guideline, Memory, Note, Strategy
from ttme.methods.ttme import evidence
from ttme.methods.ttme.method import TTME
from ttme.methods.ttme.strategies import merge_strategies
from ttme.methods.types import Brief, Direction, Outcome, Parent
from ttme.utils.text import collapse_whitespace, truncate_text

MAX_SCORE_CHANGES = 5
MAX_DIAGNOSED_FAILURES = 6
MAX_DESCRIPTION_CHARS = 300


@dataclass(frozen=True)
class ScoreChange:
    """One change in a parent's lineage, with the description from the resulting program's docstring."""

    before: float | None
    after: float | None
    description: str


class ReleaseMethod(TTME):
    """The arm `ttme-release`."""

    proposes = False

    def next_update(self, step: int) -> int:
        """Return the first multiple of K that is at least `step`."""
        return step + -step % self.context.settings.interval

    def distills_after(self, step: int) -> bool:
        return True

    async def brief(
        self,
        parent: Parent,
        guidelines: Awaitable[tuple[Guideline, ...]],
        strategies: Awaitable[Memory],
        direction: Awaitable[Direction | None],
    ) -> Brief:
        assigned = await direction
        hops = reversed(parent.lineage[:MAX_SCORE_CHANGES])
        inputs = {
            "guidelines": self.operations.shown(await guidelines),
            "changes": [ScoreChange(hop.score_before, hop.score_after, extract_description(hop.after)) for hop in hops],
            "direction": assigned and assigned.text,
            "refine": assigned is None and bool((await strategies).strategies),
        }
        return Brief(self.operations.render("inject_release", parent, inputs), assigned)

    async def distill(
        self, step: int, outcomes: list[Outcome], guidelines: tuple[Guideline, ...], best: float | None
    ) -> list[str] | None:
        failures = await asyncio.to_thread(evidence.group_failures, outcomes)
        requests = (self.operations.diagnose(step, str(index), failure) for index, failure in enumerate(failures))
        diagnoses = await asyncio.gather(*islice(requests, MAX_DIAGNOSED_FAILURES))
        for index, diagnosis in enumerate(diagnoses):
            failures[index] = replace(failures[index], diagnosis=diagnosis or "")
        return await self.operations.distill(step, outcomes, guidelines, best, failures)

    async def update_strategies(
        self, step: int, before: Awaitable[Memory], extractions: list[Awaitable[list[Note]]]
    ) -> Memory:
        memory = await super().update_strategies(step, before, extractions)
        strategies: tuple[Strategy, ...] = memory.strategies or ()
        if len(strategies) < 2 or strategies == (await before).strategies:
            return memory
        return replace(memory, strategies=await merge_strategies(self.operations, step, strategies))


def extract_description(code: str) -> str:
    """Return the first docstring in `code`, which upstream's prompts ask for, or "" if there is none."""
    try:
        nodes = [node for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Module | ast.FunctionDef)]
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return ""
    docstring = next(filter(None, map(ast.get_docstring, nodes)), "")
    return truncate_text(collapse_whitespace(docstring), MAX_DESCRIPTION_CHARS)
