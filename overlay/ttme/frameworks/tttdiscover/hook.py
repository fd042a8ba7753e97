"""The hook that patches/tttdiscover calls."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from ttt_discover import DiscoverConfig
from ttt_discover.rl import train
from ttt_discover.tinker_utils import dataset_builder, misc_utils
from ttt_discover.tinker_utils import sampler as sampler_module
from ttt_discover.tinker_utils.completers import TokensWithLogprobs

from ttme.core.packed import PackedData
from ttme.exceptions import UsageError
from ttme.frameworks.substitution import replace_attribute
from ttme.frameworks.tttdiscover import checkpoint_index, evaluators, sampling
from ttme.frameworks.tttdiscover.archive import ArchiveSampler, load_checkpoint
from ttme.frameworks.tttdiscover.candidate import CandidateMixin, current_candidate, make_candidates
from ttme.frameworks.tttdiscover.constructions import CompactConstruction
from ttme.frameworks.tttdiscover.paper_evaluators import create_paper_evaluator
from ttme.frameworks.tttdiscover.sdk_replacements import NullTrainer
from ttme.methods.types import Parent
from ttme.runs.lineage import FixedParent
from ttme.search.controller import SEED_STEP, SearchController
from ttme.search.early_stopping import StopSearch
from ttme.store import Store, TrainingRecord
from ttme.training.logprob_gap import SamplerMismatchError
from ttme.utils.files import sync_to_disk

if TYPE_CHECKING:
    from ttme.training.service import TrainingService, UpdateResult


class Hook:
    """Connects upstream's training loop to a `SearchController`."""

    _evaluator: evaluators.TaskEvaluator
    _sampler: ArchiveSampler

    def __init__(self, controller: SearchController) -> None:
        self._controller = controller
        self._service: TrainingService | None = None
        self.trains = controller.trainer is not None
        self._model_sampler = sampling.create_model_sampler(controller.settings, controller.llm_client)
        self.logs_to_wandb = self.trains and bool(controller.settings.wandb_project)
        self._checkpoint: dict[str, Any] | None = None
        self._candidates: list[Any] = []

    @property
    def sdk(self) -> "TrainingService | NullTrainer":
        return self._service or NullTrainer(self._model_sampler.tokenizer)

    async def run_search(self) -> None:
        """Run upstream's `train.main` with the configuration of its `discover()`, which itself rejects Qwen3."""
        controller, settings = self._controller, self._controller.settings
        defaults = DiscoverConfig()
        self._evaluator = await self._create_evaluator()
        if trainer := controller.trainer:
            from ttme.training.service import TrainingService  # imports Tinker's SDK

            updates = await controller.async_store.run_transaction(lambda store: store.steps.list_training_records())
            initial_gap = next((update.metrics.logprob_gap for update in updates if update.metrics), None)
            pattern = self._evaluator.reply_pattern if settings.constrain else None
            self._service = TrainingService(trainer, pattern, initial_gap, self._record_update)
        shared_config = {
            "env_type": type("Environment", (CandidateMixin, self._evaluator.environment_class), {}),
            "problem_type": controller.task.name,
            "log_path": str(controller.spec.upstream_directory),
        }
        dataset = dataset_builder.DatasetConfig(
            **shared_config,
            batch_size=settings.parents,
            group_size=settings.candidates,
            model_name_for_tokenizer=settings.model,
            renderer_name="",
        )
        template = controller.spec.chat_template
        config = train.Config(
            **shared_config,
            dataset_builder=dataset_builder.get_single_problem_dataset_builder(dataset),
            model_name=settings.model,
            local_model_path=str(template.directory) if template and self.trains else None,
            num_epochs=settings.steps,
            temperature=settings.temperature,
            learning_rate=settings.training.learning_rate or defaults.learning_rate,
            lora_rank=defaults.lora_rank,
            kl_penalty_coef=defaults.kl_penalty_coef,
            save_every=(trainer.checkpoint_interval or defaults.save_every) if trainer else 0,
            remove_constant_reward_groups=True,
            wandb_project=settings.wandb_project if self.trains else None,
            wandb_name=controller.spec.run_directory.name,
        )
        self._install_hook()
        try:
            with suppress(StopSearch):
                await train.main(config)
        except SamplerMismatchError as error:
            await controller.discard_step()
            raise SamplerMismatchError(f"{error} A resume samples step {controller.step.index} again.") from None
        await self._delete_old_checkpoints()
        await controller.finish_search()

    async def _create_evaluator(self) -> evaluators.TaskEvaluator:
        controller = self._controller
        if controller.evaluator:
            seed_result = await controller.evaluate_user_seed()
            task = controller.task
            return evaluators.UserTaskEvaluator(controller.evaluator, seed_result, task.maximize, task.language.name)
        evaluator = create_paper_evaluator(controller.spec)
        if solution := controller.spec.initial_solution:
            try:
                await evaluator.set_initial_solution(solution, controller.replayer.create_attempt(SEED_STEP, "seed-0"))
            except UsageError:
                await controller.delete_seed_replays()
                raise
        return evaluator

    def _install_hook(self) -> None:
        """Audited as "Hook" (prompt): the patches call TTME, which supplies the sampler, renderer and tokenizer."""
        replace_attribute(train, "ttme_hook", self)
        replace_attribute(sampler_module, "PUCTSampler", self._make_sampler)
        replace_attribute(dataset_builder.renderers, "get_renderer", lambda *_, **__: self._model_sampler.renderer)
        replace_attribute(dataset_builder, "get_tokenizer", lambda _: self._model_sampler.tokenizer)
        replace_attribute(misc_utils, "get_tokenizer", lambda _: self._model_sampler.tokenizer)

    def _make_sampler(self, **arguments: Any) -> ArchiveSampler:
        self._sampler = ArchiveSampler(self._controller.settings.seed, self._checkpoint, **arguments)
        self._sampler.has_initial_solution = bool(self._controller.spec.initial_solution)
        if probe := self._controller.spec.probe:
            self._sampler.fixed_parents = list(map(self._build_fixed_state, probe.parents))
        return self._sampler

    def _build_fixed_state(self, parent: FixedParent) -> Any:
        state = self._evaluator.build_state(parent.result)
        state.id = parent.id
        state.parent_values = [] if parent.parent_score is None else [self._evaluator.orient_score(parent.parent_score)]
        return state

    def _load_construction(self, store: Store, state: Any) -> PackedData | None:
        if isinstance(state.construction, CompactConstruction):
            return store.blobs.get_packed(state.construction.blob)
        return self._evaluator.pack_construction(state.construction) if state.construction else None

    async def first_step(self, saved_weights_step: int) -> int:
        controller, evaluator = self._controller, self._evaluator
        step_index, checkpoint = await controller.resume_search(
            evaluator.statement, evaluator.build_standalone_script, saved_weights_step if self.trains else None
        )
        if checkpoint:
            load_states = partial(load_checkpoint, checkpoint=checkpoint)
            self._checkpoint = await controller.async_store.run_transaction(load_states)
        return step_index

    async def before_step(self, step_index: int, builders: Sequence[Any], sampling_client: Any) -> list[Any]:
        if self._service:
            self._service.begin_step()
        controller, evaluator = self._controller, self._evaluator
        create_group = partial(make_candidates, controller=controller, evaluator=evaluator)
        groups = [create_group(builder, index) for index, builder in enumerate(builders)]
        self._candidates = [candidate for group in groups for candidate in group]
        states = [group[0].initial_state for group in groups]
        constructions = await controller.async_store.run_transaction(
            lambda store: [self._load_construction(store, state) for state in states]
        )
        for candidate in self._candidates:
            candidate.parent_construction = constructions[candidate.position // controller.settings.candidates]
        parents = [
            Parent(state.id, evaluators.strip_code_fence(state.code), evaluator.orient_score(float(state.value)))
            for state in states
        ]
        if step_index == 0:
            await controller.record_seeds({state.id: evaluator.get_seed_result(state) for state in states})
        paper_constructions = [] if controller.evaluator else list(filter(None, constructions))
        await controller.begin_step(step_index, parents, paper_constructions)
        pairs = zip(builders, groups, strict=True)
        return [replace(builder, env_thunk=iter(group).__next__) for builder, group in pairs]

    def completer(self, upstream_completer: Any) -> Any:
        async def complete_prompt(observation: Any, stop: Any) -> TokensWithLogprobs:
            candidate = current_candidate.get()
            sample_reply = partial(self._model_sampler.generate_reply, upstream_completer, observation)
            pattern = self._evaluator.reply_pattern
            reply = await self._controller.step.generate_reply(candidate.position, [], pattern, sample_reply)
            candidate.answer = reply.answer if reply else ""
            action = self._model_sampler.build_action(reply)
            if self._service:
                self._service.add_rollout(observation.to_ints(), action.tokens, action.mask)
            return action

        return complete_prompt

    async def admit(self) -> None:
        """Audited as "Admission" (score): children enter the PUCT sampler in candidate order, not completion order.

        If exact verification contradicts a score, the sampler gets the exact score or a failure.
        """
        for position, result in (await self._controller.review_step()).items():
            value = None if result.score is None else self._evaluator.orient_score(result.score)
            self._candidates[position].sampler.override_value(value)

        def apply_updates() -> None:
            for candidate in self._candidates:
                candidate.sampler.apply_update(self._sampler, candidate.initial_state)

        await asyncio.to_thread(apply_updates)

    async def after_step(self) -> None:
        await self._controller.commit_step(self._sampler.list_entries(), self._sampler.build_checkpoint)

    async def after_training(self, step_index: int, groups: Sequence[Any], sampling_client: Any) -> None:
        assert self._service
        await self._delete_old_checkpoints()
        if update := self._service.last_update:  # record it again, to include saving and publishing in its duration
            self._controller.report_training(await self._record_update(update))

    async def _record_update(self, update: "UpdateResult") -> TrainingRecord:
        lengths = update.sequence_lengths
        return await self._controller.record_training(lengths, is_lora=True, pass_count=1, metrics=update.metrics)

    async def _delete_old_checkpoints(self) -> None:
        index_path = self._controller.spec.upstream_directory / checkpoint_index.FILE_NAME
        if self._controller.trainer and index_path.exists():
            sync_to_disk(index_path)
            await self._controller.trainer.delete_old_checkpoints()
