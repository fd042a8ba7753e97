"""The method of `ttme-adaptive`: when it calls the model, and which entries it admits and retires."""

import asyncio
import random
from collections.abc import Sequence
from dataclasses import replace

from ttme.core.memory import Guideline, Memory, Strategy
from ttme.methods.adaptive.experiment import Assignment, Entry, Experiment
from ttme.methods.context import Context
from ttme.methods.protocol import Method
from ttme.methods.ttme import evidence
from ttme.methods.ttme.cases import select_cases
from ttme.methods.ttme.guidelines import compute_similarity
from ttme.methods.ttme.operations import Operations
from ttme.methods.types import Brief, Direction, Outcome, Parent, Plan, is_better_score
from ttme.utils.text import truncate_text

RETIREMENT_PROBABILITY = 0.01  # an entry is retired once it is less likely than this to help
PROPOSAL_PROBABILITY = 0.75  # no idea is proposed while a strategy is more likely than this to help
LABEL_WORD_COUNT = 6  # of a proposed idea


class AdaptiveMethod(Method):
    """The paper's two memories, with each entry given to a random subset of every parent's children.

    The model is called only in `plan`, so nothing is written for a step that never runs.
    """

    def __init__(self, context: Context) -> None:
        self.context = context
        self._operations = Operations(context)
        self._experiment = Experiment(context.problem.maximize)
        self._guidelines: dict[Entry, Guideline] = {}  # including retired ones, as in `_strategies`
        self._strategies: dict[Entry, Strategy] = {}
        self._assignments: list[list[Assignment]] = []
        self._outcomes: list[Outcome] = []  # since the last update
        self._distilled_causes: set[str] | None = None  # of failures. None before the first Distill
        self._best: float | None = None
        for guideline in context.memory.guidelines or ():
            self._add_guideline(guideline)
        for strategy in context.memory.strategies or ():
            self._add_strategy(strategy)

    async def plan(self, step: int, parents: Sequence[Parent]) -> Plan:
        if step % self.context.settings.interval == 0:
            await self._update_memories(step, parents)
        rng = random.Random(f"{self.context.seed}/{step}")
        self._assignments = self._experiment.assign_entries(len(parents), self.context.candidates, rng)
        return [
            [self._build_brief(parent, assignment) for assignment in row]
            for parent, row in zip(parents, self._assignments, strict=True)
        ]

    async def observe(self, step: int, outcomes: Sequence[Outcome], best: float | None) -> None:
        self._experiment.record_outcomes(self._assignments, outcomes)
        self._outcomes += outcomes
        self._best = best
        for entry in list(self._experiment.entries):
            if self._get_benefit_probability(entry) < RETIREMENT_PROBABILITY:
                self._experiment.retire_entry(entry)

    def state(self) -> Memory:
        return Memory(
            guidelines=tuple(self._list_guidelines()),
            strategies=tuple(self._strategies[entry] for entry in self._experiment.list_entries("strategy")),
            notes=self.context.memory.notes,
            effects=self._experiment.list_effects(),
        )

    def _build_brief(self, parent: Parent, assignment: Assignment) -> Brief:
        direction = None
        if assignment.strategy:
            strategy = self._strategies[assignment.strategy]
            is_short = len(strategy.entry) <= self.context.settings.direction_chars  # an inherited entry may be long
            direction = Direction(strategy.entry if is_short else strategy.summary, strategy.id)
        return self._operations.brief(parent, [self._guidelines[entry] for entry in assignment.guidelines], direction)

    async def _update_memories(self, step: int, parents: Sequence[Parent]) -> None:
        outcomes, self._outcomes = self._outcomes, []
        maximize, settings = self.context.problem.maximize, self.context.settings
        cases = await asyncio.to_thread(select_cases, outcomes, maximize, settings.cases_per_step)
        tested_entries = list(self._experiment.entries)
        proposals, strategies = await asyncio.gather(
            self._distill_guidelines(step, outcomes),
            self._write_strategies(step, cases, parents),
        )
        for text in proposals:
            self._admit_guideline(text, step - 1)
        for label, text in strategies:
            number = max((int(strategy.id[1:]) for strategy in self._strategies.values()), default=0) + 1
            summary = truncate_text(text if label.endswith("…") else f"{label}: {text}", settings.summary_chars)
            self._add_strategy(Strategy(f"s{number}", label, summary, text))
        for kind in ("guideline", "strategy"):
            ranked = sorted(
                self._experiment.list_entries(kind),
                key=lambda entry: (entry in tested_entries, -self._get_benefit_probability(entry)),
            )
            for entry in ranked[settings.guidelines_kept :]:
                self._experiment.retire_entry(entry)

    async def _distill_guidelines(self, step: int, outcomes: list[Outcome]) -> list[str]:
        """Return Distill's proposals. Skip the call if `outcomes` have no improvement and no new cause of failure."""
        causes = {evidence.normalize_cause(group.cause) for group in evidence.group_failures(outcomes)}
        maximize = self.context.problem.maximize
        has_improved = any(is_better_score(outcome.score, outcome.parent.score, maximize) for outcome in outcomes)
        known_causes = self._distilled_causes
        if not outcomes or (not has_improved and known_causes is not None and causes <= known_causes):
            return []
        self._distilled_causes = causes | (known_causes or set())
        return await self._operations.distill(step, outcomes, self._list_guidelines(), self._best) or []

    async def _write_strategies(
        self, step: int, cases: list[Outcome], parents: Sequence[Parent]
    ) -> list[tuple[str, str]]:
        """Return new (label, direction) pairs: from `cases`, or else one proposed idea unless a strategy helps."""
        known = list(self._strategies.values())[-self.context.settings.guidelines_kept :]
        if cases and (reflected := self._filter_new_strategies(await self._operations.reflect(step, cases, known))):
            return reflected
        active = self._experiment.list_entries("strategy")
        if any(self._get_benefit_probability(entry) > PROPOSAL_PROBABILITY for entry in active):
            return []
        if not (direction := await self._operations.propose(step, "all", parents[0], known)):
            return []
        label = " ".join(direction.text.split()[:LABEL_WORD_COUNT]).rstrip(",.:;") + "…"
        return self._filter_new_strategies([(label, direction.text)])

    def _filter_new_strategies(self, strategies: list[tuple[str, str]]) -> list[tuple[str, str]]:
        texts = [strategy.entry for strategy in self._strategies.values()]
        new_strategies = []
        for label, text in strategies:
            if all(compute_similarity(text, other) < self.context.settings.match_threshold for other in texts):
                new_strategies.append((label, text))
                texts.append(text)
        return new_strategies

    def _admit_guideline(self, text: str, step: int) -> None:
        """Add `text`, unless it repeats a guideline. A repeat does not return a retired guideline to the prompts."""
        similarities = {entry: compute_similarity(text, entry.text) for entry in self._guidelines}
        if max(similarities.values(), default=0) < self.context.settings.match_threshold:
            self._add_guideline(Guideline(text, created=step, affirmed=step))
        else:
            nearest = max(similarities, key=similarities.__getitem__)
            guideline = self._guidelines[nearest]
            self._guidelines[nearest] = replace(guideline, count=guideline.count + 1, affirmed=step)

    def _add_guideline(self, guideline: Guideline) -> None:
        if (entry := Entry("guideline", guideline.text)) not in self._guidelines:
            self._guidelines[entry] = guideline
            self._experiment.add_entry(entry)

    def _add_strategy(self, strategy: Strategy) -> None:
        self._strategies[entry := Entry("strategy", strategy.label, strategy.id)] = strategy
        self._experiment.add_entry(entry)

    def _list_guidelines(self) -> list[Guideline]:
        """Return the active guidelines, the most likely to help first."""
        entries = sorted(self._experiment.list_entries("guideline"), key=self._get_benefit_probability, reverse=True)
        return [self._guidelines[entry] for entry in entries]

    def _get_benefit_probability(self, entry: Entry) -> float:
        return self._experiment.compute_benefit_probability({entry: 1})
