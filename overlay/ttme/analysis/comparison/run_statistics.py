"""The data of one run that a comparison needs, loaded once."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from ttme.analysis.accounting import compute_run_seconds
from ttme.analysis.cost.flops import FloatArray
from ttme.analysis.cost.resource_usage import ResourceUsage
from ttme.analysis.holdouts import has_holdout, load_holdout
from ttme.analysis.ideas.combination import SelectionHistory, load_selection_history
from ttme.analysis.run_warnings import collect_run_warnings, is_checkout_modified
from ttme.store import HoldoutRecord, open_store
from ttme.store.metadata import RunMetadata, TaskRecord


@dataclass(frozen=True, eq=False)
class RunStatistics:
    """The per-step scores, counts and costs of one run."""

    directory: Path
    task: TaskRecord
    metadata: RunMetadata
    best_scores: FloatArray  # after each finished step; NaN while there is none
    holdouts: list[HoldoutRecord]  # of the best after each finished step. Empty if the run has no holdout
    candidate_counts: FloatArray  # in each finished step
    valid_counts: FloatArray
    seconds: float  # the elapsed time of the finished steps
    usage: ResourceUsage
    selection_history: SelectionHistory | None
    warnings: list[str]
    is_modified: bool  # whether it used a checkout that failed the audit

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        with open_store(directory) as store:
            rows = store.steps.list_statistics()  # read first, so that later reads of a live run cover these steps
            best, candidates, valid = np.array(rows, float).reshape(-1, 3).T
            holdout_steps = range(len(rows) if has_holdout(store) else 0)
            return cls(
                directory=directory,
                task=store.metadata.task,
                metadata=store.metadata.take_snapshot(),
                best_scores=best,
                holdouts=[load_holdout(store, store.steps.get_best_after(step).id) for step in holdout_steps],
                candidate_counts=candidates,
                valid_counts=valid,
                seconds=compute_run_seconds(store, len(rows)),
                usage=ResourceUsage.from_store(store),
                selection_history=load_selection_history(store),
                warnings=collect_run_warnings(store),
                is_modified=is_checkout_modified(store),
            )

    @property
    def settings(self) -> dict[str, Any]:
        return self.metadata.settings

    @property
    def initial_solution_digest(self) -> str:
        """The digest of the --start-from solution, or "" if there is none."""
        return self.metadata.start.get("digest", "")

    @property
    def is_unfinished(self) -> bool:
        return self.step_count < self.settings["steps"] and not self.metadata.stopped

    @property
    def step_count(self) -> int:
        return len(self.best_scores)

    def get_cumulative_cost(self, unit: str) -> FloatArray:
        """Return the cost in `unit` ("candidates", "FLOPs" or "tokens") up to the end of each step."""
        if unit == "candidates":
            return self.candidate_counts.cumsum()
        return self.usage.get_cumulative_cost(unit, self.step_count)

    def get_elapsed_seconds(self, step_count: int) -> float:
        if step_count == self.step_count:
            return self.seconds
        with open_store(self.directory) as store:
            return compute_run_seconds(store, step_count)

    def get_best_score(self, step_count: int) -> float | None:
        score = self.best_scores[step_count - 1] if step_count else np.nan
        return None if np.isnan(score) else float(score)
