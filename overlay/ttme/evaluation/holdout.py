"""Evaluates a solution on a task's held-out data, in the only job that has the task's `holdout/` directory."""

from dataclasses import replace
from pathlib import Path

from ttme.evaluation.protocol import Attempt
from ttme.evaluation.result import EvaluationResult
from ttme.evaluation.task_directory_evaluator import TaskDirectoryEvaluator
from ttme.evaluation.task_file_evaluator import TASK_MODULE_FILE, TaskFileEvaluator
from ttme.tasks.catalog import Task
from ttme.tasks.file_selection import hash_files
from ttme.tasks.holdout import FILE_FUNCTION
from ttme.tasks.task_file import TaskFile


class HoldoutEvaluator:
    """Calls `evaluate_holdout` or `holdout_score`. `digest` identifies that code and its data."""

    _evaluator: TaskFileEvaluator | TaskDirectoryEvaluator

    def __init__(
        self,
        path: Path,
        task: Task,
        *,
        budget: float,
        score_seconds: float,
        python: str | None,
        score_metric: str | None,
    ) -> None:
        holdout = task.holdout
        assert holdout
        if isinstance(holdout, TaskFile):
            self.digest = hash_files({**holdout.files, TASK_MODULE_FILE: holdout.source.encode()})
            self._evaluator = TaskFileEvaluator(
                path,
                holdout,
                maximize=task.maximize,
                budget=budget,
                score_seconds=score_seconds,
                score_function=FILE_FUNCTION,
            )
        else:
            self.digest = holdout.sha256
            self._evaluator = TaskDirectoryEvaluator(
                path, holdout, budget=budget, has_custom_python=bool(python), score_metric=score_metric
            )

    def set_seed_result(self, seed_result: EvaluationResult) -> None:
        """Apply the search's rules for a score and a construction, which derive from `seed_result`."""
        self._evaluator.set_seed_result(seed_result)

    async def evaluate_solution(self, attempt: Attempt, solution: EvaluationResult, is_seed: bool) -> EvaluationResult:
        """Return the held-out result of the program or the construction in `solution`."""
        if isinstance(self._evaluator, TaskDirectoryEvaluator):
            return await self._evaluator.evaluate_holdout(attempt, solution.code, is_seed=is_seed)
        result = EvaluationResult(solution.code)
        if not solution.construction:
            return replace(result, error="The run did not store this construction")
        return await self._evaluator.score_construction(attempt, result, solution.construction.to_value(), "holdout")
