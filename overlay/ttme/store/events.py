"""Run events: the failures, retries and corrections that a run recovered from."""

from typing import Literal, NamedTuple

from ttme.store.database import Table

EventKind = Literal["fallback", "cut", "rescored", "rerun", "drift", "resampled"]  # documented in schema.sql
_EVENT_DESCRIPTIONS = {
    "fallback": "memory calls with no usable reply",
    "cut": "memory calls with truncated input",
    "rescored": "scores that verification corrected",
    "rerun": "programs rerun after external interference",
    "drift": "states that differed on a resume",
    "resampled": "replies that were interrupted and requested again",
}


def format_event_counts(counts: dict[str, int]) -> str:
    return "; ".join(f"{_EVENT_DESCRIPTIONS[kind]}: {count:,}" for kind, count in counts.items())


class RunEvent(NamedTuple):
    """One event. For a method's request, `subject` starts with the operation name."""

    step: int
    kind: EventKind
    subject: str
    detail: str


class EventTable(Table):
    """Events. One that recurs on a resume is stored once."""

    def put_event(self, event: RunEvent) -> None:
        self.db.put_row("incidents", **event._asdict())

    def count_events(self) -> dict[str, int]:
        """Return the event count by kind."""
        return dict(map(tuple, self.db.execute_sql("SELECT kind, count(*) FROM incidents GROUP BY 1")))

    def list_events(self, kind: EventKind, start_step: int = 0) -> list[RunEvent]:
        query = "SELECT * FROM incidents WHERE kind = ? AND step >= ? ORDER BY step"
        return self.db.fetch_records(RunEvent, query, kind, start_step)
