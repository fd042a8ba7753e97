"""Scores the seed and each best candidate on the task's holdout. The search never reads these scores."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, replace
from statistics import mean

from ttme.evaluation.holdout import HoldoutEvaluator
from ttme.evaluation.protocol import Attempt, get_error_hint
from ttme.evaluation.result import INVALID_PREFIX, EvaluationResult
from ttme.exceptions import TtmeError
from ttme.execution.types import Executor, Job, JobResult
from ttme.runs.lineage import load_result
from ttme.search.best_verifier import REPORT_DRAW_COUNT
from ttme.search.replay import derive_seed
from ttme.store import HoldoutRecord, Store
from ttme.store.async_store import AsyncStore
from ttme.utils.log import logger
from ttme.utils.text import escape_control_chars


@dataclass(frozen=True)
class HoldoutPlan:
    """The solutions that lack a held-out result, by id, and what their evaluation needs from the store."""

    solutions: dict[str, EvaluationResult]
    seed_id: str | None
    seed_result: EvaluationResult | None
    run_seed: int
    draw_count: int


def plan_holdouts(store: Store, digest: str, end_step: int, *, should_retry: bool = False) -> HoldoutPlan:
    """Plan for the seed and the bests before `end_step`. Results of a holdout with another `digest` do not count."""
    stored = store.holdouts.list_holdouts() if store.metadata.holdout == digest else {}
    finished_ids = {key for key, record in stored.items() if record.score is not None or not should_retry}
    pending_ids = [key for key in store.steps.list_best_ids(end_step) if key not in finished_ids]
    seed_id = store.metadata.seed.get("id")
    return HoldoutPlan(
        solutions={key: result for key in pending_ids if (result := load_result(store, key))},
        seed_id=seed_id,
        seed_result=load_result(store, seed_id) if seed_id and pending_ids else None,
        run_seed=store.metadata.settings["seed"],
        draw_count=REPORT_DRAW_COUNT if store.metadata.noisy else 1,
    )


async def evaluate_holdouts(
    evaluator: HoldoutEvaluator, plan: HoldoutPlan, attempt: Attempt
) -> dict[str, HoldoutRecord]:
    """Return a record for each solution of `plan`. `attempt` supplies only the executor."""
    if plan.seed_result:
        evaluator.set_seed_result(plan.seed_result)

    async def draw_result(candidate_id: str, index: int) -> EvaluationResult:
        name = f"{candidate_id}/holdout-{index}"
        draw = replace(attempt, name=name, seed=derive_seed(plan.run_seed, name))
        return await evaluator.evaluate_solution(draw, plan.solutions[candidate_id], candidate_id == plan.seed_id)

    async def build_record(candidate_id: str) -> HoldoutRecord:
        results = [await draw_result(candidate_id, 0)]
        if results[0].score is not None:
            results += await asyncio.gather(*(draw_result(candidate_id, index) for index in range(1, plan.draw_count)))
        result = next((result for result in results if result.score is None), results[0])
        metrics = {**result.metrics, **result.private_metrics}
        if result.score is None:  # the mean of only the successful draws would be biased
            return HoldoutRecord(None, result.error.removeprefix(INVALID_PREFIX), metrics)
        scores = tuple(result.score for result in results if result.score is not None)
        return HoldoutRecord(mean(scores), "", metrics, scores if len(scores) > 1 else ())

    return dict(zip(plan.solutions, await asyncio.gather(*map(build_record, plan.solutions)), strict=True))


def save_holdouts(store: Store, digest: str, records: Mapping[str, HoldoutRecord]) -> None:
    """Store `records`, and delete those of any other holdout, so that all of a run's scores are comparable."""
    if store.metadata.holdout != digest:
        for candidate_id in store.holdouts.list_holdouts():
            store.holdouts.delete_holdout(candidate_id)
        store.metadata.put_documents(holdout=digest)
    for candidate_id, record in records.items():
        store.holdouts.put_holdout(candidate_id, record)


def format_holdout(record: HoldoutRecord) -> str:
    if record.score is None:
        return escape_control_chars(f"failed: {record.error}")
    error = record.standard_error
    return f"{record.score:.8g}" + ("" if error is None else f" (standard error {error:.2g})")


@dataclass(frozen=True)
class HoldoutRunner:
    """Keeps a search's held-out results up to date. Its jobs bypass the replays, so their output is never stored."""

    evaluator: HoldoutEvaluator | None
    async_store: AsyncStore
    executor: Executor

    async def update_holdouts(self, end_step: int) -> None:
        """Evaluate the bests before `end_step` that have no result. No failure of this stops the search."""
        if not self.evaluator:
            return
        digest = self.evaluator.digest
        plan = await self.async_store.run_transaction(lambda store: plan_holdouts(store, digest, end_step))
        if not plan.solutions:
            return
        try:
            records = await evaluate_holdouts(self.evaluator, plan, Attempt("holdout", 0, self._execute_job))
        except TtmeError as error:
            logger.warning(f"the held-out evaluation could not run. `ttme rerun --holdout` repeats it. {error}")
            return
        await self.async_store.run_transaction(lambda store: save_holdouts(store, digest, records))
        for candidate_id, record in records.items():
            if record.score is None:
                hint = get_error_hint(record.error) if "time limit" not in record.error else ""
                logger.warning(f"the held-out evaluation of {candidate_id} {format_holdout(record)}{hint}")
            else:
                logger.info(f"held-out score of {candidate_id}: {format_holdout(record)}")

    async def _execute_job(self, name: str, job: Job, is_urgent: bool) -> JobResult:
        return await self.executor.run_job(job, is_urgent=is_urgent)
