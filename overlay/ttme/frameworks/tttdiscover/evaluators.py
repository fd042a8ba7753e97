"""The adapter's evaluator interface, its implementation for user tasks, and code fence helpers."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Self

from ttt_discover import Environment, SandboxRewardEvaluator, State

from ttme.core.packed import PackedData
from ttme.evaluation.protocol import Attempt, Evaluator, UserEvaluator
from ttme.evaluation.result import EvaluationResult
from ttme.frameworks import programs
from ttme.frameworks.tttdiscover.constructions import CompactConstruction
from ttme.utils.code_blocks import choose_fence, demote_unclosed_block


@dataclass(frozen=True)
class RewardResult(EvaluationResult):
    """A result with the values that upstream's environment needs."""

    reward: float = 0.0
    archived_construction: CompactConstruction | None = None
    observation: str = ""  # the text about this candidate in its children's prompts

    @classmethod
    def from_result(cls, result: EvaluationResult, **changes: Any) -> Self:
        return cls(**vars(result) | changes)


class TaskEvaluator(Evaluator, ABC):
    """Runs and scores the programs of one kind of task."""

    environment_class: Any
    statement: str  # the task description in the prompt
    reply_pattern: str  # the regex that a reply must match when `constrain` is set
    maximize: bool
    language = "python"  # as a code fence names it

    @abstractmethod
    async def evaluate_program(
        self, attempt: Attempt, code: str, parent_construction: PackedData | None
    ) -> RewardResult: ...

    @abstractmethod
    def get_seed_result(self, state: State) -> EvaluationResult:
        """Return the result of the initial `state`, with its construction in the form that is scored."""

    @abstractmethod
    def build_state(self, result: EvaluationResult) -> State:
        """Return a state for `result`, a parent that this search did not generate."""

    @abstractmethod
    def pack_construction(self, construction: list[Any]) -> PackedData:
        """Return the input for the programs whose parent state holds `construction`."""

    def extract_program(self, answer: str, last_block: str, parent_code: str, *, is_truncated: bool) -> str:
        """Return the program with its code fence. Upstream uses `last_block`, the reply's last code block."""
        return last_block

    def clarify_error(self, result: EvaluationResult, answer: str) -> EvaluationResult:
        """Return `result` with a more specific error, if `answer` shows the cause."""
        return result

    def substitute_budget(self, prompt: str) -> str:
        return prompt

    def orient_score(self, score: float) -> float:
        """Convert `score` to upstream's value, for which higher is better. The conversion is its own inverse."""
        return score if self.maximize else -score


def add_code_fence(code: str, language: str = "python") -> str:
    fence = "```" if language == "python" else choose_fence(code)  # upstream parses Python's fence
    return code and f"{fence}{language}\n{code}\n{fence}"


def strip_code_fence(text: str) -> str:
    """Return the code in `text`. A string literal in the code may itself contain a fence."""
    if match := re.fullmatch(r"(`{3,})([^`\n]+)\n(.*)\n\1", text, re.DOTALL):
        return match[3].strip() if match[2] == "python" else match[3]  # Fortran's first line may need its indentation
    return SandboxRewardEvaluator._extract_code(None, text) or ""


class UserTaskEvaluator(TaskEvaluator):
    """Evaluates a task file or directory. Constructions are wrapped in a list, because upstream calls `len` on them."""

    def __init__(
        self, evaluator: UserEvaluator, seed_result: EvaluationResult, maximize: bool, language: str = "python"
    ) -> None:
        self.language = language
        self.statement = evaluator.build_statement(seed_result)
        self.reply_pattern = evaluator.reply_pattern
        self.maximize = maximize
        self._evaluator = evaluator
        self._seed_result = seed_result
        task_evaluator = self

        class UserTaskEnvironment(Environment):
            """The task as one of upstream's environments."""

            state_type = State

            @classmethod
            def create_initial_state(cls, problem_type: str) -> State:
                return task_evaluator.build_state(seed_result)

            def is_maximize(self) -> bool:
                return maximize

            def _get_code_languages(self) -> list[str]:
                return [language]

            def get_question(self) -> str:
                state = self.initial_state
                observation = state.observation.strip()
                if observation and not observation.startswith(("It printed:", "Its judge")):  # from an older store
                    observation = _format_observation(EvaluationResult("", output=observation))
                score = task_evaluator.orient_score(state.value)
                parent = f"The current program scores {score:.8g}:\n{state.code}" + (observation and f"\n{observation}")
                return f"{task_evaluator.statement}\n\n{parent}\n\n{evaluator.rewrite_instruction}"

        self.environment_class = UserTaskEnvironment

    async def evaluate_program(
        self, attempt: Attempt, code: str, parent_construction: PackedData | None
    ) -> RewardResult:
        result = await self._evaluator.evaluate_program(attempt, code, parent_construction)
        if result.score is None:
            return RewardResult.from_result(result)
        assert self._seed_result.score is not None
        reward = programs.compute_fitness(result.score, self._seed_result.score, self.maximize)
        packed = result.construction
        archived = CompactConstruction.from_list([packed.to_value()], packed) if packed else None
        observation = _format_observation(result)
        return RewardResult.from_result(result, reward=reward, archived_construction=archived, observation=observation)

    def get_seed_result(self, state: State) -> EvaluationResult:
        return self._seed_result

    def build_state(self, result: EvaluationResult) -> State:
        assert result.score is not None
        construction = result.construction and [result.construction.to_value()]
        value = self.orient_score(result.score)
        return State(
            -1, construction, add_code_fence(result.code, self.language), value, observation=_format_observation(result)
        )

    def pack_construction(self, construction: list[Any]) -> PackedData:
        return PackedData.from_value(construction[0])

    def build_standalone_script(self, code: str, seed: int, parent_construction: PackedData | None) -> str:
        return self._evaluator.build_standalone_script(code, seed, parent_construction)

    def extract_program(self, answer: str, last_block: str, parent_code: str, *, is_truncated: bool) -> str:
        """If `is_truncated`, prefer a complete program to the one that was cut off, unless it quotes the parent."""
        code = is_truncated and self._evaluator.extract_program(demote_unclosed_block(answer), parent_code)
        if not code or code.strip() == parent_code.strip():
            code = self._evaluator.extract_program(answer, parent_code)
        return add_code_fence(code or "", self.language) or last_block


def _format_observation(result: EvaluationResult) -> str:
    output = result.output and f"It printed:\n{result.output[-500:]}\n"
    return f"{output}{result.assessment and 'Its judge reports:'}\n{result.assessment}".strip()
