"""Evaluates a task directory's candidates. A program runs in the evaluator's process, and can tamper with it."""

import json
import re
from dataclasses import replace
from pathlib import Path

from ttme.core.packed import PackedData
from ttme.evaluation import standalone
from ttme.evaluation.evaluator_output import EvaluatorOutput, ScoreRule
from ttme.evaluation.protocol import Attempt, format_seed_error
from ttme.evaluation.result import (
    INVALID_PREFIX,
    TIMEOUT_MESSAGE,
    EvaluationResult,
    get_hard_timeout,
    mark_failed,
    parse_job_result,
)
from ttme.exceptions import UsageError
from ttme.execution import harness
from ttme.execution.harness import FILE_PREFIX, JOB_CONFIG_FILE, RESULT_FILE
from ttme.execution.harness.metrics import COMBINED_SCORE
from ttme.execution.types import Bundle, Job
from ttme.tasks.evolve_blocks import is_fixed_code_unchanged, merge_evolve_blocks, split_evolve_blocks
from ttme.tasks.file_selection import hash_files
from ttme.tasks.holdout import DIRECTORY_FUNCTION
from ttme.tasks.line_merge import merge_lines, select_code_block
from ttme.tasks.source_names import list_source_names, may_ignore_program
from ttme.tasks.task_directory import TaskDirectory
from ttme.utils.code_blocks import choose_fence, extract_code_blocks
from ttme.utils.text import escape_surrogates

FIXED_CODE_ERROR = "The program changes code outside its EVOLVE-BLOCK marks, or the marks themselves"
IMPORT_TIMEOUT_SECONDS = 30  # for the evaluator's imports, which do not count toward a program's budget
INVALID_PROGRAM = "this is not python"

_WATCHDOG_HEADER = re.compile(r"Timeout \([\d:.]+\)!$", re.MULTILINE)  # a progress bar may precede it on its line
_WATCHDOG_FRAME = re.compile(r'^  File "program.py", line (\d{1,9}) in', re.MULTILINE)
_DEFINITION = re.compile(r"^\s*(?:def|class) (\w+)", re.MULTILINE)


