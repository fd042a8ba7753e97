"""Builds slime's arguments. Its parser imports SGLang, so the frozen arms construct the namespace directly."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from ttme.config.settings import Settings
from ttme.frameworks.thetaevolve.tasks import GymFiles

_HOOK_MODULE = "ttme.frameworks.thetaevolve.hook"


def build_rollout_arguments(settings: Settings, files: GymFiles, model_directory: Path) -> dict[str, Any]:
    """Return the arguments that every arm passes, keyed by slime's names."""
    return {
        "hf_checkpoint": str(model_directory),
        "evolving_gym": True,
        "evolving_gym_initial_program": str(files.program),
        "evolving_gym_evaluator_file": str(files.evaluator),
        "evolving_gym_config_path": str(files.config),
        "evolving_gym_max_concurrent_evals": settings.parents * settings.candidates,  # TTME's executor queues them
        "evolving_gym_lazy_output_penalty_level": 1,
        "evolving_gym_reward_process_type": settings.training.reward,
        "evolving_gym_seed": settings.seed,
        "apply_chat_template": True,
        "rm_type": "evolving-gym",
        "reward_key": "reward",
        "custom_generate_function_path": f"{_HOOK_MODULE}.generate_sample",
        "custom_rm_path": f"{_HOOK_MODULE}.compute_reward",
        "num_rollout": settings.steps,
        "rollout_batch_size": settings.parents,
        "over_sampling_batch_size": settings.parents,
        "n_samples_per_prompt": settings.candidates,
        "rollout_temperature": settings.temperature,
        "rollout_max_response_len": settings.reply_tokens or settings.context,
        # The RL arms use the limit in upstream's script. A frozen arm's server queues requests itself.
        "sglang_server_concurrency": None if settings.is_rl_arm else settings.parents * settings.candidates,
    }


def build_frozen_namespace(arguments: dict[str, Any]) -> Namespace:
    disabled = (
        "rollout_global_dataset partial_rollout group_rm load buffer_filter_path dynamic_sampling_filter_path "
        "rollout_sample_filter_path rollout_all_samples_process_path rollout_stop rollout_stop_token_ids "
        "rollout_skip_special_tokens sglang_dp_size"
    )
    fixed = {"rollout_top_p": 1.0, "rollout_top_k": -1, "rollout_num_gpus": 1, "rollout_num_gpus_per_engine": 1}
    return Namespace(**dict.fromkeys(disabled.split()), **fixed, **arguments)
