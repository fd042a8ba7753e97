"""Calls a method's `plan`, `observe` and `state` in order, stores its memory, and restores it when a run resumes."""

import asyncio
import inspect
from collections.abc import Awaitable, Coroutine, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ttme.core.arms import ADAPTIVE_ARM, RELEASE_ARM
from ttme.core.memory import Memory
from ttme.exceptions import TtmeError, UnrecoverableRunError, UsageError
from ttme.methods import TTME, Brief, Context, Method, Outcome, Parent, Problem
from ttme.methods.adaptive.method import AdaptiveMethod
from ttme.methods.options import MethodOptions
from ttme.methods.queries import MethodLLM, QueryRunner
from ttme.methods.ttme.release import ReleaseMethod
from ttme.runs.lineage import load_outcomes, load_parents
from ttme.runs.method_file import format_error_location
from ttme.runs.spec import RunSpec
from ttme.search.event_loop import EventLoopThread
from ttme.store import Store
from ttme.store.async_store import AsyncStore
from ttme.store.events import RunEvent
from ttme.utils.log import logger

Briefs = list[Awaitable[Brief]]  # by position


@dataclass(frozen=True)
class FinishedStep:
    """The arguments of `Method.observe`."""

    index: int
    outcomes: list[Outcome]
    best_score: float | None


