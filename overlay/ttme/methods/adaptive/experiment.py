"""A randomized experiment on memory entries: which siblings get each one, and what their outcomes imply."""

import math
import random
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Literal

from ttme.core.memory import Effect, Estimate
from ttme.methods.adaptive.regression import Observation, SiblingRegression
from ttme.methods.types import REQUEST_FAILED_PREFIX, Outcome, is_better_score

GUIDELINE_PROBABILITY_RANGE = (0.02, 0.98)
GUIDED_SHARE_RANGE = (0.1, 0.9)  # direct candidates are every strategy's control, so some must remain
INTERVAL_Z = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Entry:
    """A guideline or a strategy under test."""

    kind: Literal["guideline", "strategy"]
    text: str  # the guideline, or the strategy's label
    strategy_id: str | None = None


@dataclass(frozen=True)
class Assignment:
    """The entries that one candidate gets."""

    guidelines: tuple[Entry, ...]
    strategy: Entry | None

    @property
    def entries(self) -> frozenset[Entry]:
        return frozenset([*self.guidelines, *filter(None, [self.strategy])])


class Experiment:
    """Assigns each entry with the posterior probability that it helps, and updates that posterior after each step."""

    def __init__(self, maximize: bool) -> None:
        self.entries: list[Entry] = []
        self.retired_effects: list[Effect] = []
        self._maximize = maximize
        self._valid, self._improved, self._improved_if_valid = self._regressions = [
            SiblingRegression() for _ in range(3)
        ]
        self._shown_counts: Counter[Entry | None] = Counter()  # None counts candidates with any strategy
        self._withheld_counts: Counter[Entry | None] = Counter()

    def list_entries(self, kind: str) -> list[Entry]:
        return [entry for entry in self.entries if entry.kind == kind]

    def add_entry(self, entry: Entry) -> None:
        self.entries.append(entry)
        for regression in self._regressions:
            regression.add_entry(entry, entry.kind)

    def retire_entry(self, entry: Entry) -> None:
        """Stop assigning `entry`, and keep its last estimate."""
        self.retired_effects.append(self._build_effect(entry, {entry: 1}, probability=0))
        self.entries.remove(entry)
        for regression in self._regressions:
            regression.remove_entry(entry)

    def compute_benefit_probability(self, weights: Mapping[Entry, float]) -> float:
        """Return the posterior probability that the entries, mixed with `weights`, make an improvement more likely.

        P(improved) = P(valid) P(improved | valid). Using both factors finds an entry that breaks programs even while
        no candidate improves. The derivative of log p with respect to the log-odds of p is 1 - p.
        """
        mean = variance = 0.0
        for regression in (self._valid, self._improved_if_valid):
            factor_mean, factor_variance = regression.get_moments(weights)
            slope = 1 / (1 + regression.success_odds * math.exp(factor_mean / 2))  # 1 - p, halfway through the effect
            mean += slope * factor_mean
            variance += slope**2 * factor_variance
        # Rounding keeps the assignments the same when a run resumes on a processor with other floating-point sums.
        return round(NormalDist().cdf(mean / math.sqrt(variance)), 4)

    def assign_entries(self, parent_count: int, sibling_count: int, rng: random.Random) -> list[list[Assignment]]:
        """Return each parent's assignments. Guidelines are in descending probability, so siblings share a prefix."""
        probabilities = self._get_guideline_probabilities()
        guidelines = sorted(probabilities, key=lambda entry: -probabilities[entry])
        strategy_weights, guided_share = self._get_strategy_mixture()
        rows = []
        for _ in range(parent_count):
            recipients = {entry: _sample_siblings(sibling_count, probabilities[entry], rng) for entry in guidelines}
            guided = _sample_siblings(sibling_count, guided_share, rng)
            row = [
                Assignment(
                    tuple(entry for entry in guidelines if index in recipients[entry]),
                    rng.choices([*strategy_weights], [*strategy_weights.values()])[0] if index in guided else None,
                )
                for index in range(sibling_count)
            ]
            rows.append(sorted(row, key=lambda assignment: assignment.strategy is not None))
        return rows

    def record_outcomes(self, assignments: Sequence[Sequence[Assignment]], outcomes: Sequence[Outcome]) -> None:
        """Update the posterior from `outcomes`, which are in the order of `assignments`."""
        observations: list[list[Observation]] = [[] for _ in self._regressions]
        valid, improved, improved_if_valid = observations
        indexed = [(index, assignment) for index, row in enumerate(assignments) for assignment in row]
        for (parent_index, assignment), outcome in zip(indexed, outcomes, strict=True):
            if outcome.error.startswith(REQUEST_FAILED_PREFIX):
                continue
            entries = assignment.entries
            is_improved = is_better_score(outcome.score, outcome.parent.score, self._maximize)
            valid.append(Observation(parent_index, entries, outcome.score is not None))
            improved.append(Observation(parent_index, entries, is_improved))
            improved_if_valid += improved[-1:] * (outcome.score is not None)
            self._count_assignment(assignment)
        for regression, rows in zip(self._regressions, observations, strict=True):
            regression.update_posterior(rows)

    def list_effects(self) -> tuple[Effect, ...]:
        probabilities = self._get_guideline_probabilities()
        strategy_weights, guided_share = self._get_strategy_mixture()
        probabilities |= {entry: weight * guided_share for entry, weight in strategy_weights.items()}
        effects = [self._build_effect(entry, {entry: 1}, probability) for entry, probability in probabilities.items()]
        if strategy_weights:
            effects.append(self._build_effect(None, strategy_weights, guided_share))
        return (*effects, *self.retired_effects)

    def _count_assignment(self, assignment: Assignment) -> None:
        self._shown_counts.update([*assignment.entries, *[None] * bool(assignment.strategy)])
        self._withheld_counts.update(set(self.list_entries("guideline")) - assignment.entries)
        if not assignment.strategy and (strategies := self.list_entries("strategy")):
            self._withheld_counts.update([*strategies, None])

    def _get_guideline_probabilities(self) -> dict[Entry, float]:
        return {
            entry: _clip_value(self.compute_benefit_probability({entry: 1}), *GUIDELINE_PROBABILITY_RANGE)
            for entry in self.list_entries("guideline")
        }

    def _get_strategy_mixture(self) -> tuple[dict[Entry, float], float]:
        """Return each strategy's share of the guided candidates, by its odds of helping, and the guided share."""
        odds = {}
        for entry in self.list_entries("strategy"):
            probability = _clip_value(self.compute_benefit_probability({entry: 1}), *GUIDELINE_PROBABILITY_RANGE)
            odds[entry] = probability / (1 - probability)
        if not odds:
            return {}, 0.0
        weights = {entry: value / sum(odds.values()) for entry, value in odds.items()}
        return weights, _clip_value(self.compute_benefit_probability(weights), *GUIDED_SHARE_RANGE)

    def _build_effect(self, entry: Entry | None, weights: Mapping[Entry, float], probability: float) -> Effect:
        return Effect(
            kind=entry.kind if entry else "direction",
            text=entry.text if entry else "",
            strategy=entry.strategy_id if entry else None,
            shown_count=self._shown_counts[entry],
            withheld_count=self._withheld_counts[entry],
            probability=probability,
            valid=_build_estimate(*self._valid.get_moments(weights)),
            improved=_build_estimate(*self._improved.get_moments(weights)),
        )


def _sample_siblings(sibling_count: int, probability: float, rng: random.Random) -> set[int]:
    """Return indices that each have `probability`. Their count is the expected one, rounded up or down at random."""
    return set(rng.sample(range(sibling_count), int(sibling_count * probability + rng.random())))


def _build_estimate(mean: float, variance: float) -> Estimate:
    margin = INTERVAL_Z * math.sqrt(variance)
    return Estimate(*(round(value, 4) for value in (mean, mean - margin, mean + margin)))


def _clip_value(value: float, lower: float, upper: float) -> float:
    return min(max(value, lower), upper)
