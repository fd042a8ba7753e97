"""The model operations: the inputs of each, how they are truncated, and how the reply is parsed."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from ttme.core.memory import Guideline, Note, Strategy
from ttme.methods.context import Context, require_nonblank
from ttme.methods.queries import Query
from ttme.methods.settings import MemorySettings
from ttme.methods.truncation import PromptInputs, Truncation
from ttme.methods.ttme import evidence, patterns, replies
from ttme.methods.ttme.guidelines import fit_guideline, limit_proposals, shorten_guideline
from ttme.methods.types import Brief, Direction, Outcome, Parent, UnusableReplyError
from ttme.utils.text import compute_diff, truncate_text

MAX_SHORTEN_CALLS = 2  # per guideline
MAX_TECHNIQUES = 3  # per Reflect call

_TASK_TRUNCATION = Truncation("task", 2000)
_NOTE_TRUNCATION = Truncation("notes", 600, "text", should_keep_end=True)  # a note ends with its memo
_REPORT_TRUNCATION = Truncation("report", should_keep_end=True)
_SUMMARY_TRUNCATION = Truncation("strategies", 80, "summary")
_STRATEGY_TRUNCATION = Truncation("strategies", 12)
_PROGRAM_TRUNCATION = Truncation("program", 8000)
_ENTRY_TRUNCATION = Truncation("entry", 1000)
_SHARED_TRUNCATIONS = [_SUMMARY_TRUNCATION, _TASK_TRUNCATION, _PROGRAM_TRUNCATION, _STRATEGY_TRUNCATION]

_TRUNCATIONS = {  # by operation, least useful input first
    "distill": [
        Truncation("failures", 6),
        _TASK_TRUNCATION,
        Truncation("successes", 3),
        Truncation("successes", 600, "diff"),
        Truncation("failures", 2),
        Truncation("successes", 1),
        Truncation("failures", 200, "example"),
        Truncation("guidelines"),
    ],
    "shorten": [Truncation("guideline")],
    "reflect": [_STRATEGY_TRUNCATION, Truncation("successes", 1), Truncation("successes", 600, "diff")],
    "extract": [_TASK_TRUNCATION, Truncation("parent", 2000), Truncation("child", 2000), Truncation("diff", 2000)],
    "group": [_TASK_TRUNCATION, _NOTE_TRUNCATION, _SUMMARY_TRUNCATION, Truncation("notes", 3), _STRATEGY_TRUNCATION],
    "consolidate": [_TASK_TRUNCATION, Truncation("notes", 1), _NOTE_TRUNCATION, Truncation("task"), _ENTRY_TRUNCATION],
    "select": [
        _REPORT_TRUNCATION,
        Truncation("guidelines"),
        Truncation("trials", 3),
        *_SHARED_TRUNCATIONS,
        Truncation("taken"),
    ],
    "adapt": [_REPORT_TRUNCATION, _TASK_TRUNCATION, _PROGRAM_TRUNCATION, _ENTRY_TRUNCATION],
    "propose": [_REPORT_TRUNCATION, *_SHARED_TRUNCATIONS],
    "diagnose": [_TASK_TRUNCATION, Truncation("example", 200)],
    "merge": [_TASK_TRUNCATION, _SUMMARY_TRUNCATION, Truncation("strategies", 2)],
}


@dataclass(frozen=True)
class Operations:
    """The paper's operations, rendered with the run's templates.

    If the model gives no usable reply, `group` raises UnusableReplyError and the others return None or an empty list.
    """

    context: Context

    @property
    def settings(self) -> MemorySettings:
        return self.context.settings

    def shown(self, guidelines: Sequence[Guideline]) -> list[str]:
        return [shorten_guideline(guideline.text, self.settings.guideline_chars) for guideline in guidelines]

    def brief(self, parent: Parent, guidelines: Sequence[Guideline] = (), direction: Direction | None = None) -> Brief:
        """Return a brief that contains `guidelines` followed by `direction` (Eqs. 7 and 8)."""
        inputs = {
            "guidelines": self.shown(guidelines),
            "history": parent.lineage[::-1] if self.context.history else (),
            "direction": direction and direction.text,
        }
        return Brief(self.render("inject", parent, inputs) if any(inputs.values()) else "", direction)

    def render(self, template: str, parent: Parent, inputs: PromptInputs) -> str:
        return self.context.prompts.render_prompt(template, self._get_parent_inputs(parent) | inputs)

    async def distill(
        self,
        step: int,
        outcomes: Sequence[Outcome],
        guidelines: Sequence[Guideline],
        best: float | None,
        failures: Sequence[evidence.FailureGroup] | None = None,
    ) -> list[str] | None:
        inputs = self._get_task_inputs() | {
            "limit": self.settings.guidelines_proposed,
            "chars": self.settings.guideline_chars,
            "best": best,
            "total": len(outcomes),
            "valid": sum(outcome.score is not None for outcome in outcomes),
            "guidelines": [guideline.text for guideline in guidelines],
            "successes": await asyncio.to_thread(evidence.select_successes, outcomes, self.context.problem.maximize),
            "failures": failures or await asyncio.to_thread(evidence.group_failures, outcomes),
        }
        proposals = await self._run_query(step, "distill", "all", inputs, patterns.GUIDELINES, replies.parse_guidelines)
        if proposals is None:
            return None
        selected = limit_proposals(proposals, guidelines, self.settings)
        fitted = await asyncio.gather(*(self._fit_proposal(step, index, text) for index, text in enumerate(selected)))
        return list(dict.fromkeys(filter(None, fitted)))

    async def _fit_proposal(self, step: int, index: int, text: str) -> str | None:
        """Have the model rewrite `text` within `guideline_chars`. Return None if its trigger and action never fit."""
        max_chars = self.settings.guideline_chars
        runner = self.context.query_runner
        for call_index in range(MAX_SHORTEN_CALLS):
            if len(text) <= max_chars:
                break
            inputs = self._get_task_inputs() | {"guideline": text, "words": max_chars // (10 + 4 * call_index)}
            query = self._build_query(
                step,
                "shorten",
                f"shorten.{index}.{call_index}",
                inputs,
                lambda _: patterns.GUIDELINES,
                lambda answer, _: replies.parse_guidelines(answer),
            )
            rewrites = await runner.run_query_or_none(replace(query, operation="distill"))  # for cost accounting
            text = min([text, *(rewrites or [])[:1]], key=len)
        if not (fitted := fit_guideline(text, max_chars)):
            detail = f"a guideline still exceeded memory.guideline_chars={max_chars}, and was dropped"
            await runner.method_llm.record_event(step, "fallback", f"distill shorten.{index}", detail)
        return fitted

    async def extract(self, step: int, case: Outcome) -> list[Note]:
        inputs = self._get_task_inputs() | {
            "parent": case.parent.code,
            "child": case.code,
            "parent_score": case.parent.score,
            "child_score": case.score,
            "diff": await asyncio.to_thread(compute_diff, case.parent.code, case.code),
        }
        texts = await self._run_query(step, "extract", case.id, inputs, patterns.NOTE, replies.parse_notes)
        return [Note(f"{case.id}.{index}", case.id, text) for index, text in enumerate(texts or [])]

    async def group(
        self, step: int, subject: str, notes: Sequence[Note], strategies: Sequence[Strategy]
    ) -> dict[int, Strategy | str]:
        """Map the index of each assigned note to its strategy, or to the label of a new strategy."""

        def build_pattern(truncated: PromptInputs) -> str:
            return patterns.build_grouping_pattern(_list_strategy_ids(truncated), len(truncated["notes"]))

        def parse_reply(answer: str, truncated: PromptInputs) -> dict[int, Strategy | str]:
            return replies.parse_grouping(answer, len(truncated["notes"]), strategies)

        inputs = self._get_task_inputs() | {"notes": notes, "strategies": _sort_by_note_count(strategies)}
        query = self._build_query(step, "group", subject, inputs, build_pattern, parse_reply)
        return await self.context.query_runner.run_query(query)

    async def consolidate(
        self, step: int, subject: str, family: Strategy, notes: Sequence[Note]
    ) -> tuple[str, int] | None:
        """Return the new entry of `family`, and the number of `notes` that fit in the prompt."""

        def parse_reply(answer: str, truncated: PromptInputs) -> tuple[str, int]:
            if not truncated["notes"]:
                raise UnusableReplyError("not one note fits the context")
            return replies.parse_entry(answer), len(truncated["notes"])

        inputs = self._get_task_inputs() | {"label": family.label, "entry": family.entry, "notes": notes}
        query = self._build_query(step, "consolidate", subject, inputs, lambda _: patterns.ENTRY, parse_reply)
        return await self.context.query_runner.run_query_or_none(query)

    async def select(
        self,
        step: int,
        index: int,
        parent: Parent,
        guidelines: Sequence[Guideline],
        strategies: Sequence[Strategy],
        taken: frozenset[str],
    ) -> list[str]:
        """Return the strategy ids selected for the parent at `index` (Eq. 5). Earlier parents selected `taken`."""
        limit = min(self.settings.directions, len(strategies))

        def build_pattern(truncated: PromptInputs) -> str:
            return patterns.build_selection_pattern(_list_strategy_ids(truncated), limit)

        def parse_reply(answer: str, _: PromptInputs) -> list[str]:
            return replies.parse_selection(answer, strategies)[:limit]

        inputs = self._get_parent_inputs(parent) | {
            "limit": limit,
            "scores": [parent.score, *(hop.score_before for hop in parent.lineage)],
            "trials": parent.trials,
            "guidelines": self.shown(guidelines),
            "strategies": _sort_by_note_count(strategies),
            "taken": [strategy.id for strategy in strategies if strategy.id in taken],
        }
        subject = "+".join([str(index), *sorted(taken)])
        query = self._build_query(step, "select", subject, inputs, build_pattern, parse_reply)
        return await self.context.query_runner.run_query_or_none(query) or []

    async def adapt(self, step: int, subject: str, parent: Parent, strategy: Strategy) -> Direction | None:
        inputs = self._get_parent_inputs(parent) | {"label": strategy.label, "entry": strategy.entry}
        text = await self._run_query(step, "adapt", subject, inputs, patterns.DIRECTION, self._parse_direction)
        return Direction(text, strategy.id) if text else None

    async def propose(
        self, step: int, subject: str, parent: Parent, known: Sequence[Strategy] = ()
    ) -> Direction | None:
        inputs = self._get_parent_inputs(parent) | {"strategies": _sort_by_note_count(known)}
        text = await self._run_query(step, "propose", subject, inputs, patterns.DIRECTION, self._parse_direction)
        return Direction(text) if text else None

    async def diagnose(self, step: int, subject: str, failure: evidence.FailureGroup) -> str | None:
        """Return the model's diagnosis of `failure`. Only the authors' release uses this operation."""
        inputs = self._get_task_inputs() | {"cause": failure.cause, "count": failure.count, "example": failure.example}
        text = await self._run_query(step, "diagnose", subject, inputs, patterns.DIAGNOSIS, require_nonblank)
        return text and truncate_text(text, self.settings.direction_chars)

    async def merge(self, step: int, strategies: Sequence[Strategy]) -> list[list[Strategy]]:
        """Return the sets of duplicate `strategies`. Only the authors' release uses this operation."""
        inputs = self._get_task_inputs() | {"strategies": _sort_by_note_count(strategies)}
        parse_reply = partial(replies.parse_duplicates, strategies=strategies)
        return await self._run_query(step, "merge", "all", inputs, patterns.DUPLICATES, parse_reply) or []

    async def reflect(self, step: int, cases: Sequence[Outcome], known: Sequence[Strategy]) -> list[tuple[str, str]]:
        """Return the label and direction of each new technique in `cases`. Only ttme-adaptive uses this operation."""
        successes = await asyncio.to_thread(evidence.select_successes, cases, self.context.problem.maximize)
        limit = min(len(successes), MAX_TECHNIQUES)
        inputs = self._get_task_inputs() | {"limit": limit, "strategies": known, "successes": successes}
        parse_reply = partial(replies.parse_techniques, max_chars=self.settings.direction_chars)
        return (await self._run_query(step, "reflect", "all", inputs, patterns.TECHNIQUES, parse_reply) or [])[:limit]

    def _parse_direction(self, answer: str) -> str:
        return replies.parse_direction(answer, self.settings.direction_chars)

    async def _run_query[T](
        self, step: int, operation: str, subject: str, inputs: PromptInputs, pattern: str, parse: Callable[[str], T]
    ) -> T | None:
        """Run an operation whose `pattern` and `parse` do not depend on how `inputs` is truncated."""
        query = self._build_query(step, operation, subject, inputs, lambda _: pattern, lambda answer, _: parse(answer))
        return await self.context.query_runner.run_query_or_none(query)

    def _build_query[T](
        self,
        step: int,
        operation: str,
        subject: str,
        inputs: PromptInputs,
        build_pattern: Callable[[PromptInputs], str],
        parse_reply: Callable[[str, PromptInputs], T],
    ) -> Query[T]:
        return Query(
            step=step,
            operation=operation,
            subject=subject,
            inputs=inputs,
            truncations=_TRUNCATIONS[operation],
            render_prompt=partial(self.context.prompts.render_prompt, operation),
            build_pattern=build_pattern,
            parse_reply=parse_reply,
        )

    def _get_task_inputs(self) -> PromptInputs:
        problem = self.context.problem
        return {
            "task": problem.statement,
            "maximize": problem.maximize,
            "budget": problem.budget,
            "language": problem.language,
        }

    def _get_parent_inputs(self, parent: Parent) -> PromptInputs:
        """Return the inputs that describe the task and `parent`: C in Eqs. 5 and 6."""
        inputs = self._get_task_inputs() | {"program": parent.code, "score": parent.score, "report": parent.report}
        return inputs | {"task": parent.statement or inputs["task"]}


def _sort_by_note_count(strategies: Sequence[Strategy]) -> list[Strategy]:
    """Sort by descending note count, so that truncation drops the strategies with the fewest notes."""
    return sorted(strategies, key=lambda strategy: -len(strategy.notes))


def _list_strategy_ids(inputs: PromptInputs) -> list[str]:
    return [strategy.id for strategy in inputs["strategies"]]
