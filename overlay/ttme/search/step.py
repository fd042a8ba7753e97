"""The running step. A candidate's position is its index in the step, ordered by parent, with direct ones first."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace

from ttme.config.settings import Settings
from ttme.evaluation.diagnostics import COMPILE_ERROR_PREFIX
from ttme.evaluation.result import INVALID_PREFIX, EvaluationResult
from ttme.inference.types import CallCache, Messages, Prompt, PromptTooLongError, Reply, RequestFailedError
from ttme.methods.types import REQUEST_FAILED_PREFIX, Brief, Direction, Outcome, Parent, is_better_score
from ttme.runs.lineage import format_candidate_output
from ttme.search.replay import Replayer
from ttme.store import CandidateRecord, Store
from ttme.tasks.catalog import Task

PROMPT_TOO_LONG = "The prompt leaves no room for a reply in the context"
TRUNCATED_THINKING = "The reply ran out of tokens while the model was still thinking"
TRUNCATED_ANSWER = "The reply ran out of tokens before its program was whole"

_SYNTAX_ERROR_PREFIXES = ("SyntaxError", "IndentationError", COMPILE_ERROR_PREFIX)

ReplyFunction = Callable[[Prompt, CallCache], Awaitable[Reply]]


@dataclass(eq=False, repr=False)
class Step:
    """Provides each candidate's brief and reply, and stores its result."""

    index: int
    _parents: Sequence[Parent]
    _briefs: Sequence[Awaitable[Brief]]
    _settings: Settings
    _task: Task
    _replayer: Replayer
    _on_result: Callable[[], None]
    start_time: float = field(default_factory=time.time)
    results: dict[int, EvaluationResult] = field(default_factory=dict)
    reply_errors: dict[int, str] = field(default_factory=dict)  # by position: why the reply is missing or truncated
    _directions: dict[int, Direction | None] = field(default_factory=dict)

    @property
    def candidate_count(self) -> int:
        return len(self._briefs)

    @property
    def valid_fraction(self) -> float:
        return sum(result.score is not None for result in self.results.values()) / len(self.results)

    def get_candidate_id(self, position: int) -> str:
        return f"{self.index}-{position}"

    def get_parent(self, position: int) -> Parent:
        return self._parents[position // self._settings.candidates]

    async def get_brief(self, position: int) -> str:
        """Return the text to append to the framework's user message, once the memory that it needs is ready."""
        brief = await asyncio.shield(self._briefs[position])
        self._directions[position] = brief.direction
        return brief.text

    async def generate_reply(
        self, position: int, messages: Messages, pattern: str, request_reply: ReplyFunction
    ) -> Reply | None:
        """Return the reply for `position`, or None if the prompt is too long or the request failed."""
        prompt = Prompt(
            messages=messages,
            max_reply_tokens=self._settings.reply_tokens,
            thinking=self._settings.thinking,
            pattern=pattern if self._settings.constrain else None,
            affinity=position // self._settings.candidates,
        )
        call_cache = self._replayer.create_candidate_cache(self.index, self.get_candidate_id(position))
        try:
            reply = await request_reply(prompt, call_cache)
        except PromptTooLongError:
            self.reply_errors[position] = PROMPT_TOO_LONG
            return None
        except RequestFailedError as error:
            self.reply_errors[position] = f"{REQUEST_FAILED_PREFIX}{error}"
            return None
        if not reply.is_finished:
            self.reply_errors[position] = TRUNCATED_ANSWER if reply.answer.strip() else TRUNCATED_THINKING
        return reply

    def report_result(self, position: int, result: EvaluationResult) -> None:
        has_syntax_error = result.error.removeprefix(INVALID_PREFIX).startswith(_SYNTAX_ERROR_PREFIXES)
        if position in self.reply_errors and (not result.seconds or has_syntax_error):
            result = replace(result, error=self.reply_errors[position], detail="")
        self.results[position] = result
        parent = self.get_parent(position)
        direction = self._directions[position]

        def save_candidate(store: Store) -> None:
            candidate = CandidateRecord(
                id=self.get_candidate_id(position),
                step=self.index,
                position=position,
                parent_slot=position // self._settings.candidates,
                parent=parent.id,
                parent_score=parent.score,
                branch="guided" if direction else "direct",
                strategy=direction.strategy if direction else None,
                score=result.score,
                improved=is_better_score(result.score, parent.score, self._task.maximize),
                error=result.error or None,
                seconds=result.seconds,
                code=store.blobs.put_text(result.code),
                direction=store.blobs.put_optional_text(direction.text) if direction else None,
                detail=store.blobs.put_optional_text(result.detail),
                output=store.blobs.put_optional_text(result.output),
            )
            store.candidates.put_candidate(candidate)
            store.assessments.put_assessment(candidate.id, result.metrics, result.feedback)
            store.private_metrics.put_metrics(candidate.id, result.private_metrics)
            store.holdouts.delete_holdout(candidate.id)  # a step that is sampled again reuses its ids

        self._replayer.async_store.defer_transaction(save_candidate)
        self._on_result()

    def get_outcomes(self) -> list[Outcome]:
        return [
            Outcome(
                id=self.get_candidate_id(position),
                parent=self.get_parent(position),
                code=result.code,
                score=result.score,
                error=result.error,
                detail=result.detail,
                output=format_candidate_output(result, bool(self._task.user_task)),
                direction=self._directions[position],
                metrics=dict(result.metrics),
                feedback=result.feedback,
            )
            for position, result in sorted(self.results.items())
        ]
