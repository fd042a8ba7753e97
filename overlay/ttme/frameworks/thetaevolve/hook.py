"""The hook that patches/thetaevolve calls, and slime's custom generate and reward functions."""

import asyncio
import shutil
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from openevolve.database import Program
from openevolve.modular_utils.error_constants import ErrorCodes
from slime.rollout import sglang_rollout
from slime.rollout.rm_hub.evolving_gym_rm import evolving_gym_rm
from slime.utils import async_utils
from slime.utils.types import Sample

from ttme.core.packed import PackedData
from ttme.evaluation.protocol import UserEvaluator
from ttme.evaluation.result import EvaluationResult
from ttme.exceptions import UsageError
from ttme.frameworks.substitution import replace_attribute
from ttme.frameworks.thetaevolve.archive import SEED_ID, Archive, get_origin_id
from ttme.frameworks.thetaevolve.diffs import build_diff_pattern, extract_last_diff, strip_trailing_text
from ttme.frameworks.thetaevolve.evaluators import START_FROM_PROGRAM, GymResult, PaperEvaluator, UserTaskEvaluator
from ttme.inference.types import SampledSequence
from ttme.methods.types import Parent
from ttme.runs.lineage import load_result
from ttme.search.controller import SEED_STEP, SearchController
from ttme.store import Store
from ttme.utils.log import logger

_DIFF_ERROR_MESSAGES = {
    ErrorCodes.NO_DIFF_BLOCKS_ERROR: "The reply has no SEARCH/REPLACE block",
    ErrorCodes.NO_VALID_CHANGE: (
        "The diff changed no code: its SEARCH text matches no whole lines, indents included, or is its replacement"
    ),
}


@dataclass
class _EvaluationContext:
    step: int
    candidate_id: str
    parent_construction: PackedData | None = None
    result: EvaluationResult | None = None
    error: Exception | None = None  # re-raised later, because the gym catches it and marks the candidate as failed


_current_evaluation: ContextVar[_EvaluationContext] = ContextVar("evaluation")


