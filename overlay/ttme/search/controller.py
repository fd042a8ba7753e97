"""The search loop's interface for framework adapters: resume; begin, review and commit each step; finish."""

import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import msgpack

from ttme.core.memory import PRE_RUN_STEP
from ttme.core.packed import PackedData
from ttme.evaluation.result import INVALID_PREFIX, EvaluationResult
from ttme.exceptions import TtmeError, UnrecoverableRunError, UsageError
from ttme.execution.types import Executor
from ttme.inference.types import LLMClient
from ttme.methods.types import REQUEST_FAILED_PREFIX, Parent, Problem
from ttme.runs.initial_solution import InitialSolution
from ttme.runs.lineage import attach_lineage
from ttme.runs.spec import RunSpec
from ttme.search.best_files import StandaloneBuilder, write_best_files
from ttme.search.best_verifier import BestScoreVerifier
from ttme.search.early_stopping import StopSearch, count_used_tokens, find_stop_reason
from ttme.search.event_loop import EventLoopThread
from ttme.search.holdouts import HoldoutRunner
from ttme.search.method_llm import CachedMethodLLM
from ttme.search.method_runner import FinishedStep, MethodRunner
from ttme.search.progress import StatusFormatter, format_training_update
from ttme.search.replay import Replayer
from ttme.search.step import TRUNCATED_ANSWER, TRUNCATED_THINKING, Step
from ttme.search.wandb_logger import StepLogger
from ttme.store import BestRecord, ParentRecord, StepRecord, Store, TrainingMetrics, TrainingRecord, compute_digest
from ttme.store.async_store import AsyncStore
from ttme.store.events import RunEvent
from ttme.store.steps import BestDigests
from ttme.training.types import Trainer
from ttme.utils.log import logger, show_status

# Trainers save their weights every few steps, and a resumed run restarts from the last saved step.
TRAINING_RETENTION_STEPS = 6
SEED_STEP = PRE_RUN_STEP


