"""A method's memory as immutable values, which a run stores, displays and can start from."""

from dataclasses import dataclass
from typing import Literal

PRE_RUN_STEP = -1  # the step index of an inherited memory and of the seed's evaluation


@dataclass(frozen=True)
class Guideline:
    """A rule that is added to every candidate's prompt."""

    text: str
    count: int = 1  # the number of times it has been proposed
    created: int = PRE_RUN_STEP
    affirmed: int = 0  # the step at which it was last proposed


@dataclass(frozen=True)
class Note:
    """A description of the change that one improving candidate made."""

    id: str
    case: str  # that candidate's id
    text: str


@dataclass(frozen=True)
class Strategy:
    """A group of notes that share an idea, and the entry that describes it."""

    id: str
    label: str
    summary: str
    entry: str
    notes: tuple[str, ...] = ()  # note ids


@dataclass(frozen=True)
class Estimate:
    """A change in log-odds: its posterior mean and 95% credible interval."""

    mean: float
    lower: float
    upper: float


@dataclass(frozen=True)
class Effect:
    """The effect of showing an entry, estimated from siblings that were assigned to get it or not at random.

    The kind "direction" is the current mixture of strategies. It and each strategy are compared with direct candidates.
    """

    kind: Literal["guideline", "strategy", "direction"]
    text: str  # the guideline, the strategy's label, or "" for the kind "direction"
    strategy: str | None  # the strategy's id
    shown_count: int
    withheld_count: int  # candidates that it is compared with
    probability: float  # that a candidate gets it now. 0 once it is retired, which removes it from the memory
    valid: Estimate  # on being valid
    improved: Estimate  # on being better than the parent


@dataclass(frozen=True)
class Memory:
    """The part of a method's state that is displayed and stored. None marks a memory type that the method lacks.

    A resumed run rebuilds a method by replaying every past step, with the model's replies read from the store.
    A method can skip the replay by setting `complete_through`. It then guarantees that this value holds all that it has
    learned up to that step, that it initializes itself from `Context.memory`, and that `plan` does not modify it.
    """

    guidelines: tuple[Guideline, ...] | None = None
    strategies: tuple[Strategy, ...] | None = None
    notes: tuple[Note, ...] = ()  # including those that belong to no strategy
    text: str = ""  # any other state
    complete_through: int | None = None
    effects: tuple[Effect, ...] = ()  # only for a method that tests its entries

    @property
    def is_empty(self) -> bool:
        return not (self.guidelines or self.strategies or self.notes or self.text)

    @property
    def waiting(self) -> tuple[Note, ...]:
        """The notes that belong to no strategy yet."""
        assigned_ids = {note_id for strategy in self.strategies or () for note_id in strategy.notes}
        return tuple(note for note in self.notes if note.id not in assigned_ids)
