"""Held-out scores and private metrics. They have their own tables, which no code that builds a prompt reads."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import stdev
from typing import Any

from ttme.store.database import Table


@dataclass(frozen=True)
class HoldoutRecord:
    """The held-out evaluation of a candidate or a seed."""

    score: float | None  # None if the evaluation failed
    error: str = ""
    metrics: Mapping[str, Any] = field(default_factory=dict)
    draws: tuple[float, ...] = ()  # for a noisy task: the scores on fresh seeds, whose mean is `score`

    @property
    def standard_error(self) -> float | None:
        return stdev(self.draws) / math.sqrt(len(self.draws)) if len(self.draws) > 1 else None


class HoldoutTable(Table):
    """Held-out evaluations, keyed by the id of a candidate or a seed."""

    def put_holdout(self, candidate_id: str, holdout: HoldoutRecord) -> None:
        columns = {"score": holdout.score, "error": holdout.error}
        documents = {"metrics": json.dumps(holdout.metrics), "draws": json.dumps(holdout.draws)}
        self.db.put_row("holdouts", candidate=candidate_id, **columns, **documents)

    def find_holdout(self, candidate_id: str | None) -> HoldoutRecord | None:
        rows = self.db.execute_sql("SELECT * FROM holdouts WHERE candidate = ?", candidate_id)
        return _parse_holdout(rows[0]) if rows else None

    def list_holdouts(self) -> dict[str, HoldoutRecord]:
        return {row["candidate"]: _parse_holdout(row) for row in self.db.execute_sql("SELECT * FROM holdouts")}

    def delete_holdout(self, candidate_id: str) -> None:
        self.db.execute_sql("DELETE FROM holdouts WHERE candidate = ?", candidate_id)


def _parse_holdout(row: Any) -> HoldoutRecord:
    return HoldoutRecord(row["score"], row["error"], json.loads(row["metrics"]), tuple(json.loads(row["draws"])))


class PrivateMetricTable(Table):
    """The "private" dict of an evaluator's metrics, keyed by the id of a candidate or a seed."""

    def put_metrics(self, candidate_id: str, metrics: Mapping[str, Any]) -> None:
        if metrics:
            self.db.put_row("private_metrics", candidate=candidate_id, metrics=json.dumps(metrics))
        else:  # a step that is sampled again reuses its ids
            self.db.execute_sql("DELETE FROM private_metrics WHERE candidate = ?", candidate_id)

    def get_metrics(self, candidate_id: str) -> dict[str, Any]:
        query = "SELECT metrics FROM private_metrics WHERE candidate = ?"
        return json.loads(self.db.fetch_value(query, candidate_id) or "{}")
