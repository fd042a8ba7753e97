"""Runs a real method against simulated candidates, whose chance of improving depends on the guidelines in the brief."""

import asyncio
import itertools
import math
import random
import re
from dataclasses import dataclass, replace
from functools import partial
from inspect import isawaitable

from tests.unit.methods.fakes import FakeMethodLLM
from ttme.methods import TTME, Outcome, Parent
from ttme.methods.adaptive.method import AdaptiveMethod

METHODS = (partial(TTME, guidelines=False, strategies=False), TTME, AdaptiveMethod)  # the first is the arm `none`
PAPER_SHAPE = (8, 64, 50)
GUIDELINES_PER_UPDATE = 3
PARENT_CHANCE_SHAPE = (0.5, 4.5)  # of a Beta distribution
SCENARIOS = {  # the effects on the log-odds, from which each guideline draws one
    "harmful": (-0.7, 0, 0, 0),
    "helpful": (0.35, 0, 0, 0),
    "mixed": (-0.7, 0.35, 0, 0, 0),
}


@dataclass(frozen=True)
class SimulationResult:
    """The share of candidates that improved, each guideline's true effect by its first word, and the last memory."""

    improved_share: float
    true_effects: dict[str, float]
    memory: object


def simulate_search(method_class, effects, shape, seed):
    """`shape` is (parents, candidates, steps). A `seed` gives every method the same parents and guidelines."""
    return asyncio.run(_simulate_search(method_class, effects, shape, seed))


async def _simulate_search(method_class, effects, shape, seed):
    parent_count, candidate_count, step_count = shape
    effect_rng, parent_rng, outcome_rng = (random.Random(f"{seed}/{name}") for name in ("effect", "parent", "outcome"))
    true_effects, numbers = {}, itertools.count()

    def write_guidelines(request):
        new_numbers = list(itertools.islice(numbers, GUIDELINES_PER_UPDATE))
        true_effects.update({f"g{number}": effect_rng.choice(effects) for number in new_numbers})
        return "\n".join(f"Guideline 1: g{number} -> m{number} -> a{number}" for number in new_numbers)

    context = FakeMethodLLM(distill=write_guidelines).context
    method = method_class(replace(context, steps=step_count, candidates=candidate_count, seed=seed))
    improved_count = 0
    for step in range(step_count):
        parents = [Parent(f"{step}/{index}", "x = 1", 1.0) for index in range(parent_count)]
        outcomes = []
        for parent, briefs in zip(parents, await method.plan(step, parents), strict=True):
            chance = parent_rng.betavariate(*PARENT_CHANCE_SHAPE)
            for pending_brief in briefs:
                brief = await pending_brief if isawaitable(pending_brief) else pending_brief
                odds = chance / (1 - chance) * math.exp(sum(map(true_effects.get, re.findall(r"\bg\d+", brief.text))))
                is_improved = outcome_rng.random() < odds / (1 + odds)
                improved_count += is_improved
                outcome_id = f"{step}-{len(outcomes)}"
                outcomes.append(Outcome(outcome_id, parent, parent.code, 1.0 + is_improved, direction=brief.direction))
        await method.observe(step, outcomes, 2.0)
    memory = await state if isawaitable(state := method.state()) else state
    return SimulationResult(improved_count / math.prod(shape), true_effects, memory)
