"""Selects the best candidate. Paper tasks are rescored exactly, and user tasks are rescored on fresh seeds."""

import asyncio
import math
from dataclasses import dataclass, field, replace
from statistics import mean, stdev

from ttme.evaluation.protocol import UserEvaluator
from ttme.evaluation.result import EvaluationResult, are_scores_close, mark_invalid
from ttme.methods.types import is_better_score
from ttme.runs.lineage import load_result
from ttme.search.replay import Replayer
from ttme.store import BestRecord
from ttme.tasks.catalog import Task
from ttme.utils.log import logger

MAX_CHALLENGERS = 3  # the candidates with noisy scores that are compared with the best in one step
REPORT_DRAW_COUNT = 8
# By draw count: the lead, in standard errors, at which a challenger replaces the best.
Z_THRESHOLDS = {4: 4.0, 8: 3.0, 16: 2.5, 32: 2.0}

_NOISE_MESSAGE = (
    "note: the score is noisy: {name} got {first!r}, and then {second!r}. The best is chosen and reported on repeated "
    "draws. The framework's archive still ranks by single draws."
)


@dataclass
class BestScoreVerifier:
    """Verifies a candidate's score before it becomes the best."""

    task: Task
    evaluator: UserEvaluator | None
    replayer: Replayer
    _has_reported_noise: bool = False

    async def verify_best(
        self, step: int, results: dict[str, EvaluationResult], best: BestRecord
    ) -> tuple[BestRecord, dict[str, EvaluationResult]]:
        """Return the new best and the corrected results by candidate id. Noise alone never corrects a result."""
        corrected = {}
        scores = {candidate_id: result.score for candidate_id, result in results.items() if result.score is not None}
        challenger_count = 0
        for candidate_id in sorted(scores, key=scores.__getitem__, reverse=self.task.maximize):
            result, first_score = results[candidate_id], scores[candidate_id]
            if not self._is_improvement(first_score, best) or challenger_count == MAX_CHALLENGERS:
                break
            try:
                score = await self._rescore_candidate(step, candidate_id, result)
            except ValueError as error:
                corrected[candidate_id] = mark_invalid(result, error)
                if self.evaluator:
                    message = f"warning: {candidate_id} scored {first_score!r}, and then failed: {error}."
                    await self._report_noise(message)
                continue
            is_reproduced = are_scores_close(score, first_score)
            if self.evaluator and (best.draws or not is_reproduced):
                if not is_reproduced:
                    await self._report_noise(_NOISE_MESSAGE.format(name=candidate_id, first=first_score, second=score))
                challenger_count += 1
                best = await self._evaluate_challenger(step, candidate_id, results, best)
                continue
            if self._is_improvement(score, best):
                best = BestRecord(candidate_id, score)
            if is_reproduced:
                break
            corrected[candidate_id] = replace(result, score=score)
        return best, corrected

    def _is_improvement(self, score: float, best: BestRecord) -> bool:
        return best.score is None or is_better_score(score, best.score, self.task.maximize)

    async def _rescore_candidate(self, step: int, candidate_id: str, result: EvaluationResult) -> float:
        """Raise ValueError if the candidate is now invalid."""
        if self.evaluator:
            attempt = self.replayer.create_attempt(step, f"{candidate_id}/check")
            return await self.evaluator.rescore_candidate(attempt, result)
        assert result.construction
        return await asyncio.to_thread(self.task.compute_exact_score, result.construction.to_value())

    async def _evaluate_challenger(
        self, step: int, candidate_id: str, results: dict[str, EvaluationResult], best: BestRecord
    ) -> BestRecord:
        """Compare a candidate with `best` on repeated draws. The draws that select a winner are never reported."""
        if best_id := best.id:
            run_transaction = self.replayer.async_store.run_transaction
            best_result = results.get(best_id) or await run_transaction(lambda store: load_result(store, best_id))
            incumbent = _ScoreSample(self, step, f"{best_id}/against-{candidate_id}", best_result, list(best.draws))
            challenger = _ScoreSample(self, step, f"{candidate_id}/selection", results[candidate_id])
            has_won = await self._compare_samples(challenger, incumbent, best)
            best = BestRecord.from_draws(best_id, incumbent.scores) if incumbent.scores else best
            if not has_won:
                return best
        report = _ScoreSample(self, step, f"{candidate_id}/report", results[candidate_id])
        await report.draw_scores(REPORT_DRAW_COUNT)
        if not report.scores or (best.id and report.failure_count):
            return best
        return BestRecord.from_draws(candidate_id, report.scores)

    async def _compare_samples(self, challenger: "_ScoreSample", incumbent: "_ScoreSample", best: BestRecord) -> bool:
        assert best.score is not None
        for draw_count, z_threshold in Z_THRESHOLDS.items():
            await asyncio.gather(challenger.draw_scores(draw_count), incumbent.draw_scores(draw_count))
            if challenger.failure_count:
                return False
            new_scores, best_scores = challenger.scores, incumbent.scores or [best.score]
            if (lead := (mean(new_scores) - mean(best_scores)) * (1 if self.task.maximize else -1)) <= 0:
                return False
            # A small sample can underestimate the standard deviation, so use the larger estimate for both.
            deviation = max(stdev(scores) if len(scores) > 1 else 0.0 for scores in (new_scores, best_scores))
            if lead > z_threshold * deviation * math.sqrt(1 / len(new_scores) + 1 / len(best_scores)):
                return True
        return False

    async def _report_noise(self, message: str) -> None:
        if not self._has_reported_noise:
            self._has_reported_noise = True
            await self.replayer.async_store.put_documents(noisy=True)
            logger.info(message)


@dataclass
class _ScoreSample:
    """Scores of one candidate, each on a seed that is derived from `name` and its index."""

    verifier: BestScoreVerifier
    step: int
    name: str
    result: EvaluationResult | None  # None for a seed that the run did not store
    scores: list[float] = field(default_factory=list)
    failure_count: int = 0

    async def draw_scores(self, draw_count: int) -> None:
        indexes = range(len(self.scores) + self.failure_count, draw_count if self.result else 0)
        scores = await asyncio.gather(*map(self._draw_score, indexes))
        self.scores += [score for score in scores if score is not None]
        self.failure_count += scores.count(None)

    async def _draw_score(self, index: int) -> float | None:
        assert self.verifier.evaluator and self.result
        attempt = self.verifier.replayer.create_attempt(self.step, f"{self.name}-{index}")
        try:
            return await self.verifier.evaluator.rescore_candidate(attempt, self.result)
        except ValueError:
            return None
