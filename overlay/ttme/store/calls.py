"""Stored model calls and their token totals."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ttme.store.database import Table

PAGE_SIZE = 500


class CallRecord(NamedTuple):
    """One request and its reply. `prompt` and `reply` are blob digests."""

    key: str
    step: int
    operation: str
    candidate: str | None
    prompt: str
    reply: str
    prompt_tokens: int
    cached_tokens: int | None
    reply_tokens: int
    finish: Literal["stop", "length", "error"]
    started: float
    ended: float


@dataclass(frozen=True)
class CallTotals:
    """The call count and token counts of a group of calls."""

    calls: int
    prompt: int
    cached: int
    reply: int


class CallTable(Table):
    """Every finished call."""

    def put_call(self, call: CallRecord) -> None:
        self.db.put_row("calls", **call._asdict())

    def find_call(self, key: str) -> CallRecord | None:
        rows = self.db.execute_sql("SELECT * FROM calls WHERE key = ?", key)
        return CallRecord(*rows[0]) if rows else None

    def iterate_calls(self) -> Iterator[CallRecord]:
        """Yield the calls in order of completion. Read PAGE_SIZE rows per query, so that a live run can write."""
        query = "SELECT rowid, * FROM calls WHERE rowid > ? ORDER BY rowid LIMIT ?"
        last_rowid = 0
        while rows := self.db.execute_sql(query, last_rowid, PAGE_SIZE):
            last_rowid = rows[-1]["rowid"]
            yield from (CallRecord(*row[1:]) for row in rows)

    def get_method_keys(self) -> set[str]:
        return {key for (key,) in self.db.execute_sql("SELECT key FROM calls WHERE candidate IS NULL")}

    def list_candidate_calls(self, candidate_id: str) -> list[CallRecord]:
        """Return the calls of `candidate_id`: two if its answer was forced."""
        return self.db.fetch_records(CallRecord, "SELECT * FROM calls WHERE candidate = ? ORDER BY key", candidate_id)

    def count_started_steps(self) -> int:
        return self.db.fetch_value("SELECT coalesce(max(step) + 1, 0) FROM calls")

    def get_totals(self) -> dict[str, CallTotals]:
        """Return the totals by operation."""
        columns = "operation, count(*), sum(prompt_tokens), coalesce(sum(cached_tokens), 0), sum(reply_tokens)"
        rows = self.db.execute_sql(f"SELECT {columns} FROM calls GROUP BY 1")
        return {operation: CallTotals(*counts) for operation, *counts in rows}

    def count_attempts(self, attempt: int, start_step: int) -> Counter[str]:
        """Count by operation the method's calls since `start_step` whose key ends in the attempt number `attempt`."""
        query = "SELECT operation, count(*) FROM calls WHERE candidate IS NULL AND step >= ? AND key LIKE ? GROUP BY 1"
        return Counter(dict(map(tuple, self.db.execute_sql(query, start_step, f"%/{attempt}"))))
