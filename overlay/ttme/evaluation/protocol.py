"""The evaluator interfaces that both frameworks use, and the error messages for a task that fails at start-up."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Protocol

from ttme.core.packed import PackedData
from ttme.evaluation.diagnostics import COMMAND_ERROR_PREFIX, COMPILE_ERROR_PREFIX
from ttme.evaluation.result import EvaluationResult
from ttme.execution.types import Job, JobResult
from ttme.tasks.holdout import DIRECTORY_FUNCTION, FILE_FUNCTION, HOLDOUT_DIRECTORY


@dataclass(frozen=True)
class Attempt:
    """The job executor and random seed of one candidate."""

    name: str
    seed: int
    execute_job: Callable[[str, Job, bool], Awaitable[JobResult]]  # (unique name, job, has priority)

    async def run_job(self, job: Job) -> JobResult:
        return await self.execute_job(self.name, job, False)

    async def run_priority_job(self, purpose: str, job: Job) -> JobResult:
        """Run `job` before any queued programs. `purpose` makes its name unique."""
        return await self.execute_job(f"{self.name}/{purpose}", job, True)


class Evaluator(Protocol):
    """Runs and scores programs, for any kind of task on either framework."""

    async def evaluate_program(
        self, attempt: Attempt, code: str, parent_construction: PackedData | None
    ) -> EvaluationResult: ...

    def build_standalone_script(self, code: str, seed: int, parent_construction: PackedData | None) -> str:
        """Return `code` as a script that runs without TTME."""


class UserEvaluator(Evaluator, Protocol):
    """The evaluator of a task file or a task directory, which also supplies the seed and the prompt's text."""

    seed_program: str
    reply_pattern: str  # the regex that a full rewrite must match when `constrain` is set

    @property
    def rewrite_instruction(self) -> str:
        """The prompt text that requests a full rewrite."""

    async def evaluate_seed(self, attempt: Attempt, code: str, construction: PackedData | None) -> EvaluationResult:
        """Score the first parent: `construction` if it is set, otherwise `code`. Raise UsageError if that fails."""

    def set_seed_result(self, seed_result: EvaluationResult) -> None:
        """Derive the validity rules for candidates from `seed_result`, the result of `evaluate_seed`."""

    async def rescore_candidate(self, attempt: Attempt, original_result: EvaluationResult) -> float:
        """Return the score from a new sandbox with `attempt.seed`. Raise ValueError with the reason on failure."""

    def build_statement(self, seed_result: EvaluationResult) -> str:
        """Return the task description for the prompt."""

    def extract_program(self, reply: str, parent_code: str) -> str | None:
        """Return the program in `reply`, a full rewrite of `parent_code`, or None if there is none."""


def get_error_hint(error: str) -> str:
    """Return advice on a task's start-up `error`, or an empty string if there is none."""
    if "No module named" in error or "ModuleNotFoundError" in error:
        return "\nInstall that package in TTME's environment, or pass a Python that has it with --python PATH."
    if "No such file" in error and HOLDOUT_DIRECTORY in error:
        return (
            f"\nOnly {DIRECTORY_FUNCTION} or {FILE_FUNCTION} can read {HOLDOUT_DIRECTORY}/, and only when it is called."
        )
    if "No such file" in error or "exited with code 127" in error:
        return (
            "\nA task can read only the non-hidden files in its directory that its code names. "
            "Add a toolchain or other data with --set sandbox_paths=PATH,PATH."
        )
    return "\nIncrease the time limit with --budget." if "time limit" in error else ""


def format_seed_error(seed_name: str | None, result: EvaluationResult) -> str:
    """Describe the failed seed `result`. `seed_name` is None if the seed comes from start_from."""
    location = f" ({result.detail.splitlines()[-1]})" if result.detail else ""
    if result.error.startswith((COMPILE_ERROR_PREFIX, COMMAND_ERROR_PREFIX)):
        location = f"\n{result.detail}".rstrip()
    reason = f"{result.error}{location}{get_error_hint(result.error)}"
    return f"{seed_name or 'the start_from solution'} fails in the sandbox. {reason}"
