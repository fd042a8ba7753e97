"""Evaluates a task file's candidates. The recorded score is computed in a separate job that no program can access."""

import json
import re
import signal
from dataclasses import replace
from pathlib import Path
from typing import Any

from ttme.core.packed import PackedData
from ttme.evaluation import standalone
from ttme.evaluation.protocol import Attempt, format_seed_error
from ttme.evaluation.result import EvaluationResult, attach_assessment, get_hard_timeout, mark_invalid, parse_job_result
from ttme.exceptions import UsageError
from ttme.execution import harness
from ttme.execution.harness import INPUT_FILE, JOB_CONFIG_FILE, RESULT_FILE
from ttme.execution.types import Bundle, Job, JobResult
from ttme.tasks.file_selection import hash_files
from ttme.tasks.numbers import check_json, check_numbers, is_numbers
from ttme.tasks.task_file import TaskFile
from ttme.utils.code_blocks import extract_code_blocks
from ttme.utils.text import escape_surrogates, truncate_text

TASK_MODULE_FILE = "ttme_task.py"  # the task file's name in a job directory

_SOLVE_DEFINITION = re.compile(r"^(def solve\s*\(|solve\s*=)", re.MULTILINE)


class TaskFileEvaluator:
    """The `UserEvaluator` of a task file. If the seed's construction is lists of numbers, all others must be too."""

    rewrite_instruction = (
        "Change the program so that it finds a better construction. "
        "Give the whole new program in one ```python block, with no explanation."
    )
    reply_pattern = r"```python\ndef solve\([^\n`]*\):\n(\n?    [^\n`]+\n)+```"

    def __init__(
        self,
        path: Path,
        task_file: TaskFile,
        *,
        maximize: bool,
        budget: float,
        score_seconds: float,
        score_function: str = "score",
    ) -> None:
        self.seed_program = task_file.seed_program.strip("\n")
        self.is_numeric_only = False
        self._path = path
        self._task_file = task_file
        self._maximize = maximize
        self._budget = budget
        self._score_seconds = score_seconds
        self._score_function = score_function
        self._bundle = Bundle(task_file.files, hash_files(task_file.files)) if task_file.files else None

    async def evaluate_seed(self, attempt: Attempt, code: str, construction: PackedData | None) -> EvaluationResult:
        if construction:
            result = await self.score_construction(attempt, EvaluationResult(code), construction.to_value())
        else:
            result = await self.evaluate_program(attempt, code, None)
        if not result.construction:
            seed_name = "SEED_PROGRAM" if code == self.seed_program and not construction else None
            raise UsageError(f"{self._path}: {format_seed_error(seed_name, result)}")
        self.set_seed_result(result)
        return result

    def set_seed_result(self, seed_result: EvaluationResult) -> None:
        self.is_numeric_only = is_numbers(seed_result.construction and seed_result.construction.to_value())

    async def evaluate_program(
        self, attempt: Attempt, code: str, parent_construction: PackedData | None
    ) -> EvaluationResult:
        files = harness.read_scripts("solve", "seeding", "on_start") | {
            "program.py": escape_surrogates(code).encode(),
            JOB_CONFIG_FILE: json.dumps({"seed": attempt.seed}).encode(),
        }
        parent_value = parent_construction and parent_construction.to_value()
        job = self._build_job("solve", files, parent_value, get_hard_timeout(self._budget))
        job_result = await attempt.run_job(job)
        if (result := parse_job_result(code, job, job_result)).error:
            return result
        try:
            construction = _read_construction(job_result)
        except ValueError as error:
            return mark_invalid(result, error)
        return await self.score_construction(attempt, result, construction)

    async def score_construction(
        self, attempt: Attempt, result: EvaluationResult, construction: Any, purpose: str = "score"
    ) -> EvaluationResult:
        """Return `result` with the score of `construction`. The job is unseeded, so that a noisy score is detected."""
        try:
            (check_numbers if self.is_numeric_only else check_json)(construction)
            job = self._build_job("score", harness.read_scripts("score", "metrics"), construction, self._score_seconds)
            # score() might evaluate a string as code. A rescoring checks the first score, so it gets a new sandbox.
            is_trusted = self.is_numeric_only and purpose == self._score_function == "score"
            job = replace(job, env={"TTME_SCORE_FUNCTION": self._score_function}, is_trusted=is_trusted)
            output = _read_score(self._score_function, job, await attempt.run_priority_job(purpose, job))
        except ValueError as error:
            return mark_invalid(result, error)
        scored = replace(result, score=output["score"], construction=PackedData.from_value(construction))
        return attach_assessment(scored, output["metrics"], output["feedback"])

    async def rescore_candidate(self, attempt: Attempt, original_result: EvaluationResult) -> float:
        assert original_result.construction
        construction = original_result.construction.to_value()
        result = await self.score_construction(attempt, original_result, construction, "again")
        if result.score is None:
            raise ValueError(result.error.partition(": ")[2])
        return result.score

    def build_statement(self, seed_result: EvaluationResult) -> str:
        assert seed_result.construction
        example = seed_result.construction.to_value()
        if self.is_numeric_only:
            kind = f"lists and numbers, such as {describe_shape(example)}. Use `np.array(previous)` to compute with it"
        else:
            kind = f"data that JSON can hold, such as `{truncate_text(repr(example), 300)}`"
        return (
            f"{self._task_file.description.strip()}\n\n"
            f"The program defines `solve(previous)`, which returns the construction within {self._budget:g} "
            f"seconds. A {'higher' if self._maximize else 'lower'} score is better.\n"
            "- `previous` is the construction that the current program found, or None if there is none. It is plain "
            f"Python {kind}.\n"
            "- `score(construction)` is the real scorer, and is already defined. Call it, and do not define your own."
            + (
                ' It returns a dict, with the score under "score".'
                if seed_result.assessment or seed_result.private_metrics
                else ""
            )
            + "\n- `np` (NumPy) needs no import. Import anything else that you use."
        )

    def extract_program(self, reply: str, parent_code: str) -> str | None:
        """Return the last code block that defines `solve`. Models often append a block that only calls it."""
        return next((code for code in extract_code_blocks(reply) if _SOLVE_DEFINITION.search(code)), None)

    def build_standalone_script(self, code: str, seed: int, parent_construction: PackedData | None) -> str:
        parent_value = parent_construction and parent_construction.to_value()
        return standalone.wrap_task_file_program(code, self._task_file.source, seed, parent_value)

    def _build_job(self, script: str, files: dict[str, bytes], construction: Any, timeout: float) -> Job:
        inputs = {TASK_MODULE_FILE: self._task_file.source.encode(), INPUT_FILE: json.dumps(construction).encode()}
        return Job(files | inputs, timeout, (RESULT_FILE,), script=harness.get_script_name(script), bundle=self._bundle)


