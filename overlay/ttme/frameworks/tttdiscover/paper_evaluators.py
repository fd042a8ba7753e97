"""Runs the candidates of the paper's tasks, and scores them with upstream's verifiers."""

import asyncio
import inspect
import re
from abc import abstractmethod
from contextvars import ContextVar
from dataclasses import replace
from functools import lru_cache, wraps
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import numpy as np
from ttt_discover import SandboxRewardEvaluator, State

from ttme.core.packed import PackedData
from ttme.evaluation import standalone
from ttme.evaluation.protocol import Attempt
from ttme.evaluation.result import EvaluationResult, get_hard_timeout, mark_invalid, parse_job_result
from ttme.exceptions import UsageError
from ttme.execution import harness
from ttme.execution.types import JobResult
from ttme.frameworks.programs import make_job, read_return_value, to_numbers
from ttme.frameworks.substitution import replace_attribute
from ttme.frameworks.tttdiscover.archive import seed_generators
from ttme.frameworks.tttdiscover.constructions import CompactConstruction
from ttme.frameworks.tttdiscover.evaluators import RewardResult, TaskEvaluator, add_code_fence, strip_code_fence
from ttme.runs.initial_solution import InitialSolution
from ttme.runs.spec import RunSpec
from ttme.tasks.scores import ERDOS_SUM_TOLERANCE

UPSTREAM_BUDGET = 1000
MAX_INLINE_RESULT_BYTES = 72_000  # 8,000 numbers; above this, the AC verifier takes longer than starting a job for it
VERIFIER_TIMEOUT_SECONDS = 1000
AC_MAX_HEIGHT = 1000.0  # the verifier clips heights to between zero and this

# Not every 1000 in a prompt is the budget.
_BUDGET_PATTERN = re.compile(
    r"(function will have |If after |\*\*Time budget\*\*: |`run\(seed=42, budget_s=)1000(?!\d)"
)


class _PrecomputedOutputEvaluator(SandboxRewardEvaluator):
    """Audited as "Results" (score): a program returns plain data, not a pickle, and upstream's get_reward scores it.

    This class is inserted between upstream's evaluator and its base class, which would start Ray.
    """

    def __init__(self, problem_type: str, output: Any = None) -> None:
        self.problem_type = problem_type
        self._output = output
        self.fail_score = self.worst_perf_log = 0.0

    def execute_code(self, solution_str: str, state: State) -> tuple[Any, None]:
        return self._output, None


