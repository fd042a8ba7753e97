"""ThetaEvolve's evaluators for paper tasks and user tasks, and the metrics that they report to the gym."""

import asyncio
import json
import sys
from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from openevolve.modular_utils import yaml_config_service
from openevolve.modular_utils.error_constants import ErrorCodes
from openevolve.modular_utils.run_with_timeout_controller import ExecutionResult, UniversalTimeoutController
from openevolve.modular_utils.score_transform import create_score_transform_config_from_dict, transform_score_for_rl
from openevolve.utils.metrics_utils import create_evaluation_metrics

from ttme.core.packed import PackedData
from ttme.evaluation import standalone
from ttme.evaluation.protocol import Attempt, UserEvaluator
from ttme.evaluation.result import (
    INVALID_PREFIX,
    EvaluationResult,
    are_scores_close,
    attach_assessment,
    mark_invalid,
    parse_job_result,
)
from ttme.execution.types import Job, JobResult
from ttme.frameworks.programs import compute_fitness, make_job
from ttme.frameworks.substitution import replace_attribute
from ttme.runs.spec import RunSpec
from ttme.runs.task_copy import write_task_files
from ttme.tasks.numbers import check_numbers

Metrics = dict[str, Any]

_SENTINEL_SCORES = (0.0, 1e8)  # what the verifiers return for a construction that they cannot score
_CANDIDATE_IMPORTS = ("modular_utils/*.py", "evaluation_result.py", "utils/metrics_utils.py")

_PROGRAM_ENVIRONMENT = {"OPENEVOLVE_CONFIG_PATH": "config.yaml"}
START_FROM_FILE = "start.json"
START_FROM_PROGRAM = f"""\
# EVOLVE-BLOCK-START
import json

import numpy as np

from openevolve.modular_utils.file_io_controller import save_search_results


def improve(construction):
    return construction


with open("{START_FROM_FILE}") as file:  # the best construction that is known
    start = np.array(json.load(file))
save_search_results(None, {{"data": np.asarray(improve(start)).tolist()}})
# EVOLVE-BLOCK-END"""


@dataclass(frozen=True, kw_only=True)
class GymResult(EvaluationResult):
    """A result with the metrics that the gym stores for the program."""

    gym_metrics: Metrics


def collect_candidate_files(checkout: Path) -> dict[str, bytes]:
    """Audited as "Candidate imports" (score): a program can import upstream's modular_utils, for settings and results.

    The modules are unchanged, but lack the package's __init__ files, which import the whole framework.
    """
    root = checkout / "openevolve_adapted"
    paths = sorted(path for pattern in _CANDIDATE_IMPORTS for path in (root / "openevolve").glob(pattern))
    # JSON is valid YAML, and the variables alone parse much faster than the whole configuration.
    variables = json.dumps({"variables": yaml_config_service.load_yaml_variables()}).encode()
    files = {str(path.relative_to(root)): path.read_bytes() for path in paths}
    return files | {"openevolve/__init__.py": b"", "config.yaml": variables}


def make_script_job(code: str, seed: int, budget: float, files: dict[str, bytes]) -> Job:
    job = make_job(code, seed, budget, files=files)
    return replace(job, output_patterns=("*_search_data/search_info.json",), env=_PROGRAM_ENVIRONMENT)


