"""Finished steps, the best after each, and the RL updates between them."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import mean, stdev
from typing import Any, NamedTuple, Self

from ttme.store.database import Table
from ttme.store.metadata import MetadataTable


@dataclass(frozen=True)
class BestRecord:
    """The id and score of the best candidate or seed."""

    id: str | None = None
    score: float | None = None
    draws: tuple[float, ...] = ()  # for a noisy task: the scores on fresh seeds, whose mean is `score`

    @classmethod
    def from_draws(cls, candidate_id: str, draws: Sequence[float]) -> Self:
        return cls(candidate_id, mean(draws), tuple(draws))

    @property
    def standard_error(self) -> float | None:
        return stdev(self.draws) / math.sqrt(len(self.draws)) if len(self.draws) > 1 else None


class BestDigests(NamedTuple):
    """The blob digests of the best program and its construction."""

    code: str
    construction: str | None


class StepRecord(NamedTuple):
    """A finished step."""

    step: int
    best: str | None
    best_score: float | None
    archive_size: int
    archive_digest: str
    seconds: float


class StepStatistics(NamedTuple):
    """The best score and the candidate counts of a finished step."""

    best_score: float | None
    candidate_count: int
    valid_count: int


class TrainingMetrics(NamedTuple):
    """The metrics of an RL update on TTT-Discover. schema.sql documents each field."""

    loss: float
    kl: float
    grad_norm: float | None
    logprob_gap: float
    shared_lengths: Sequence[int]
    unscored_lengths: Sequence[int]


class TrainingRecord(NamedTuple):
    """An RL update."""

    step: int
    started: float
    ended: float
    lengths: Sequence[int]  # the token count of each training sequence
    lora: bool
    reference_passes: int
    metrics: TrainingMetrics | None = None

    @property
    def seconds(self) -> float:
        return self.ended - self.started


@dataclass(frozen=True)
class StepTable(Table):
    """Steps, best scores and RL updates. A step is finished once it has a row in `steps`."""

    metadata: MetadataTable

    @property
    def finished_count(self) -> int:
        return self.db.fetch_value("SELECT count(*) FROM steps")

    def list_busy_intervals(self, end_step: int) -> Sequence[Sequence[float]]:
        """Return (start, end) of each step, call and update, sorted. A step starts with its first candidate's call."""
        return self.db.execute_sql(
            "SELECT started, ended FROM calls WHERE step < ?1"
            " UNION ALL SELECT started, ended FROM training WHERE step < ?1"
            " UNION ALL SELECT min(started), min(started) + seconds FROM calls JOIN steps USING (step)"
            " WHERE step < ?1 AND operation IN ('generate', 'select', 'adapt', 'propose') GROUP BY step ORDER BY 1",
            end_step,
        )

    def put_step(self, step: StepRecord) -> None:
        self.db.put_row("steps", **step._asdict())

    def put_draws(self, step: int, best: BestRecord) -> None:
        self.db.execute_sql("DELETE FROM best_draws WHERE step = ?", step)
        if best.draws:
            self.db.put_row("best_draws", step=step, scores=json.dumps(best.draws))

    def delete_steps(self, start_step: int) -> None:
        for table in ("steps", "best_draws", "training", "training_metrics"):
            self.db.execute_sql(f"DELETE FROM {table} WHERE step >= ?", start_step)

    def list_statistics(self) -> list[StepStatistics]:
        query = "SELECT best_score, count(id), count(score) FROM steps LEFT JOIN candidates USING (step)"
        return self.db.fetch_records(StepStatistics, f"{query} GROUP BY step ORDER BY step")

    def put_seed(self, best: BestRecord, digests: BestDigests, output: str) -> None:
        self.metadata.put_documents(seed={"id": best.id, "score": best.score, "output": output, **digests._asdict()})
        self.put_draws(-1, best)

    def get_best_after(self, step: int) -> BestRecord:
        """Return the best after `step`, or the seed if `step` is not a finished step."""
        if rows := self.db.execute_sql("SELECT best, best_score FROM steps WHERE step = ?", step):
            return BestRecord(rows[0]["best"], rows[0]["best_score"], self._load_draws(step))
        seed = self.metadata.seed
        return BestRecord(seed["id"], seed["score"], self._load_draws(-1)) if seed else BestRecord()

    def list_best_ids(self, end_step: int) -> list[str]:
        """Return the id of the seed, then that of each best of the steps before `end_step`, without repetition."""
        rows = self.db.execute_sql("SELECT best FROM steps WHERE step < ? ORDER BY step", end_step)
        return list(dict.fromkeys(filter(None, [self.metadata.seed.get("id"), *(row["best"] for row in rows)])))

    def _load_draws(self, step: int) -> tuple[float, ...]:
        return tuple(json.loads(self.db.fetch_value("SELECT scores FROM best_draws WHERE step = ?", step) or "[]"))

    def get_best_digests(self, best: BestRecord) -> BestDigests | None:
        seed = self.metadata.seed
        if seed and seed["id"] == best.id:
            return BestDigests(seed["code"], seed["construction"])
        rows = self.db.execute_sql("SELECT code, construction FROM candidates WHERE id = ?", best.id)
        return BestDigests(*rows[0]) if rows else None

    def put_training(self, update: TrainingRecord) -> None:
        columns = update._asdict()
        if metrics := columns.pop("metrics"):
            self.db.put_row("training_metrics", step=update.step, **_encode_lengths(metrics._asdict()))
        self.db.put_row("training", **_encode_lengths(columns))

    def list_training_records(self) -> list[TrainingRecord]:
        metric_rows = map(_decode_lengths, self.db.execute_sql("SELECT * FROM training_metrics"))
        metrics = {row.pop("step"): TrainingMetrics(**row) for row in metric_rows}
        rows = map(_decode_lengths, self.db.execute_sql("SELECT * FROM training ORDER BY step"))
        return [TrainingRecord(**row, metrics=metrics.get(row["step"])) for row in rows]


def _encode_lengths(columns: dict[str, Any]) -> dict[str, Any]:
    return {name: json.dumps(value) if name.endswith("lengths") else value for name, value in columns.items()}


def _decode_lengths(row: Any) -> dict[str, Any]:
    return {name: json.loads(value) if name.endswith("lengths") else value for name, value in dict(row).items()}