class _PaperEvaluator(TaskEvaluator):
    """Audited as "Budget and pools" (score): a program is stopped when it exceeds its budget by 10%.

    A budget other than 1,000 s replaces that number in the prompt and in AC1's seed program, and is passed to
    entry points that take budget_s. As upstream, a ProcessPoolExecutor gets 2 workers on AC1 and AC2 and 1 on Erdős,
    but here they share one core. joblib can run functions that the program defines, whereas upstream fails the program.
    """

    pool_workers: int

    def __init__(self, spec: RunSpec, environment_class: Any) -> None:
        self.maximize = spec.task.maximize
        self._task = spec.task
        self._settings = spec.settings
        self._reward_class = type("Evaluator", (environment_class.reward_function, _PrecomputedOutputEvaluator), {})
        self._entry_point = self._reward_class(spec.task.name).get_program_entrypoint()
        self.reply_pattern = rf"```python\ndef {self._entry_point}\([^\n`]*\):\n(\n?    [^\n`]+\n)+```"  # one function
        # The statement is the prompt for an empty parent.
        empty_state = SimpleNamespace(to_prompt=lambda *_, **__: "", construction=None, code="")
        environment = SimpleNamespace(initial_state=empty_state, problem_type=spec.task.name)
        self.statement = self.substitute_budget(environment_class.get_question(environment).strip())
        self._upstream_class = environment_class
        self._initial_result: EvaluationResult | None = None
        overrides = {"create_initial_state": staticmethod(self._create_initial_state)}
        self.environment_class = type("PaperEnvironment", (environment_class,), overrides)
        self._get_preamble = lru_cache(spec.settings.parents)(self._build_preamble)

    async def set_initial_solution(self, initial_solution: InitialSolution, attempt: Attempt) -> None:
        """Audited as "Start" (prompt): with --start-from, all initial states are that solution; none is resampled."""
        with seed_generators(self._settings.seed, "start"):
            default_seed = self.get_seed_result(self._create_initial_state(self._task.name))
        code = initial_solution.code
        if construction := initial_solution.construction:
            score = self._task.compute_exact_score(construction.to_value())
            self._initial_result = EvaluationResult(code or default_seed.code, score, construction)
            return
        self._initial_result = await self.evaluate_program(attempt, code or "", default_seed.construction)
        if self._initial_result.error:
            raise UsageError(f"{self._settings.start_from} fails in the sandbox. {self._initial_result.error}")

    async def evaluate_program(
        self, attempt: Attempt, code: str, parent_construction: PackedData | None
    ) -> RewardResult:
        budget = self._settings.budget
        preamble = self._get_preamble(parent_construction)
        job = make_job(
            code,
            attempt.seed,
            get_hard_timeout(budget),
            entry_point=self._entry_point,
            budget=None if budget == UPSTREAM_BUDGET else budget,
            pool_workers=self.pool_workers,
            files={harness.get_script_name("preamble"): preamble},
        )
        job_result = await attempt.run_job(job)
        if (result := parse_job_result(code, job, job_result, preamble.count(b"\n"))).error:
            return RewardResult.from_result(result)
        try:
            return replace(await self._verify_output(attempt, result, job_result), observation=job_result.stdout)
        except ValueError as error:
            return RewardResult.from_result(mark_invalid(result, error))

    def get_seed_result(self, state: State) -> EvaluationResult:
        construction = PackedData.from_value(list(map(float, state.construction)))
        score = self.orient_score(float(state.value))
        return self._initial_result or EvaluationResult(strip_code_fence(state.code), score, construction)

    def build_state(self, result: EvaluationResult) -> State:
        assert result.construction and result.score is not None
        value = self.orient_score(result.score)
        return State(-1, result.construction.to_value(), add_code_fence(result.code), value, observation=result.output)

    def pack_construction(self, construction: list[Any]) -> PackedData:
        return PackedData.from_value(construction)

    def build_standalone_script(self, code: str, seed: int, parent_construction: PackedData | None) -> str:
        budget = self._settings.budget
        takes_budget = budget != UPSTREAM_BUDGET and re.search(rf"def {self._entry_point}\([^)]*budget_s", code)
        call = f"{self._entry_point}({f'budget_s={budget!r}' if takes_budget else ''})"
        preamble = self._get_preamble(parent_construction).decode()
        return standalone.wrap_entry_point(code, preamble, call, seed, self.pool_workers)

    def clarify_error(self, result: EvaluationResult, answer: str) -> EvaluationResult:
        """Explain a NameError that occurs because `answer` ends with a usage example, the only block upstream runs."""
        definition = f"def {self._entry_point}("
        if result.error.startswith("NameError") and definition in answer and definition not in result.code:
            cause = f"Only the reply's last code block is run, and it does not define {self._entry_point}()"
            return replace(result, error=cause)
        return result

    def substitute_budget(self, prompt: str) -> str:
        return _BUDGET_PATTERN.sub(rf"\g<1>{self._settings.budget:g}", prompt)

    def _create_initial_state(self, problem_type: str) -> State:
        if self._initial_result:
            return self.build_state(self._initial_result)
        state = self._upstream_class.create_initial_state(problem_type)
        state.code = state.code.replace("budget_s=1000", f"budget_s={self._settings.budget:g}")
        return state

    def _build_preamble(self, parent_construction: PackedData | None) -> bytes:
        parent = SimpleNamespace(construction=parent_construction and parent_construction.to_value())
        return self._reward_class(self._task.name).preprocess_generation("", parent).encode()

    def _compute_reward(self, output: Any) -> dict[str, Any]:
        return self._reward_class(self._task.name, output).get_reward("", None)

    @abstractmethod
    async def _verify_output(self, attempt: Attempt, result: EvaluationResult, job_result: JobResult) -> RewardResult:
        """Return `result` with its score and reward. Raise ValueError with the reason if the output is invalid."""