class Hook:
    """Connects slime's rollout loop and the gym to a `SearchController`."""

    _evaluator: PaperEvaluator | UserTaskEvaluator

    def __init__(self, controller: SearchController, data_source: Any) -> None:
        self._controller = controller
        self._gym = data_source.evolving_gym_manager.gym
        self._archive = Archive(self._gym, controller.settings.seed, controller.task.language)
        self._seed_result = EvaluationResult("")
        probe = controller.spec.probe
        self._fixed_parents = {parent.id: parent.result for parent in probe.parents} if probe else {}
        self._parent_constructions: list[PackedData | None] = []  # of this step's parents
        self._artifacts: dict[str, dict[str, str]] = {}  # by program id
        self._samples: list[Sample] = []
        self._children: dict[int, Any] = {}  # upstream's programs of this step, by position
        self._install_hook()
        for stale_directory in controller.spec.upstream_directory.glob("saved-*"):
            shutil.rmtree(stale_directory)

    def _install_hook(self) -> None:
        """Audited as "Hook" (score): the patches call TTME, and slime and the gym use TTME's event loop and executor.

        slime's custom generate function sends each prompt to the run's model, and a prompt that exceeds the context
        fails its candidate. The gym's prompt log is disabled, because the run's store records the prompts as sent.
        """
        replace_attribute(sglang_rollout, "ttme_hook", self)
        replace_attribute(async_utils, "async_loop", self._controller.event_loop)
        replace_attribute(self._gym.evaluator, "evaluate_program", self._evaluate_for_gym)
        replace_attribute(self._gym, "log_prompts", False)

    async def start_search(self, first_step: int | None = None) -> int:
        controller = self._controller
        if controller.evaluator:
            await self._configure_user_task(controller.evaluator)
        else:
            self._evaluator = PaperEvaluator(controller.spec)
            if initial_solution := controller.spec.initial_solution:
                self._gym.initial_program_code = initial_solution.code or START_FROM_PROGRAM
        statement, build_script = self._list_statements()[0], self._evaluator.build_standalone_script
        step_index, checkpoint = await controller.resume_search(statement, build_script, first_step)
        if checkpoint:
            await controller.async_store.run_transaction(lambda store: self._restore_checkpoint(store, checkpoint))
        else:
            await self._initialize_gym()
        if self._fixed_parents:
            self._archive.set_fixed_parents([self._build_fixed_program(*item) for item in self._fixed_parents.items()])
        return step_index

    async def _configure_user_task(self, evaluator: UserEvaluator) -> None:
        """Audited as "Own tasks" (prompt): a prompt shows its parent's output, error and feedback as artifacts."""
        config = self._gym.config
        self._seed_result = seed = await self._controller.evaluate_user_seed()
        if len(seed.code) > config.max_code_length:
            raise UsageError(f"ThetaEvolve takes programs of up to {config.max_code_length:,} characters.")
        self._evaluator = UserTaskEvaluator(evaluator, seed, self._controller.task.maximize)
        self._gym.initial_program_code = seed.code
        config.prompt.system_message_list = [{"message": evaluator.build_statement(seed), "weight": 1.0}]
        replace_attribute(self._gym.database, "get_artifacts", lambda key: self._artifacts.get(get_origin_id(key), {}))
        self._record_artifacts(SEED_ID, seed)

    def _record_artifacts(self, program_id: str, result: EvaluationResult | None) -> None:
        if result and self._controller.evaluator:
            error = f"{result.error}\n{result.detail}".strip()
            texts = {"output": result.output[-500:], "error": error, "evaluation": result.assessment}
            self._artifacts[program_id] = {key: text for key, text in texts.items() if text}

    def _restore_checkpoint(self, store: Store, checkpoint: dict[str, Any]) -> None:
        self._archive.restore_checkpoint(store, checkpoint)
        if isinstance(self._evaluator, PaperEvaluator):
            self._seed_result = EvaluationResult("", store.metadata.seed_score)
            return
        self._evaluator.migrate_metrics(self._gym.database.programs.values())
        for program_id in set(map(get_origin_id, self._gym.database.programs)) - {SEED_ID}:
            self._record_artifacts(program_id, load_result(store, program_id))

    async def _initialize_gym(self) -> None:
        controller = self._controller
        _current_evaluation.set(evaluation := _EvaluationContext(SEED_STEP, SEED_ID))
        await self._gym.initialize()
        if evaluation.error:
            raise evaluation.error
        assert evaluation.result
        self._seed_result = seed = evaluation.result
        if seed.error and controller.spec.initial_solution:
            await controller.delete_seed_replays()
            raise UsageError(f"{controller.settings.start_from} fails in the sandbox. {seed.error}")
        if seed.error:
            logger.warning(f"upstream's seed program failed. {seed.error}.")
        await controller.record_seeds({SEED_ID: seed})

    def _build_fixed_program(self, program_id: str, result: EvaluationResult) -> Program:
        self._record_artifacts(program_id, result)
        metrics = isinstance(self._evaluator, PaperEvaluator) and dict(result.metrics)  # empty in older stores
        return Program(id=program_id, code=result.code, metrics=metrics or self._evaluator.build_metrics(result, {}))

    def _list_statements(self) -> list[str]:
        """List the task statements from which the gym samples one for each parent, most probable first."""
        entries = sorted(self._gym.config.prompt.system_message_list, key=lambda entry: -entry["weight"])
        return [entry["message"].strip() for entry in entries]

    def _find_statement(self, sample: Sample) -> str:
        prompt = sample.metadata["messages"][-1]["content"]
        return next((statement for statement in self._list_statements() if statement in prompt), "")

    async def before_step(self, step_index: int, groups: Sequence[Sequence[Sample]]) -> None:
        await self.record_training()
        self._samples = [sample for group in groups for sample in group]
        for position, sample in enumerate(self._samples):
            sample.metadata["position"] = position
        programs = [group[0].metadata["parent_program"] for group in groups]
        statements = [self._find_statement(group[0]) for group in groups]

        def load_parent_results(store: Store) -> list[EvaluationResult]:
            cached = {SEED_ID: self._seed_result, **self._fixed_parents}
            parent_ids = [get_origin_id(program.id) for program in programs]
            return [cached.get(key) or load_result(store, key) or EvaluationResult("") for key in parent_ids]

        results = await self._controller.async_store.run_transaction(load_parent_results)
        self._parent_constructions = [result.construction for result in results]
        parents = [
            Parent(get_origin_id(program.id), program.code, result.score, statement=statement)
            for program, statement, result in zip(programs, statements, results, strict=True)
        ]
        await self._controller.begin_step(step_index, parents)

    async def generate_sample(self, sample: Sample) -> Sample:
        controller = self._controller
        step, position = controller.step, sample.metadata["position"]
        *system, user = sample.metadata["messages"]
        messages = [*system, user | {"content": user["content"] + await step.get_brief(position)}]
        pattern = build_diff_pattern(step.get_parent(position).code) if controller.settings.constrain else ""
        reply = await step.generate_reply(position, messages, pattern, controller.llm_client.generate_reply)
        sample.response = reply.text if reply else ""
        sample.status = Sample.Status.COMPLETED if reply and reply.is_finished else Sample.Status.TRUNCATED
        sample.remove_sample = reply is None
        if template := controller.spec.chat_template:
            stop_tokens = template.stop_tokens  # slime needs tokens even for a sample that is excluded from the loss
            sampled = (reply and reply.sequence) or SampledSequence(stop_tokens[:1], stop_tokens[:1], [0.0])
            sample.prompt = template.decode_prompt(tuple(sampled.prompt))
            sample.tokens = [*sampled.prompt, *sampled.tokens]
            sample.response_length = len(sampled.tokens)
            sample.rollout_log_probs = sampled.logprobs
            sample.loss_mask = sampled.mask if sampled.forced_range else None
        return sample

    async def compute_reward(self, args: Any, sample: Sample) -> dict[str, Any]:
        step, position = self._controller.step, sample.metadata["position"]
        parent_construction = self._parent_constructions[position // self._controller.settings.candidates]
        evaluation = _EvaluationContext(step.index, step.get_candidate_id(position), parent_construction)
        _current_evaluation.set(evaluation)
        response = sample.response
        reward: dict[str, Any] = await evolving_gym_rm(args, replace(sample, response=strip_trailing_text(response)))
        if evaluation.error:
            raise evaluation.error
        if child := self._archive.rename_child(reward.get("child_id"), evaluation.candidate_id):
            self._children[position] = child
            error = _DIFF_ERROR_MESSAGES.get(child.metrics["combined_score"], "")
            result = evaluation.result or EvaluationResult(child.code, error=error, detail=extract_last_diff(response))
        else:
            result = EvaluationResult("", error="The program is longer than the gym allows, or cannot be tokenized")
        step.report_result(position, result)
        self._record_artifacts(evaluation.candidate_id, step.results[position])
        return reward

    async def _evaluate_for_gym(self, code: str, program_id: str) -> dict[str, Any]:
        evaluation = _current_evaluation.get()
        try:
            evaluation.result = result = await self._evaluate_program(evaluation, code)
        except Exception as error:
            evaluation.error = error
            raise
        return result.gym_metrics

    async def _evaluate_program(self, evaluation: _EvaluationContext, code: str) -> GymResult:
        attempt = self._controller.replayer.create_attempt(evaluation.step, evaluation.candidate_id)
        is_seed, initial_solution = evaluation.candidate_id == SEED_ID, self._controller.spec.initial_solution
        if is_seed and self._controller.evaluator:
            metrics = self._evaluator.build_metrics(self._seed_result, {})
            return GymResult(**vars(self._seed_result), gym_metrics=metrics)
        if is_seed and initial_solution and initial_solution.construction:  # scored without running `code`
            return replace(await self._evaluator.evaluate_program(attempt, START_FROM_PROGRAM, None), code=code)
        return await self._evaluator.evaluate_program(attempt, code, evaluation.parent_construction)

    async def admit(self) -> None:
        """Add the step's children to the archive in a thread, as that takes seconds. Upstream's queue is then empty."""
        for position, result in (await self._controller.review_step()).items():
            child = self._children[position]
            child.metrics = self._evaluator.build_metrics(result, child.metrics)
            self._record_artifacts(child.id, result)
        await asyncio.to_thread(self._archive.admit_children)

    async def after_step(self) -> None:
        await self._controller.commit_step(self._archive.list_entries(), self._archive.build_checkpoint)

    async def record_training(self) -> None:
        """Record the RL update that slime ran after the previous rollout, if there was one."""
        if self._controller.settings.is_rl_arm and self._samples:
            # Before it trains, slime makes one forward pass for the old log-probabilities.
            lengths = [len(sample.tokens) for sample in self._samples]
            record = await self._controller.record_training(lengths, is_lora=False, pass_count=1)
            self._controller.report_training(record)
            self._samples = []


async def generate_sample(args: Any, sample: Sample, sampling_params: dict[str, Any]) -> Sample:
    return await sglang_rollout.ttme_hook.generate_sample(sample)


async def compute_reward(args: Any, sample: Sample) -> dict[str, Any]:
    return await sglang_rollout.ttme_hook.compute_reward(args, sample)