def describe_shape(construction: Any) -> str:
    """Return a description of `construction`, such as "a list of 26 lists of 3 floats"."""
    if not isinstance(construction, list):
        return "a single number"
    description = "a list of"
    items = [construction]
    while True:
        lengths = sorted({len(item) for item in items})
        description += f" {lengths[0]}" if len(lengths) == 1 else f" {lengths[0]} to {lengths[-1]}"
        items = [inner for item in items for inner in item]
        item_types = set(map(type, items))
        if item_types != {list}:
            names = {frozenset([int]): "ints", frozenset([float]): "floats"}
            noun = "lists and numbers" if list in item_types else names.get(frozenset(item_types), "numbers")
            return f"{description} {noun}"
        description += " lists of"


def _read_construction(job_result: JobResult) -> Any:
    def decode_type_marker(value: dict[str, Any]) -> Any:
        """Replace a type marker with an instance of an empty class, so that the error can name the original type."""
        return type(value["\0type"][:40], (), {})() if "\0type" in value else value

    if RESULT_FILE not in job_result.files:
        raise ValueError("the program exited before it returned")
    try:
        output = json.loads(job_result.files[RESULT_FILE], object_hook=decode_type_marker)
        if "reason" not in output:
            return output["construction"]
        reason = output["reason"]
    except Exception:  # the program could have written any bytes there
        reason = "it is not plain data"
    raise ValueError(reason)


def _read_score(name: str, job: Job, job_result: JobResult) -> dict[str, Any]:
    """Return the score job's output. Raise ValueError with the reason if the construction has no score."""
    if job_result.ending == "timeout":
        raise ValueError(f"{name}() was still running after {job.timeout_seconds:g} s (limits.score_seconds)")
    if job_result.ending != "exited":
        raise ValueError(f"{name}() passed the limit on {job_result.ending}")
    if RESULT_FILE not in job_result.files:
        exit_code = job_result.exit_code
        signal_name = exit_code < 0 and signal.strsignal(-exit_code)
        raise ValueError(f"{name}() died: {signal_name}" if signal_name else f"{name}() exited with code {exit_code}")
    output = json.loads(job_result.files[RESULT_FILE])
    if "reason" in output:
        raise ValueError(output["reason"])
    return output
