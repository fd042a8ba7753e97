"""Runs the RL arms: upstream's train.py, on a private Ray instance that exits with it."""

import os
import re
import shlex
import shutil
import site
import sys
import time
from collections.abc import Mapping
from importlib.machinery import PathFinder
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Any

from ttme.config.settings import Settings
from ttme.exceptions import TtmeError
from ttme.frameworks.thetaevolve.arguments import build_rollout_arguments
from ttme.frameworks.thetaevolve.tasks import get_gym_files, write_gym_files
from ttme.inference.hub import fetch_model
from ttme.inference.placement import list_gpus
from ttme.runs.spec import UPSTREAM_DIRECTORY, RunSpec
from ttme.store import open_store
from ttme.utils.log import logger
from ttme.utils.processes import supervise_process

REQUIRED_GPU_COUNT = 8
RUN_DIRECTORY_VARIABLE = "TTME_TRAINING_RUN"
_REQUIRED_PACKAGES = ("megatron", "sglang", "transformer_engine")
# Megatron rejects a checkpoint with another schedule length, which has no effect on upstream's constant learning rate.
_OVERRIDE_SCHEDULER_FLAG = "--override-opt_param-scheduler"
_MODEL = "DeepSeek-R1-0528-Qwen3-8B"
# Upstream's scripts are read for their settings, and never run: they kill processes by name.
_SCRIPT_VARIABLES = {
    "scripts/models/qwen3-8B.sh": ("MODEL_ARGS",),
    f"scripts_evolve/{_MODEL}/general.sh": ("OPTIMIZER_ARGS", "GRPO_ARGS", "PERF_ARGS", "SGLANG_ARGS", "MISC_ARGS"),
}


def list_missing_requirements(settings: Settings) -> list[str]:
    paths = [settings.megatron] if settings.megatron else []
    missing = []
    if packages := [name for name in _REQUIRED_PACKAGES if not (find_spec(name) or PathFinder.find_spec(name, paths))]:
        missing.append(
            f"slime's training packages ({', '.join(packages)}): install TTME in slime's GPU environment, "
            "and pass the Megatron-LM directory with --set megatron=DIR"
        )
    if (gpu_count := len(list_gpus())) < REQUIRED_GPU_COUNT:
        missing.append(f"{REQUIRED_GPU_COUNT} GPUs, of which this machine has {gpu_count}")
    if "Qwen3-8B" not in settings.model:
        missing.append(f"--model to be {_MODEL} or a Qwen3-8B, the architecture in upstream's Megatron settings")
    return missing


def _read_upstream_flags(checkout: Path, seed: int) -> dict[str, list[str]]:
    flags = {}
    for script, names in _SCRIPT_VARIABLES.items():
        text = (checkout / script).read_text()
        text = re.sub(r"\$\{\w+:-(\w+)\}", r"\1", text).replace("${SEED}", str(seed))
        text = re.sub(r"\$\(seq (\d+) (\d+) (\d+)\)", _expand_seq, text).replace("${DEBUG_ROLLOUT_ONLY}", "")
        for name in names:
            flags[name] = shlex.split(text.split(f"{name}=(", 1)[1].split("\n)", 1)[0], comments=True)
    return flags


def _expand_seq(match: re.Match[str]) -> str:
    first, stride, last = map(int, match.groups())
    return " ".join(map(str, range(first, last + 1, stride)))


def _format_flags(values: Mapping[str, Any]) -> list[str]:
    flags = []
    for name, value in values.items():
        if value is not None:
            flags += ["--" + name.replace("_", "-"), *([] if value is True else [str(value)])]
    return flags


