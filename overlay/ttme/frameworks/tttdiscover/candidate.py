"""Adapts upstream's environment so that each instance runs one candidate."""

from contextvars import ContextVar
from typing import Any

from ttt_discover.rl.types import ProblemGroupBuilder
from ttt_discover.tinker_utils.dataset_builder import VerifyResult

from ttme.core.packed import PackedData
from ttme.frameworks.tttdiscover.archive import PendingUpdate
from ttme.frameworks.tttdiscover.evaluators import RewardResult, TaskEvaluator, strip_code_fence
from ttme.search.controller import SearchController

# Upstream runs each rollout in a separate asyncio task, but shares one completer across a group.
current_candidate: ContextVar["CandidateMixin"] = ContextVar("candidate")


class CandidateMixin:
    """Precedes the task's environment in the MRO. The prompt and step() remain upstream's."""

    initial_state: Any
    position: int
    parent_construction: PackedData | None
    controller: SearchController
    evaluator: TaskEvaluator
    sampler: PendingUpdate
    answer = ""  # the reply, without the thinking
    _brief = ""
    _program: str
    _reward_result: RewardResult

    def get_question(self) -> str:
        question = self.evaluator.substitute_budget(super().get_question())  # type: ignore[misc]
        return self.controller.llm_client.escape_control_tokens(question + self._brief)

    async def initial_observation(self) -> Any:
        current_candidate.set(self)
        self._brief = await self.controller.step.get_brief(self.position)
        return await super().initial_observation()  # type: ignore[misc]

    async def check_answer(self, parsed_code: str, step: int) -> VerifyResult:
        current_step, position = self.controller.step, self.position
        parent_code, is_truncated = current_step.get_parent(position).code, position in current_step.reply_errors
        self._program = self.evaluator.extract_program(self.answer, parsed_code, parent_code, is_truncated=is_truncated)
        if code := strip_code_fence(self._program):
            candidate_id = current_step.get_candidate_id(position)
            attempt = self.controller.replayer.create_attempt(current_step.index, candidate_id)
            self._reward_result = await self.evaluator.evaluate_program(attempt, code, self.parent_construction)
        else:
            self._reward_result = RewardResult("", error=f"The reply has no ```{self.evaluator.language} block")
        result = self.evaluator.clarify_error(self._reward_result, self.answer)
        current_step.report_result(position, result)
        reward, observation = self._reward_result.reward, self._reward_result.observation
        validity = float(result.score is not None)
        return VerifyResult(reward, result.error, validity, result.score or 0.0, None, observation)

    def _create_next_state(self, step_idx: int, parsed_code: str, outs: VerifyResult) -> Any:
        state = super()._create_next_state(step_idx, self._program, outs)  # type: ignore[misc]
        state.id = self.controller.step.get_candidate_id(self.position)
        # State's constructor would convert the construction again, element by element.
        state.construction = self._reward_result.archived_construction
        return state


def make_candidates(builder: ProblemGroupBuilder, parent_index: int, **attributes: Any) -> list[Any]:
    """Create the environments of the parent at `parent_index`, and set `attributes` on each of them."""
    candidates = [builder.env_thunk() for _ in range(builder.num_envs)]
    for index, candidate in enumerate(candidates):
        candidate.position = parent_index * builder.num_envs + index
        vars(candidate).update(attributes)
        candidate.sampler = PendingUpdate()
    return candidates