class SearchController:
    """Runs one launch of a search, except for parent selection and the archive, which belong to the framework."""

    step: Step
    _status_formatter: StatusFormatter
    _write_best_files: Callable[[Store], None]

    def __init__(
        self,
        spec: RunSpec,
        event_loop: EventLoopThread,
        llm_client: LLMClient,
        executor: Executor,
        log_step: StepLogger,
        trainer: Trainer | None = None,
    ) -> None:
        self.trainer = trainer
        self.spec = spec
        self.settings = spec.settings
        self.task = spec.task
        self.event_loop = event_loop
        self.llm_client = llm_client
        store = Store.from_directory(spec.run_directory, is_writable=True)
        self.async_store = AsyncStore(store)
        self._run_transaction = self.async_store.run_transaction
        self.replayer = Replayer(self.settings.seed, self.async_store, executor, store.get_replayable_keys())
        self.evaluator = self.settings.create_evaluator(self.task)
        self._verifier = BestScoreVerifier(self.task, self.evaluator, self.replayer)
        self._holdouts = HoldoutRunner(self.settings.create_holdout_evaluator(self.task), self.async_store, executor)
        method_llm = CachedMethodLLM(self.settings, llm_client, self.replayer)
        self._method_runner = MethodRunner(spec, event_loop, self.async_store, method_llm)
        self._log_step = log_step
        self._best = BestRecord()
        self._commit_time = 0.0

    async def evaluate_user_seed(self) -> EvaluationResult:
        """Evaluate a user task's initial solution, or else its seed program. Raise UsageError if that fails."""
        assert self.evaluator
        initial = self.spec.initial_solution or InitialSolution()
        try:
            attempt = self.replayer.create_attempt(SEED_STEP, "seed-0")
            code = initial.code or self.evaluator.seed_program
            seed = await self.evaluator.evaluate_seed(attempt, code, initial.construction)
        except UsageError:
            await self.delete_seed_replays()
            raise
        if seed.feedback.startswith(INVALID_PREFIX):
            reason = seed.feedback.removeprefix(INVALID_PREFIX)
            logger.warning(f"the seed runs and scores {seed.score:g}, but is not valid: {reason}")
        if seed.averaged_metrics:
            logger.info(
                "note: the evaluator gives no combined_score, so the score is the mean of "
                f"{', '.join(seed.averaged_metrics)}. To maximize one of them, pass --set score_metric=NAME."
            )
        return seed

    async def delete_seed_replays(self) -> None:
        """Delete a failed seed's job results, because the fix may be outside the task, such as installing a package."""
        await self._run_transaction(lambda store: store.replays.delete_replays(range(SEED_STEP, 0)))

    async def resume_search(
        self, statement: str, standalone: StandaloneBuilder, first_step: int | None = None
    ) -> tuple[int, Any]:
        """Return the first step to run and the archive checkpoint of the previous step, if any.

        `statement` is the framework's description of the task.
        """
        self._write_best_files = partial(write_best_files, standalone=standalone)
        if first_step is None:
            finished_count = await self._run_transaction(lambda store: store.steps.finished_count)
            first_step = finished_count

        def load_checkpoint(store: Store) -> Any:
            self._best = store.steps.get_best_after(first_step - 1)
            self._write_best_files(store)
            return store.checkpoints.find_checkpoint(first_step - 1)

        archive = await self._run_transaction(load_checkpoint)
        if first_step and archive is None:
            raise TtmeError(f"The trainer resumes at step {first_step}, for which the store has no archive checkpoint.")
        await self._holdouts.update_holdouts(first_step)
        problem = Problem(statement, self.task.maximize, self.settings.budget, self.task.language.name)
        await self._method_runner.restore_method(problem, first_step)
        self._status_formatter = StatusFormatter(self.settings.steps, first_step, is_probe=bool(self.spec.probe))
        return first_step, archive

    async def record_seeds(self, seeds: dict[str, EvaluationResult]) -> None:
        """Verify and store the best of `seeds` as the initial best. Rescoring it also detects a noisy score()."""
        if self.spec.probe:
            return
        best, _ = await self._verifier.verify_best(SEED_STEP, seeds, BestRecord())
        self._best = best

        def save_seed(store: Store) -> None:
            store.metadata.put_documents(seed_score=best.score)
            if not best.id:
                return
            seed = seeds[best.id]
            construction = store.blobs.put_packed(seed.construction) if seed.construction else None
            store.steps.put_seed(best, BestDigests(store.blobs.put_text(seed.code), construction), seed.output)
            store.assessments.put_assessment(best.id, seed.metrics, seed.feedback)
            store.private_metrics.put_metrics(best.id, seed.private_metrics)
            store.metadata.put_documents(seed_result={"score": seed.score, "averaged_metrics": seed.averaged_metrics})

        await self._run_transaction(save_seed)
        await self._holdouts.update_holdouts(0)

    async def begin_step(
        self, step_index: int, selected_parents: Sequence[Parent], parent_constructions: Sequence[PackedData] = ()
    ) -> Step:
        """Store `selected_parents` and plan the step. Raise StopSearch if a stop rule applies.

        Pass `parent_constructions` if programs receive other constructions than those that were scored.
        """
        await self._check_stop_rules(step_index)

        def save_parents(store: Store) -> list[Parent]:
            for index, construction in enumerate(parent_constructions):
                store.parents.put_construction(step_index, index, store.blobs.put_packed(construction))
            for index, parent in enumerate(selected_parents):
                code, statement = store.blobs.put_text(parent.code), store.blobs.put_optional_text(parent.statement)
                store.parents.put_parent(ParentRecord(step_index, index, parent.id, parent.score, code, statement))
            return [attach_lineage(store, step_index, parent) for parent in selected_parents]

        parents = await self._run_transaction(save_parents)
        briefs = await self._method_runner.plan_step(step_index, parents)
        self.step = Step(step_index, parents, briefs, self.settings, self.task, self.replayer, self._show_progress)
        return self.step

    async def review_step(self) -> dict[int, EvaluationResult]:
        """Verify the best candidate and pass the outcomes to the method. Call this once every candidate has a result.

        Return the results that verification corrected, by position. The archive must use them instead of the originals.
        """
        step = self.step
        await self._check_requests_succeeded()
        if self.spec.probe:
            await self._run_transaction(
                lambda store: store.steps.put_step(StepRecord(0, None, None, 0, "", time.time() - step.start_time))
            )
            raise StopSearch
        positions = {step.get_candidate_id(position): position for position in sorted(step.results)}
        results = {candidate_id: step.results[position] for candidate_id, position in positions.items()}
        self._best, corrected = await self._verifier.verify_best(step.index, results, self._best)
        for candidate_id, result in corrected.items():
            detail = f"the framework's {results[candidate_id].score} is {result.error or result.score} when verified"
            await self.async_store.put_event(RunEvent(step.index, "rescored", candidate_id, detail))
            step.report_result(positions[candidate_id], result)
        outcomes = step.get_outcomes()
        await self._check_reply_truncation()
        self._method_runner.enqueue_step(FinishedStep(step.index, outcomes, self._best.score))
        if self.settings.is_rl_arm:
            # The sampler is unavailable during training, so the memory update runs afterwards, on the new weights.
            await self.event_loop.wait_for_tasks()
        else:
            self._method_runner.observe_pending_steps()
        return {positions[candidate_id]: result for candidate_id, result in corrected.items()}

    async def commit_step(self, archive: Sequence[tuple[str, Any]], build_checkpoint: Callable[[Store], Any]) -> None:
        """Store the finished step and its checkpoint in one transaction. `archive` lists (id, value) pairs."""
        step, best = self.step, self._best
        retained_ids = {candidate_id for candidate_id, _ in archive} | {best.id}
        oldest_step = step.index - TRAINING_RETENTION_STEPS if self.settings.is_rl_arm else step.index

        def save_step(store: Store) -> None:
            for position, result in step.results.items():
                candidate_id = step.get_candidate_id(position)
                if candidate_id in retained_ids and result.score is not None and result.construction:
                    store.candidates.set_construction(candidate_id, store.blobs.put_packed(result.construction))
            archive_digest = compute_digest(msgpack.packb(archive))
            seconds = time.time() - step.start_time
            store.steps.put_step(StepRecord(step.index, best.id, best.score, len(archive), archive_digest, seconds))
            store.steps.put_draws(step.index, best)
            store.checkpoints.put_checkpoint(step.index, build_checkpoint(store))
            store.checkpoints.delete_earlier_checkpoints(oldest_step)
            store.replays.delete_replays(range(oldest_step + 1))

        await self._run_transaction(save_step)
        if step.index == 0 or best.id in set(map(step.get_candidate_id, step.results)):
            await self._run_transaction(self._write_best_files)
        memory = self._method_runner.memory
        logger.info(self._status_formatter.format_finished_step(step, best.score, memory))
        memory_sizes = {"guidelines": len(memory.guidelines or ()), "strategies": len(memory.strategies or ())}
        self._log_step(step.index, {"best": best.score, "valid": step.valid_fraction, **memory_sizes})
        await self._holdouts.update_holdouts(step.index + 1)
        self._commit_time = time.time()

    async def record_training(
        self, token_counts: Sequence[int], *, is_lora: bool, pass_count: int, metrics: TrainingMetrics | None = None
    ) -> TrainingRecord:
        """Store the update that has run since the last commit. A later call for the same step replaces it."""
        start_time, end_time = self._commit_time, time.time()
        update = TrainingRecord(self.step.index, start_time, end_time, token_counts, is_lora, pass_count, metrics)
        await self._run_transaction(lambda store: store.steps.put_training(update))
        return update

    def report_training(self, update: TrainingRecord) -> None:
        logger.info(format_training_update(update))

    async def discard_step(self) -> None:
        """Mark the committed step as unfinished and delete its replays, so that a resumed run samples it again."""
        step_index = self.step.index

        def delete_step(store: Store) -> None:
            store.steps.delete_steps(step_index)
            store.replays.delete_replays(range(step_index, self.settings.steps))

        await self._run_transaction(delete_step)
        await self._run_transaction(self._write_best_files)

    async def finish_search(self) -> None:
        await self._method_runner.observe_pending_steps()
        await self.event_loop.wait_for_tasks()

    def _show_progress(self) -> None:
        show_status(lambda: self._status_formatter.format_running_step(self.step))

    async def _check_stop_rules(self, step_index: int) -> None:
        rules = self.settings.stop
        if rules.tokens:
            # Pending memory calls count too. Wait for them only if one more average step would reach stop.tokens.
            token_count = await self._run_transaction(count_used_tokens)
            if token_count * (step_index + 1) >= rules.tokens * max(step_index, 1):
                await self.finish_search()
        if stop_reason := await self._run_transaction(lambda store: find_stop_reason(rules, store, step_index)):
            await self.async_store.put_documents(stopped=asdict(stop_reason))
            raise StopSearch

    async def _check_requests_succeeded(self) -> None:
        """Raise TtmeError if every request of the step failed, but only once per step, so a resumed run continues."""
        step = self.step
        errors = [error for error in step.reply_errors.values() if error.startswith(REQUEST_FAILED_PREFIX)]
        if len(errors) < step.candidate_count:
            return
        problem = f"Every request of step {step.index} failed: {errors[0].removeprefix(REQUEST_FAILED_PREFIX)}."
        if await self._run_transaction(lambda store: store.metadata.failed_step) != step.index:
            await self.async_store.put_documents(failed_step=step.index)
            raise TtmeError(f"{problem} A resume sends them again, and continues whether or not they fail.")
        logger.warning(problem)

    async def _check_reply_truncation(self) -> None:
        """Warn if all of the step's replies were truncated. If the run has no valid candidate, abort to save tokens."""
        errors = list(self.step.reply_errors.values())
        thinking_count = errors.count(TRUNCATED_THINKING)
        if thinking_count + errors.count(TRUNCATED_ANSWER) < self.step.candidate_count:
            return
        problem = f"every reply of step {self.step.index} ran out of tokens"
        hint = "Raise reply_tokens and context, on the server too"
        if thinking_count:
            problem += f", {thinking_count} of {self.step.candidate_count} while still thinking"
            hint = f"Pass --thinking off, or cap it with --thinking TOKENS. Or {hint.lower()}"
        message = f"{problem}. {hint}."
        if not await self._run_transaction(lambda store: store.candidates.get_counts().valid):
            raise UnrecoverableRunError(f"No candidate is valid, and {message} A changed setting needs a new --out.")
        logger.warning(message)
