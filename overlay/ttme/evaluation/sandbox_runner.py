"""Runs jobs outside a run, in a private pool that does not wait for any run's cores."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

from ttme.evaluation.protocol import Attempt
from ttme.execution.pool.local import LocalExecutor
from ttme.execution.types import Job, JobResult, Limits


@dataclass(frozen=True)
class SandboxRunner:
    """The sandbox, interpreter and limits for jobs outside a run."""

    sandbox: str = "auto"
    python: str | None = None
    limits: Limits = field(default_factory=Limits)
    sandbox_paths: tuple[str, ...] = ()

    def run_attempt[T](self, callback: Callable[[Attempt], Awaitable[T]], seed: int = 0) -> T:
        async def run_callback(executor: LocalExecutor) -> T:
            async def execute_job(name: str, job: Job, is_priority: bool) -> JobResult:
                return await executor.run_job(job)

            try:
                return await callback(Attempt("alone", seed, execute_job))
            finally:
                await executor.close()

        with TemporaryDirectory(prefix="ttme-") as pool:
            executor = LocalExecutor(
                self.limits,
                self.sandbox,
                pool_directory=Path(pool).resolve(),
                python=self.python,
                sandbox_paths=self.sandbox_paths,
            )
            return asyncio.run(run_callback(executor))