class AutocorrelationEvaluator(_PaperEvaluator):
    """Audited as "AC verifier calls" (speed): get_reward calls the verifier twice, and the second call is cached.

    For a long construction, the verifier's unchanged source runs as a job on an evaluation core.
    """

    pool_workers = 2

    def __init__(self, spec: RunSpec) -> None:
        module = import_module("examples.ac_inequalities.env")
        super().__init__(spec, module.AutoCorrInequalityEnv)
        is_ac1 = spec.task.name == "ac1"
        verifier = module.evaluate_sequence_ac1 if is_ac1 else module.evaluate_sequence_ac2
        self._verifier_source = "import numpy as np\n" + inspect.getsource(verifier)
        self._cached_score: ContextVar[list[float] | None] = ContextVar("cached_score", default=None)

        @wraps(verifier)
        def verify_once(sequence: Any) -> float:
            if (cached := self._cached_score.get()) is None:
                return verifier(sequence)
            if not cached:
                cached.append(verifier(sequence))
            return cached[0]

        if is_ac1:
            replace_attribute(module, "evaluate_sequence_ac1", verify_once)
        else:
            replace_attribute(module, "evaluate_sequence_ac2", verify_once)

    async def _verify_output(self, attempt: Attempt, result: EvaluationResult, job_result: JobResult) -> RewardResult:
        """Score the output. Each stage unpacks it again, so that hundreds of waiting candidates hold only bytes."""
        cached = []
        if len(job_result.files.get(harness.RESULT_FILE, b"")) > MAX_INLINE_RESULT_BYTES:
            await asyncio.to_thread(self._check_type, job_result)
            cached.append(await self._run_verifier_job(attempt, job_result))
        self._cached_score.set(cached)
        return await asyncio.to_thread(self._score_heights, result, job_result)

    def _check_type(self, job_result: JobResult) -> None:
        output = read_return_value(job_result)
        to_numbers(output)
        if not isinstance(output, list):
            raise ValueError("the verifier takes a Python list, not an array, a tuple or the like")
        if types := set(map(type, output)) - {float, int}:
            raise ValueError(f"the verifier takes a flat list of Python floats, and this holds {types.pop().__name__}")

    def _score_heights(self, result: EvaluationResult, job_result: JobResult) -> RewardResult:
        self._check_type(job_result)
        heights = read_return_value(job_result)
        output = self._compute_reward(heights)
        if not output["correctness"]:
            raise ValueError("the positive heights sum to less than 0.01")
        archived = CompactConstruction.from_list(heights, packed := PackedData.from_value(heights))
        if min(heights) < 0 or max(heights) > AC_MAX_HEIGHT:
            packed = PackedData.from_value(np.clip(heights, 0, AC_MAX_HEIGHT).tolist())
        scored = replace(result, score=float(output["raw_score"]), construction=packed)
        return RewardResult.from_result(scored, reward=output["reward"], archived_construction=archived)

    async def _run_verifier_job(self, attempt: Attempt, job_result: JobResult) -> float:
        files = {harness.INPUT_FILE: job_result.files[harness.RESULT_FILE]}
        job = make_job(self._verifier_source, 0, VERIFIER_TIMEOUT_SECONDS, entry_point="evaluate_sequence", files=files)
        verifier_result = await attempt.run_priority_job("verifier", job)
        if not verifier_result.is_successful:
            raise ValueError(f"the verifier ended with: {parse_job_result('', job, verifier_result).error}")
        return read_return_value(verifier_result)


class ErdosEvaluator(_PaperEvaluator):
    """Audited as "Erdős score" (score): the score is recomputed from the construction, in float64.

    Upstream uses the score that the program reports if it is within 1e-4. Heights are invalid if upstream's verifier
    accepts their sum only because of rounding in a narrower type.
    """

    pool_workers = 1

    def __init__(self, spec: RunSpec) -> None:
        self._module = import_module("examples.erdos_min_overlap.env")
        super().__init__(spec, self._module.ErdosMinOverlapEnv)

    async def _verify_output(self, attempt: Attempt, result: EvaluationResult, job_result: JobResult) -> RewardResult:
        return await asyncio.to_thread(self._score_heights, result, job_result)

    def _score_heights(self, result: EvaluationResult, job_result: JobResult) -> RewardResult:
        output = read_return_value(job_result)
        if not isinstance(output, tuple | list) or len(output) != 3:
            raise ValueError("run() must return (h_values, c5_bound, n_points)")
        archived = to_numbers(output[0])
        if not self._compute_reward(output)["correctness"]:
            raise ValueError(self._get_rejection_reason(output))
        heights = np.array(archived, dtype=float)
        expected_sum = len(heights) / 2
        upstream_sum = np.sum(output[0]) if isinstance(output[0], np.ndarray) else heights.sum()
        rescaled = np.minimum(heights * (expected_sum / heights.sum()), 1)
        total = heights.sum() if upstream_sum == expected_sum else rescaled.sum()
        if max(abs(total / expected_sum - 1), abs(rescaled.sum() / expected_sum - 1)) > ERDOS_SUM_TOLERANCE:
            raise ValueError(f"the heights sum to {float(heights.sum())!r}, not to n/2 = {expected_sum}")
        overlaps = np.correlate(rescaled, 1 - rescaled, "full")
        score = float(np.max(overlaps * (2 / len(rescaled))))
        compact = CompactConstruction.from_list(archived, PackedData.from_value(archived))
        scored = replace(result, score=score, construction=PackedData.from_value(rescaled.tolist()))
        return RewardResult.from_result(scored, reward=1 / (1e-8 + score), archived_construction=compact)

    def _get_rejection_reason(self, output: Any) -> str:
        """Return the verifier's reason for rejecting `output`, which get_reward discards."""
        try:
            self._module.evaluate_erdos_solution(*output)
        except Exception as error:
            return str(error)
        return "c5_bound is not a positive number"


def create_paper_evaluator(spec: RunSpec) -> ErdosEvaluator | AutocorrelationEvaluator:
    return ErdosEvaluator(spec) if spec.task.name == "erdos" else AutocorrelationEvaluator(spec)
