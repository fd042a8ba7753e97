"""The values that a method receives from a search and returns to it."""

from collections.abc import Awaitable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

REQUEST_FAILED_PREFIX = "The request failed: "  # starts the error of a candidate whose model request failed


@dataclass(frozen=True)
class Problem:
    """The task, as the framework's prompt states it."""

    statement: str
    maximize: bool
    budget: float  # a program's time limit, in seconds
    language: str = "python"  # of the programs, as a Markdown code fence names it


@dataclass(frozen=True)
class Hop:
    """One change in a parent's lineage."""

    before: str
    after: str
    score_before: float | None
    score_after: float | None
    direction: str | None


@dataclass(frozen=True)
class Trial:
    """A direction that an earlier step assigned to a parent or one of its ancestors."""

    strategy: str | None
    direction: str
    candidates: int
    improved: int


@dataclass(frozen=True)
class Parent:
    """A program that the framework selected to be rewritten."""

    id: str
    code: str
    score: float | None  # None if it failed
    report: str = ""  # its output, and its error if it failed
    lineage: tuple[Hop, ...] = ()  # latest first
    trials: tuple[Trial, ...] = ()
    statement: str = ""  # the task statement, if the framework generates one per parent


@dataclass(frozen=True)
class Direction:
    """An idea for some of one parent's candidates. Those that get one count as guided."""

    text: str
    strategy: str | None = None  # the id of the strategy that it applies, if any

    def __post_init__(self) -> None:
        if not isinstance(self.text, str) or not isinstance(self.strategy, str | None):
            raise TypeError(f"Direction takes text: str and strategy: str | None, not {self!r:.80}")


@dataclass(frozen=True)
class Brief:
    """The text appended to the framework's prompt for one candidate."""

    text: str = ""
    direction: Direction | None = None  # only recorded: the model sees `text`

    def __post_init__(self) -> None:
        if not isinstance(self.text, str) or not isinstance(self.direction, Direction | None):
            raise TypeError(f"Brief takes text: str and direction: Direction | None, not {self!r:.80}")


# A brief may be a pending task. Only its own candidate waits for it.
Plan = Sequence[Sequence[Brief | Awaitable[Brief]]]


@dataclass(frozen=True)
class Outcome:
    """The result of one candidate."""

    id: str
    parent: Parent
    code: str
    score: float | None  # None if invalid
    error: str = ""
    detail: str = ""  # where it failed
    output: str = ""  # the end of its output
    direction: Direction | None = None
    metrics: Mapping[str, Any] = field(default_factory=dict, hash=False)  # the evaluator's public metrics
    feedback: str = ""  # the evaluator's text


class UnusableReplyError(Exception):
    """A reply cannot be used. The message gives the reason, and is sent to the model in the retry."""


class TruncatedReplyError(UnusableReplyError):
    """The reply reached the token limit."""


def is_better_score(score: float | None, other_score: float | None, maximize: bool) -> bool:
    """Return whether `score` is strictly better than `other_score`, or False if either is None."""
    if score is None or other_score is None:
        return False
    return score > other_score if maximize else score < other_score