class MethodRunner:
    """Runs a method concurrently with the search and resumes it exactly, so the method implements neither."""

    _method: Method

    def __init__(
        self, spec: RunSpec, event_loop: EventLoopThread, async_store: AsyncStore, method_llm: MethodLLM
    ) -> None:
        self.memory = Memory()  # the last stored state
        self._spec = spec
        self._event_loop = event_loop
        self._async_store = async_store
        self._method_llm = method_llm
        self._options = MethodOptions(spec.settings.method)
        self._pending_steps: list[FinishedStep] = []
        self._observe_task: asyncio.Task[None] | None = None
        self._save_task: asyncio.Task[None] | None = None

    async def restore_method(self, problem: Problem, first_step: int) -> None:
        """Rebuild the method's state before `first_step`, replaying its model calls from the store."""
        run_transaction, settings = self._async_store.run_transaction, self._spec.settings
        self.memory = await run_transaction(lambda store: store.memories.get_last_complete_memory(first_step))
        assert self.memory.complete_through is not None
        replayed_steps = range(self.memory.complete_through + 1, first_step)
        with self._wrap_method_errors():
            self._method = self._build_method(problem)
            state = await self._resolve_state(self._method.state())
        if settings.memory_from and state.is_empty and not first_step and not self._spec.probe:
            raise UsageError(f"memory_from={settings.memory_from} has no memory that arm={settings.arm_name} uses.")
        for step_index in replayed_steps:
            parents, finished_step = await run_transaction(partial(_load_step, step_index=step_index))
            if state.complete_through is None:  # `plan` may change this method's state
                await asyncio.gather(*await self.plan_step(step_index, parents))
            self._pending_steps.append(finished_step)

    async def plan_step(self, step: int, parents: Sequence[Parent]) -> Briefs:
        await self.observe_pending_steps()
        with self._wrap_method_errors():
            plan = await self._method.plan(step, parents)
        row_count, row_length = len(parents), self._spec.settings.candidates
        rows = plan if isinstance(plan, Sequence) else ()
        if len(rows) != row_count or not all(isinstance(row, Sequence) and len(row) == row_length for row in rows):
            expected = f"{row_count} lists, one for each parent, of {row_length} briefs each"
            raise self._build_error(f"plan should return {expected}")
        unique_briefs = {id(brief): brief for row in rows for brief in row}
        tasks = {key: self._spawn_task(self._resolve_brief(brief)) for key, brief in unique_briefs.items()}
        return [tasks[id(brief)] for row in rows for brief in row]

    def enqueue_step(self, step: FinishedStep) -> None:
        """Queue `step` for the next `observe_pending_steps` or `plan_step`."""
        self._pending_steps.append(step)

    def observe_pending_steps(self) -> Awaitable[None]:
        """Pass the queued steps to `Method.observe` in a background task, and return that task."""
        steps, self._pending_steps = self._pending_steps, []
        self._observe_task = self._spawn_task(self._observe_steps(steps, self._observe_task))
        return self._observe_task

    def _build_method(self, problem: Problem) -> Method:
        settings = self._spec.settings
        context = Context(
            problem=problem,
            steps=settings.steps,
            candidates=settings.candidates,
            seed=settings.seed,
            settings=settings.memory,
            history=settings.history,
            memory=self.memory,
            prompts=self._spec.templates,
            query_runner=QueryRunner(self._method_llm),
            create_task=self._spawn_task,
            options=self._options,
        )
        if self._spec.probe:
            return self._spec.probe.build_method(context)
        if method_file := self._spec.method_file:
            return method_file.method_class(context)
        if settings.arm == ADAPTIVE_ARM:
            return AdaptiveMethod(context)
        method_class = ReleaseMethod if settings.arm == RELEASE_ARM else TTME
        arm = settings.arm_spec
        return method_class(
            context, guidelines=arm.has_guidelines, strategies=arm.has_strategies, is_state_complete=True
        )

    async def _observe_steps(self, steps: list[FinishedStep], previous_task: Awaitable[None] | None) -> None:
        if previous_task:
            await previous_task
        for step in steps:
            await self._method.observe(step.index, step.outcomes, step.best_score)
            state = self._spawn_task(self._resolve_state(self._method.state()))
            self._save_task = self._spawn_task(self._save_state(step.index, state, self._save_task))

    async def _resolve_state(self, state: Memory | Awaitable[Memory]) -> Memory:
        memory = await _resolve_awaitable(state)
        if not isinstance(memory, Memory):
            raise self._build_error(f"state should return a Memory, not {type(memory).__name__}")
        return memory

    async def _save_state(self, step: int, state: Awaitable[Memory], previous_task: Awaitable[None] | None) -> None:
        memory = await state
        if previous_task:
            await previous_task
        for name in sorted(self._options.unread_names) if step == 0 else ():
            logger.warning(f"the method {self._spec.settings.arm_name} did not read method.{name} in its first step.")

        def save_memory(store: Store) -> bool:
            has_drifted = store.memories.get_state_text(step) not in (None, memory.text)
            if has_drifted:
                store.events.put_event(RunEvent(step, "drift", "state", "the method's state differed on a resume"))
            store.memories.put_memory(step, memory, self.memory)
            return has_drifted

        if await self._async_store.run_transaction(save_memory):
            logger.warning(f"the method did not reach its earlier state at step {step}. Seed its random generators.")
        self.memory = memory

    async def _resolve_brief(self, pending_brief: Brief | Awaitable[Brief]) -> Brief:
        """Await `pending_brief`, and prefix the blank line that separates it from the framework's prompt."""
        brief = await _resolve_awaitable(pending_brief)
        if not isinstance(brief, Brief):
            raise self._build_error(f"a plan should hold Brief(text) values, not {brief!r:.60}")
        return replace(brief, text=brief.text and f"\n\n{brief.text}")

    def _spawn_task[T](self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        async def run_coroutine() -> T:
            with self._wrap_method_errors():
                return await coroutine

        task = self._event_loop.spawn_task(run_coroutine())
        task.add_done_callback(lambda _: coroutine.close())  # it may be cancelled before it starts
        return task

    @contextmanager
    def _wrap_method_errors(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            path = self._spec.method_file.path if self._spec.method_file else None
            if not path or isinstance(error, TtmeError | GeneratorExit):
                raise
            # Propagate this task's cancellation. Any other CancelledError means the method awaited a cancelled task.
            if isinstance(error, asyncio.CancelledError) and (task := asyncio.current_task()) and task.cancelling():
                raise
            message = format_error_location(path, error) or f"{path}: {type(error).__name__}: {error}"
            raise UnrecoverableRunError(message.removesuffix(": ")) from None

    def _build_error(self, message: str) -> UnrecoverableRunError:
        return UnrecoverableRunError(f"{self._spec.settings.arm}: {message}.")


def _load_step(store: Store, step_index: int) -> tuple[list[Parent], FinishedStep]:
    parents = load_parents(store, step_index)
    outcomes = load_outcomes(store, step_index, parents)
    return parents, FinishedStep(step_index, outcomes, store.steps.get_best_after(step_index).score)


async def _resolve_awaitable[T](value: T | Awaitable[T]) -> T:
    return await value if inspect.isawaitable(value) else value
