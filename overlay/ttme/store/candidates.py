"""Parents, their candidates, and evaluators' assessments. A parent's `slot` is its index within its step."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ttme.store.database import BlobTable, Table

_SIBLING_GROUP_QUERY = "SELECT step, parent_slot, branch, strategy, direction, count(*), sum(improved) FROM candidates"


class ParentRecord(NamedTuple):
    """One selection of a parent. `code` and `statement` are blob digests."""

    step: int
    slot: int
    id: str
    score: float | None
    code: str
    statement: str | None = None


class CandidateRecord(NamedTuple):
    """One candidate. `code` and the fields after it are blob digests."""

    id: str
    step: int
    position: int
    parent_slot: int
    parent: str
    parent_score: float | None
    branch: str
    strategy: str | None
    score: float | None
    improved: bool
    error: str | None
    seconds: float
    code: str
    construction: str | None = None
    direction: str | None = None
    detail: str | None = None
    output: str | None = None

    @property
    def score_change(self) -> float | None:
        return None if self.score is None or self.parent_score is None else self.score - self.parent_score


@dataclass(frozen=True)
class CandidateCounts:
    """The number of candidates in each category."""

    total: int
    valid: int
    direct: int
    guided: int
    guided_by_strategy: int
    improved: int


class SiblingGroup(NamedTuple):
    """The candidates of one parent that received the same direction. `direction` is a blob digest."""

    step: int
    parent_index: int
    branch: str
    strategy: str | None
    direction: str | None
    candidate_count: int
    improved_count: int


class FailureCount(NamedTuple):
    """The candidates of one step and branch that failed with one message."""

    step: int
    branch: str
    error: str
    candidate_count: int
    example_id: str


class ParentTable(Table):
    """Each step's parents, with their task statements and constructions."""

    def put_parent(self, parent: ParentRecord) -> None:
        key = {"step": parent.step, "slot": parent.slot}
        self.db.put_row("parents", **key, id=parent.id, score=parent.score, code=parent.code)
        if parent.statement:
            self.db.put_row("statements", **key, text=parent.statement)

    def list_parents(self, steps: range) -> list[ParentRecord]:
        query = "SELECT parents.*, text FROM parents LEFT JOIN statements USING (step, slot)"
        query += " WHERE step >= ? AND step < ? ORDER BY step, slot"
        return self.db.fetch_records(ParentRecord, query, steps.start, steps.stop)

    def put_construction(self, step: int, parent_index: int, construction: str) -> None:
        self.db.put_row("givens", step=step, slot=parent_index, construction=construction)

    def get_construction_digest(self, step: int, parent_index: int) -> str | None:
        return self.db.fetch_value("SELECT construction FROM givens WHERE step = ? AND slot = ?", step, parent_index)

    def get_code_digest(self, candidate: CandidateRecord) -> str | None:
        """Return the digest of the code of `candidate`'s parent."""
        query = "SELECT code FROM parents WHERE step = ? AND slot = ?"
        return self.db.fetch_value(query, candidate.step, candidate.parent_slot)


class CandidateTable(Table):
    """Every evaluated candidate."""

    def put_candidate(self, candidate: CandidateRecord) -> None:
        self.db.put_row("candidates", **candidate._asdict())

    def set_construction(self, candidate_id: str, construction: str) -> None:
        self.db.execute_sql("UPDATE candidates SET construction = ? WHERE id = ?", construction, candidate_id)

    def find_candidate(self, candidate_id: str | None) -> CandidateRecord | None:
        rows = self.db.execute_sql("SELECT * FROM candidates WHERE id = ?", candidate_id)
        return CandidateRecord(*rows[0]) if rows else None

    def list_candidates(self, step: int) -> list[CandidateRecord]:
        return self.db.fetch_records(CandidateRecord, "SELECT * FROM candidates WHERE step = ? ORDER BY position", step)

    def count_started_steps(self) -> int:
        return self.db.fetch_value("SELECT coalesce(max(step) + 1, 0) FROM candidates")

    def get_counts(self, start_step: int = 0, end_step: int = 2**31) -> CandidateCounts:
        query = "SELECT count(*), count(score), total(branch = 'direct'), total(branch = 'guided'), count(strategy),"
        query += " total(improved) FROM candidates WHERE step >= ? AND step < ?"
        (row,) = self.db.execute_sql(query, start_step, end_step)
        return CandidateCounts(*map(int, row))

    def count_errors(self, start_step: int) -> dict[str, int]:
        """Return the count of each error message since `start_step`, most frequent first."""
        query = "SELECT coalesce(error, 'unknown'), count(*) FROM candidates WHERE step >= ? AND score IS NULL"
        return dict(map(tuple, self.db.execute_sql(f"{query} GROUP BY 1 ORDER BY 2 DESC", start_step)))

    def list_failure_counts(self) -> list[FailureCount]:
        """Return the failure counts in step order."""
        query = "SELECT step, branch, coalesce(error, 'unknown'), count(*), min(id) FROM candidates WHERE score IS NULL"
        return self.db.fetch_records(FailureCount, f"{query} GROUP BY 1, 2, 3 ORDER BY 1")

    def list_guided_improvements(self, end_step: int) -> list[CandidateRecord]:
        query = "SELECT * FROM candidates WHERE improved AND branch = 'guided' AND step < ?"
        return self.db.fetch_records(CandidateRecord, query, end_step)

    def list_sibling_groups(self, end_step: int) -> list[SiblingGroup]:
        query = f"{_SIBLING_GROUP_QUERY} WHERE step < ? GROUP BY 1, 2, 3, 4, 5"
        return self.db.fetch_records(SiblingGroup, query, end_step)

    def list_guided_groups(self, parent_ids: list[str], end_step: int, limit: int) -> list[SiblingGroup]:
        """Return up to `limit` guided groups of `parent_ids` before `end_step`, newest first."""
        placeholders = ", ".join("?" * len(parent_ids))
        query = f"{_SIBLING_GROUP_QUERY} WHERE parent IN ({placeholders}) AND +step < ? AND direction IS NOT NULL"
        query += " GROUP BY 1, 2, 3, 4, 5 ORDER BY step DESC, parent_slot, direction, strategy LIMIT ?"
        return self.db.fetch_records(SiblingGroup, query, *parent_ids, end_step, limit)


class AssessmentRecord(NamedTuple):
    """An evaluator's metrics and feedback. Both are empty if it returned only a score."""

    metrics: Mapping[str, Any]
    feedback: str


@dataclass(frozen=True)
class AssessmentTable(Table):
    """Assessments, keyed by the id of a candidate or a seed."""

    blobs: BlobTable

    def put_assessment(self, candidate_id: str, metrics: Mapping[str, Any], feedback: str) -> None:
        if metrics or feedback:
            digest = self.blobs.put_optional_text(feedback)
            self.db.put_row("assessments", candidate=candidate_id, metrics=json.dumps(metrics), feedback=digest)

    def get_assessment(self, candidate_id: str) -> AssessmentRecord:
        if rows := self.db.execute_sql("SELECT metrics, feedback FROM assessments WHERE candidate = ?", candidate_id):
            return AssessmentRecord(json.loads(rows[0]["metrics"]), self.blobs.get_text(rows[0]["feedback"]))
        return AssessmentRecord({}, "")