class PaperEvaluator:
    """Audited as "Judging" (score): TTME's executor runs a program, and the task's evaluate() scores what it saved.

    The metric eval_time, which prompts show, is the running time of the program alone. If the verifier accepts slightly
    negative AC2 heights, or exact verification contradicts it, the archive gets the exact score or a failure. If it
    returns a sentinel value (0 or 1e8) for a valid construction, only the run's store holds the exact score.
    """

    def __init__(self, spec: RunSpec) -> None:
        self._spec = spec
        # The gym's transform is built without the task's score ranges.
        self._transform = create_score_transform_config_from_dict(yaml_config_service.load_yaml_variables())
        self._module = evaluator = sys.modules["evaluation_module"]
        self._job_result: ContextVar[JobResult] = ContextVar("job_result")
        self._validated_constructions: ContextVar[list[Any]] = ContextVar("validated_constructions")
        self._validate_upstream = evaluator.validate_solution
        replace_attribute(evaluator, "validate_solution", self._validate_solution)
        replace_attribute(UniversalTimeoutController, "run_with_timeout", self._get_execution_result)
        replace_attribute(yaml_config_service, "load_yaml_variables", cache(yaml_config_service.load_yaml_variables))
        self._files = collect_candidate_files(spec.checkout)
        if spec.initial_solution and spec.initial_solution.construction:
            self._files[START_FROM_FILE] = json.dumps(spec.initial_solution.construction.to_value()).encode()

    def build_standalone_script(self, code: str, seed: int, parent_construction: PackedData | None) -> str:
        write_task_files(self._spec.run_directory, self._files)
        return standalone.wrap_script(code, seed, _PROGRAM_ENVIRONMENT)

    def build_metrics(self, result: EvaluationResult, upstream_metrics: Metrics) -> Metrics:
        """Return `upstream_metrics` with the score, validity and reward of `result`."""
        if result.score is None:
            combined = float(ErrorCodes.VALIDATION_FAILED)
        else:
            combined = result.score if self._spec.task.maximize else 1 / result.score
        corrected = upstream_metrics | {"combined_score": combined, "validity": float(result.score is not None)}
        corrected["objective_value"] = combined if result.score is None else result.score
        corrected["rl_normalized_reward"] = transform_score_for_rl(corrected["objective_value"], self._transform)
        return corrected

    async def evaluate_program(self, attempt: Attempt, code: str, parent_construction: PackedData | None) -> GymResult:
        job = make_script_job(code, attempt.seed, self._spec.settings.budget, self._files)
        job_result = await attempt.run_job(job)
        unscored = parse_job_result(code, job, job_result)
        result, metrics = await asyncio.to_thread(self._evaluate_output, unscored, job_result)
        return GymResult(**vars(attach_assessment(result, metrics, "")), gym_metrics=metrics)

    def _evaluate_output(self, result: EvaluationResult, job_result: JobResult) -> tuple[EvaluationResult, Metrics]:
        self._job_result.set(job_result)
        self._validated_constructions.set([])
        with TemporaryDirectory(prefix="saved-", dir=self._spec.upstream_directory) as directory:
            for name, content in job_result.files.items():
                Path(directory, name).parent.mkdir(exist_ok=True)
                Path(directory, name).write_bytes(content)
            output = self._module.evaluate(f"{directory}/program.py", directory)
        metrics = output.metrics | {"eval_time": job_result.seconds}
        if not metrics.get("validity"):
            return result if result.error else mark_invalid(result, output.artifacts.get("error")), metrics
        (construction,) = self._validated_constructions.get()
        score = metrics["objective_value"]
        task = self._spec.task
        if is_clipped := task.name == "ac2" and min(construction) < 0:
            construction = [max(height, 0.0) for height in construction]
        try:
            exact = task.compute_exact_score(construction) if is_clipped or score in _SENTINEL_SCORES else score
        except ValueError as error:
            rejected = mark_invalid(result, error)
            return rejected, self.build_metrics(rejected, metrics)
        scored = replace(result, score=exact, construction=PackedData.from_value(construction))
        is_corrected = is_clipped and not are_scores_close(exact, score)
        return scored, self.build_metrics(scored, metrics) if is_corrected else metrics

    def _get_execution_result(self, *_: Any) -> ExecutionResult:
        job = self._job_result.get()
        is_timeout = job.ending == "timeout"
        return ExecutionResult(job.is_successful, job.exit_code, job.stdout, job.stderr, job.seconds, is_timeout)

    def _validate_solution(self, data: Any) -> tuple[bool, str]:
        is_valid, message = self._validate_upstream(data)
        if not is_valid:
            return is_valid, message
        if isinstance(data, dict):  # the AC verifiers also accept heights under a dict key
            data = sys.modules["verify"]._coerce_to_1d_array(data)[0].tolist()
        try:
            check_numbers(data)
        except ValueError as error:
            return False, str(error)
        self._validated_constructions.get().append(data)
        return is_valid, message


class UserTaskEvaluator:
    """Evaluates the candidates of a task file or directory, and converts the results to gym metrics."""

    def __init__(self, evaluator: UserEvaluator, seed_result: EvaluationResult, maximize: bool) -> None:
        self.build_standalone_script = evaluator.build_standalone_script
        self._evaluator = evaluator
        self._seed_result = seed_result
        self._maximize = maximize

    async def evaluate_program(self, attempt: Attempt, code: str, parent_construction: PackedData | None) -> GymResult:
        result = await self._evaluator.evaluate_program(attempt, code, parent_construction)
        return GymResult(**vars(result), gym_metrics=self.build_metrics(result, {}))

    def build_metrics(self, result: EvaluationResult, upstream_metrics: Metrics) -> Metrics:
        if result.score is not None:
            values = self._build_score_metrics(result.score)
        else:
            is_invalid = result.error.startswith(INVALID_PREFIX)
            code = ErrorCodes.VALIDATION_FAILED if is_invalid else ErrorCodes.EXECUTION_ERROR
            values = {"combined_score": code, "rl_normalized_reward": code}
        validity, seconds = float(result.score is not None), result.seconds
        return create_evaluation_metrics(validity=validity, runtime_seconds=seconds, eval_time=seconds, **values)

    def migrate_metrics(self, archived_programs: Iterable[Any]) -> None:
        """Update `archived_programs` from older stores, which hold a float score and a fitness on another scale."""
        for program in archived_programs:
            if isinstance(score := program.metrics.get("objective_value"), float):
                program.metrics |= self._build_score_metrics(score)

    def _build_score_metrics(self, score: float) -> Metrics:
        assert self._seed_result.score is not None
        fitness = compute_fitness(score, self._seed_result.score, self._maximize)
        # objective_value is a string because the gym's prompts round floats to 3 decimals.
        return {"combined_score": fitness, "rl_normalized_reward": fitness, "objective_value": f"{score:.10g}"}