class TaskDirectoryEvaluator:
    """The `UserEvaluator` of a task directory."""

    def __init__(
        self, path: Path, directory: TaskDirectory, *, budget: float, has_custom_python: bool, score_metric: str | None
    ) -> None:
        self.seed_program = directory.seed_program
        self._base_program = self.seed_program  # the first parent, whose code outside the markers is fixed
        self.reply_pattern = rf"```{re.escape(directory.language.name)}\n[^`]+\n```"
        self._path = path
        self._directory = directory
        self._language = directory.language
        self._evaluator_source = directory.files[directory.evaluator_name].decode(errors="replace")
        self._config = directory.config
        self._budget = budget
        self._stage_timeout = get_hard_timeout(budget)
        self._has_custom_python = has_custom_python
        self._bundle = Bundle(directory.files, hash_files(directory.files))
        self._source_names = list_source_names(directory.files, directory.import_roots)
        self._score_rule = ScoreRule(score_metric, directory.config.feature_dimensions)

    @property
    def rewrite_instruction(self) -> str:
        if len(split_evolve_blocks(self._base_program, self._language).blocks) == 1:
            scope = "all of the new code that goes between the EVOLVE-BLOCK marks"
        else:
            scope = "the whole new program" + (", with its marks," if "EVOLVE-BLOCK" in self._base_program else "")
        fence = "```python" if self._language.is_python else choose_fence(self._base_program) + self._language.name
        return f"Change the program so that it scores higher. Give {scope} in one {fence} block, with no explanation."

    async def evaluate_seed(self, attempt: Attempt, code: str, construction: PackedData | None) -> EvaluationResult:
        try:
            split_evolve_blocks(code, self._language)
        except ValueError as error:
            raise UsageError(f"start_from: {error}.") from None
        self.set_seed_result(EvaluationResult(code))
        result = await self._run_evaluator(attempt, code, is_seed=True)
        if result.score is None:
            seed_name = self._directory.seed_name if code == self.seed_program else None
            raise UsageError(f"{self._path}: {format_seed_error(seed_name, result)}")
        self.set_seed_result(result)
        await self._check_program_is_read(attempt, result.score)
        return result

    async def _check_program_is_read(self, attempt: Attempt, seed_score: float) -> None:
        if not may_ignore_program(self._evaluator_source):
            return
        score = (await self._run_evaluator(attempt, INVALID_PROGRAM, "control")).score
        margin = 0 if self._language.is_prose else abs(seed_score) / 2  # for noise. Any text is valid prose
        if score is not None and abs(score - seed_score) <= margin:
            raise UsageError(
                f"{self._path}: {self._directory.evaluator_name} does not evaluate the file at its program_path "
                f"argument. The seed scores {seed_score:g}, and the text {INVALID_PROGRAM!r} scores {score:g}. "
                "Load the program from program_path."
            )

    def set_seed_result(self, seed_result: EvaluationResult) -> None:
        self._base_program = seed_result.code
        self._score_rule = replace(self._score_rule, averaged_metrics=seed_result.averaged_metrics)

    async def evaluate_program(
        self, attempt: Attempt, code: str, parent_construction: PackedData | None
    ) -> EvaluationResult:
        if not is_fixed_code_unchanged(code, self._base_program, self._language):
            return EvaluationResult(code, error=FIXED_CODE_ERROR)
        return await self._run_evaluator(attempt, code)

    async def rescore_candidate(self, attempt: Attempt, original_result: EvaluationResult) -> float:
        is_seed = original_result.feedback.startswith(INVALID_PREFIX)
        result = await self._run_evaluator(attempt, original_result.code, "again", is_seed=is_seed, is_exhaustive=True)
        if result.score is None:
            raise ValueError(f"when it ran again: {result.error.removeprefix(INVALID_PREFIX)}")
        return result.score

    async def evaluate_holdout(self, attempt: Attempt, code: str, *, is_seed: bool) -> EvaluationResult:
        """Call the evaluator's held-out function. This evaluator's task must include the held-out files."""
        return await self._run_evaluator(attempt, code, "holdout", is_seed=is_seed, holdout_function=DIRECTORY_FUNCTION)

    def build_statement(self, seed_result: EvaluationResult) -> str:
        budget = self._budget
        rules = f"An evaluator runs the program and scores it, within {budget:g} seconds. A higher score is better."
        if split_evolve_blocks(self._base_program, self._language).blocks:
            rules += " Only the code between EVOLVE-BLOCK-START and EVOLVE-BLOCK-END may change."
        if not self._language.is_prose:
            names = ", ".join(f"`{name}`" for name in self._list_referenced_names()) or "what the evaluator calls"
            rules += f" Keep the name and arguments of {names}."
        return f"{self._config.system_message.strip()}\n\n{rules}".strip()

    def extract_program(self, reply: str, parent_code: str) -> str | None:
        """Return the code block with the most definitions of `parent_code`. Models often append a usage example."""
        if not self._language.is_python:
            code = select_code_block(reply, parent_code, self._language)
            return code and merge_lines(code, self._base_program, self._language)
        names = set(_DEFINITION.findall(parent_code))
        blocks = extract_code_blocks(reply)
        code = max(blocks, key=lambda block: len(names & set(_DEFINITION.findall(block))), default=None)
        return code and merge_evolve_blocks(code, self._base_program)

    def build_standalone_script(self, code: str, seed: int, parent_construction: PackedData | None) -> str:
        if not self._language.is_python:
            return f"{code}\n"
        return standalone.wrap_script(code, seed, import_roots=self._directory.import_roots)

    def _list_referenced_names(self) -> list[str]:
        """List the editable definitions that the fixed code or the evaluator refers to. Models often rename them."""
        if not self._language.is_python:
            return []
        fixed_parts, blocks = split_evolve_blocks(self._base_program, self._language)
        fixed_code = self._evaluator_source + "".join(fixed_parts if blocks else ())
        defined = dict.fromkeys(_DEFINITION.findall("".join(blocks) or self._base_program))
        return [name for name in defined if not name.startswith("__") and re.search(rf"\b{name}\b", fixed_code)]

    def _build_job(self, code: str, seed: int, is_exhaustive: bool, holdout_function: str | None) -> Job:
        config = self._config
        program_name = f"program{self._language.suffix}"
        job_config = {
            "program": program_name,
            "is_python": self._language.is_python,
            "evaluator": self._directory.evaluator_name,
            "import_roots": self._directory.import_roots,
            "holdout_function": holdout_function,
            "seed": seed,
            "seconds": self._stage_timeout,
            "thresholds": config.cascade_thresholds if config.is_cascade_enabled else None,
            "arguments": config.evaluator_args,
            "has_custom_python": self._has_custom_python,
            "score_names": [COMBINED_SCORE, self._score_rule.metric_name],
            "names": self._source_names,
            "is_exhaustive": is_exhaustive,
        }
        package = f"{FILE_PREFIX}packages/openevolve"
        scripts, final_newline = ((), "") if self._language.is_python else (("commands",), "\n")
        files = harness.read_scripts("evaluate", "seeding", "on_start", "metrics", "integrity", *scripts) | {
            program_name: escape_surrogates(code + final_newline).encode(),
            JOB_CONFIG_FILE: json.dumps(job_config, default=str).encode(),
            f"{package}/__init__.py": b"from openevolve.evaluation_result import EvaluationResult",
            f"{package}/evaluation_result.py": harness.read_source("evaluation_result"),
        }
        stage_count = 3 if config.is_cascade_enabled and "evaluate_stage1" in self._evaluator_source else 1
        timeout = IMPORT_TIMEOUT_SECONDS + stage_count * self._stage_timeout
        return Job(files, timeout, (RESULT_FILE,), script=harness.get_script_name("evaluate"), bundle=self._bundle)

    async def _run_evaluator(
        self,
        attempt: Attempt,
        code: str,
        purpose: str = "",
        *,
        is_seed: bool = False,
        is_exhaustive: bool = False,
        holdout_function: str | None = None,
    ) -> EvaluationResult:
        """Evaluate `code` in a new job, which is a priority job if `purpose` is set."""
        job = self._build_job(code, attempt.seed, is_exhaustive, holdout_function)
        job_result = await (attempt.run_priority_job(purpose, job) if purpose else attempt.run_job(job))
        result = parse_job_result(code, job, job_result)
        if job_result.ending == "timeout" or (result.error and _WATCHDOG_HEADER.search(job_result.stderr)):
            lines = map(int, _WATCHDOG_FRAME.findall(job_result.stderr)[::-1])
            return mark_failed(result, TIMEOUT_MESSAGE.format(seconds=self._stage_timeout), lines)
        if result.error:
            return result
        try:
            output = EvaluatorOutput.model_validate(json.loads(job_result.files[RESULT_FILE]))
        except (KeyError, ValueError, RecursionError):  # pydantic's ValidationError is a ValueError
            return replace(result, error="The program ended the evaluator before it returned")
        convert_output = output.to_result if self._language.is_python else output.to_compiled_result
        return convert_output(result, job_result.stderr, self._score_rule, is_seed=is_seed)