def build_commands(settings: Settings, run_directory: Path, checkout: Path) -> tuple[list[str], list[str]]:
    """Return the commands that convert the weights to Megatron's format and that train. Later flags take precedence."""
    directory = run_directory / UPSTREAM_DIRECTORY
    upstream_flags = _read_upstream_flags(checkout, settings.seed)
    model, converted = directory / "model", directory / "converted"
    overrides = build_rollout_arguments(settings, get_gym_files(settings.task, checkout, directory), model) | {
        "data_source_path": "ttme.frameworks.thetaevolve.rollout_worker.TrainingSource",
        "disable_rollout_global_dataset": True,
        "actor_num_nodes": 1,
        "actor_num_gpus_per_node": REQUIRED_GPU_COUNT,
        "colocate": True,
        "ref_load": converted,
        "load": directory / "weights",
        "save": directory / "weights",
        "save_interval": 5,
        "partial_rollout": True,
        "num_steps_per_rollout": 1,
        "balance_data": True,
        "lr": settings.training.learning_rate,
        "use_wandb": bool(settings.wandb_project) or None,
        "wandb_project": settings.wandb_project,
        "wandb_group": settings.wandb_project and run_directory.name,
    }
    convert = [sys.executable, str(checkout / "tools" / "convert_hf_to_torch_dist.py"), *upstream_flags["MODEL_ARGS"]]
    convert += _format_flags({"hf_checkpoint": model, "save": converted})
    train = [sys.executable, "-m", "ttme.frameworks.thetaevolve.ray_driver", str(checkout / "train.py")]
    train += [*chain.from_iterable(upstream_flags.values()), *_format_flags(overrides), _OVERRIDE_SCHEDULER_FLAG]
    return convert, train


def _build_environment(spec: RunSpec) -> dict[str, str]:
    home = spec.upstream_directory / "home"
    home.mkdir(exist_ok=True)
    # Without this file in HOME, a Ray head node queries cloud metadata addresses to detect its provider.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    paths = [os.environ.get("PYTHONPATH"), spec.checkout, spec.checkout / "openevolve_adapted", spec.settings.megatron]
    # These paths default to locations in HOME, which is overridden below.
    credentials = {"RAY_AUTH_TOKEN_PATH": ".ray/auth_token", "NETRC": ".netrc", "WANDB_CONFIG_DIR": ".config/wandb"}
    defaults = {name: Path.home() / path for name, path in credentials.items() if name not in os.environ}
    return {name: str(path) for name, path in defaults.items() if path.exists()} | {
        RUN_DIRECTORY_VARIABLE: str(spec.run_directory),
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),
        "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
        "PYTHONPYCACHEPREFIX": str(spec.upstream_directory / "bytecode"),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray on loopback
        "SLIME_HOST_IP": "127.0.0.1",
        "MASTER_ADDR": "127.0.0.1",
        "CUDA_DEVICE_MAX_CONNECTIONS": "1",
    }


def delete_old_checkpoints(weights_directory: Path) -> None:
    """Delete checkpoints (over 100 GB each) before the latest, which Megatron records only once it is complete."""
    marker = weights_directory / "latest_checkpointed_iteration.txt"
    if marker.is_file() and (latest := marker.read_text().strip()).isdecimal():
        for checkpoint in weights_directory.glob("iter_" + "[0-9]" * 7):
            if int(checkpoint.name.removeprefix("iter_")) < int(latest):
                shutil.rmtree(checkpoint)


def run_training(spec: RunSpec) -> None:
    settings, directory = spec.settings, spec.upstream_directory
    log_path, progress_path = directory / "training.log", directory / "progress.log"
    write_gym_files(spec)
    (directory / "model").unlink(missing_ok=True)
    (directory / "model").symlink_to(fetch_model(settings.model, settings.revision, include_weights=True))
    (directory / "settings.json").write_text(settings.model_dump_json())
    progress_path.write_text("")
    convert, train = build_commands(settings, spec.run_directory, spec.checkout)
    is_converted = (directory / "converted" / "latest_checkpointed_iteration.txt").exists()
    logger.info(f"Training in slime. Its log is {log_path}.")
    for command in [train] if is_converted else [convert, train]:
        environment = _build_environment(spec)
        with supervise_process(command, log_path, environment, directory) as process, progress_path.open() as progress:
            while True:
                exit_code = process.poll()
                for line in progress.readlines():
                    logger.info(line.rstrip())
                if exit_code is not None:
                    break
                time.sleep(0.5)
        with open_store(spec.run_directory) as store:
            if store.metadata.stopped:  # a stopping rule exits slime's loop with an exception
                return
        if exit_code:
            tail = "\n".join(log_path.read_text(errors="replace").splitlines()[-15:])
            raise TtmeError(f"slime stopped with exit code {exit_code}. The end of {log_path}:\n{tail}")
