"""The context through which a method accesses its run."""

import asyncio
import hashlib
from collections import Counter
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from ttme.core.memory import Memory
from ttme.methods.options import MethodOptions
from ttme.methods.queries import Query, QueryRunner
from ttme.methods.settings import MemorySettings
from ttme.methods.truncation import Truncation
from ttme.methods.types import Problem, UnusableReplyError


class PromptRenderer(Protocol):
    """The run's prompt templates: built in, or overridden by --prompts."""

    def render_prompt(self, name: str, inputs: Mapping[str, Any]) -> str: ...


@dataclass(frozen=True, kw_only=True)
class Context:
    """The task, the run's sizes and settings, and access to the model."""

    problem: Problem
    steps: int
    candidates: int  # per parent
    seed: int  # for the method's random number generators
    settings: MemorySettings
    history: bool
    memory: Memory  # initial state: from --memory-from, or restored on resume (see `Memory.complete_through`)
    prompts: PromptRenderer
    query_runner: QueryRunner
    create_task: Callable[[Coroutine[Any, Any, Any]], asyncio.Task[Any]]
    options: Mapping[str, Any] = field(default_factory=MethodOptions)  # the `method.KEY` settings, by KEY
    _query_counts: Counter[str] = field(default_factory=Counter, init=False, repr=False)

    def start[T](self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run `work` as a background task. The run awaits it before it ends."""
        return self.create_task(work)

    async def ask(self, step: int, operation: str, prompt: str) -> str | None:
        """Return the model's reply to `prompt` without its thinking, or None if the retry also gives no usable reply.

        The call is stored, and its cost is counted under `operation`. An overlong `prompt` is truncated at its start.
        """
        digest = hashlib.sha256(f"{step}/{operation}/{prompt}".encode(errors="replace")).hexdigest()[:12]
        self._query_counts[digest] += 1  # a repeated prompt gets a new subject, and so a new reply
        query = Query(
            step=step,
            operation=operation,
            subject=f"{digest}.{self._query_counts[digest]}",
            inputs={"prompt": prompt},
            truncations=[Truncation("prompt", should_keep_end=True)],
            render_prompt=lambda inputs: inputs["prompt"],
            parse_reply=lambda answer, _: require_nonblank(answer),
        )
        return await self.query_runner.run_query_or_none(query)


def require_nonblank(answer: str) -> str:
    if not answer.strip():
        raise UnusableReplyError("it was empty")
    return answer.strip()
