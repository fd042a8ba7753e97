"""Estimates the cost of runs on this machine, or on one that the user describes."""

import json
import os
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import cache
from operator import attrgetter
from pathlib import Path
from typing import Any

from ttme.analysis.cost import estimate, throughput
from ttme.analysis.cost.estimate import CostEstimate
from ttme.analysis.cost.flops import Architecture
from ttme.analysis.cost.throughput import ThroughputProfile, UserTaskTexts
from ttme.config.defaults import is_small_model
from ttme.config.settings import Settings
from ttme.core.arms import ADAPTIVE_ARM, ARMS, RELEASE_ARM
from ttme.evaluation.loading import load_task
from ttme.exceptions import TtmeError
from ttme.inference.errors import redact_arguments
from ttme.inference.hub import fetch_model, read_config
from ttme.inference.placement import list_gpus
from ttme.runner.memory_requirements import get_memory_requirements
from ttme.runs.directory import open_store_if_started
from ttme.search.serving import select_serving_mode
from ttme.search.training_requirements import describe_trainer
from ttme.store import open_store
from ttme.tasks.task_directory import TaskDirectory
from ttme.training.resources import ModelShape
from ttme.utils import units
from ttme.utils.text import format_count


@dataclass(frozen=True)
class Assumptions:
    """User-supplied values that override the estimator's defaults."""

    reference_run: Path | None = None  # an earlier run on the same server
    tokens_per_second: float | None = None
    gpu_count: int | None = None  # of the target machine


@dataclass(frozen=True)
class PlannedRun:
    """One run's settings, its number of remaining steps, and their estimated cost."""

    settings: dict[str, Any]
    steps: int
    estimate: CostEstimate


@dataclass(frozen=True, kw_only=True)
class TrainingEstimate:
    """The totals over the runs that train. `memory_bytes` is the largest local trainer's peak."""

    backends: list[str]
    tokens: int
    seconds: float
    memory_bytes: int | None
    memory_device: str

    def format_summary(self) -> str:
        size = self.memory_bytes
        memory = f", in about {units.format_bytes(size)} of {self.memory_device} memory" if size else ""
        tokens = units.format_quantity(float(f"{self.tokens:.2g}"))
        return f"about {tokens} tokens and {units.format_duration(self.seconds)} of that time{memory}"


@dataclass(frozen=True, kw_only=True)
class DryRunReport:
    """The output of `--dry-run --json`."""

    folder: str
    runs: dict[str, PlannedRun]  # unfinished runs only
    seconds: float
    cores: int
    candidates: int
    tokens: int
    flops: float | None
    disk_bytes: float
    memory: str
    assumptions: list[str]
    problems: list[str]  # why this machine could not start it
    command: str = ""
    design: str = ""
    training: TrainingEstimate | None = None  # of the RL arms


def estimate_runs(
    output_directory: Path,
    runs: dict[Path, Settings],
    assumptions: Assumptions,
    get_parallelism: Callable[[str, bool], int] = lambda *_: 1,
    call_counts: dict[str, int] | None = None,
) -> DryRunReport:
    """Estimate the total cost of `runs`. The report's `problems` cover only disk space.

    `get_parallelism` takes the serving mode and `is_local_training`, and returns the maximum number of parallel runs.
    """
    cores = min([settings.cores or len(os.sched_getaffinity(0)) for settings in runs.values()], default=1)
    planned = {}
    costs_by_server = defaultdict(list)
    notes: list[str] = []
    for directory, settings in runs.items():
        profile, finished_count = _estimate_throughput(settings, directory, assumptions)
        step_count = max(settings.steps - finished_count, 1)
        record = settings.to_record() | {"steps": step_count}
        config = _load_model_config(settings.model, settings.revision, settings.api)
        cost = estimate.estimate_run_cost(record, config, profile, cores, call_counts)
        if shape := _find_local_shape(settings):
            cost = replace(cost, disk_bytes=cost.disk_bytes + shape.estimate_disk_bytes())
        planned[directory.name] = PlannedRun(json.loads(redact_arguments(settings.model_dump_json())), step_count, cost)
        costs_by_server[settings.model, _get_serving_mode(settings), settings.is_local_training].append(cost)
        notes += [*profile.assumptions, *_iter_caveats(settings)]
    estimates = [run.estimate for run in planned.values()]
    disk_bytes = sum(cost.disk_bytes for cost in estimates)
    flops = [cost.flops for cost in estimates]
    peak_memory = max(map(get_memory_requirements, runs.values()), key=attrgetter("typical_bytes"), default=None)
    return DryRunReport(
        folder=str(output_directory),
        runs=planned,
        seconds=sum(
            estimate.estimate_concurrent_seconds(costs, get_parallelism(serving, is_local_training), cores)
            for (_, serving, is_local_training), costs in costs_by_server.items()
        ),
        cores=cores,
        candidates=sum(cost.operations["generate"].calls for cost in estimates),
        tokens=sum(cost.tokens for cost in estimates),
        flops=None if None in flops else sum(filter(None, flops)),
        disk_bytes=disk_bytes,
        memory=peak_memory.format_summary() if peak_memory else "",
        assumptions=list(dict.fromkeys(notes))[:8],
        problems=_find_disk_shortfall(output_directory, disk_bytes),
        training=_estimate_training(list(runs.values()), estimates, assumptions),
    )


def _estimate_training(
    runs: list[Settings], estimates: list[CostEstimate], assumptions: Assumptions
) -> TrainingEstimate | None:
    if not (training_runs := [settings for settings in runs if settings.is_rl_arm]):
        return None
    on_gpu = bool(_count_gpus(assumptions))
    shapes = [(settings, shape) for settings in training_runs if (shape := _find_local_shape(settings))]
    backends = [describe_trainer(settings, assumptions.gpu_count) for settings in training_runs]
    return TrainingEstimate(
        backends=list(dict.fromkeys(backends)),
        tokens=sum(cost.operations["train"].prompt_tokens for cost in estimates if "train" in cost.operations),
        seconds=sum(cost.training_seconds for cost in estimates),
        memory_bytes=max((shape.estimate_memory_bytes(run.context, on_gpu) for run, shape in shapes), default=None),
        memory_device="GPU" if on_gpu else "host",
    )


def _find_local_shape(settings: Settings) -> ModelShape | None:
    """Return None unless the run trains locally, on a model that it supports."""
    if settings.is_local_training and (config := _load_model_config(settings.model, settings.revision, settings.api)):
        with suppress(TtmeError):  # the dry run's checks report this error
            return ModelShape.from_config(config, settings.context)
    return None


def _count_gpus(assumptions: Assumptions) -> int:
    return assumptions.gpu_count or len(list_gpus())


def _estimate_sampling_rate(settings: Settings, assumptions: Assumptions, weight_count: float) -> tuple[float, str]:
    """Return the tokens generated per second, and the basis of that rate. Count only declared or detected GPUs."""
    if assumptions.tokens_per_second:
        return assumptions.tokens_per_second, "as given"
    if settings.endpoint or settings.training.backend == "tinker":
        server_count = len(settings.endpoint) or 1
        basis = f"assumed for {format_count(server_count, 'server')}; see --tokens-per-second and --like"
        return server_count * throughput.GPU_TOKENS_PER_S, basis
    if gpu_count := _count_gpus(assumptions):
        gpu_count = 1 if _get_serving_mode(settings) == "embedded" else max(gpu_count - settings.is_local_training, 1)
        basis = f"an 8B model on {format_count(gpu_count, 'GPU')}; see --tokens-per-second and --like"
        return gpu_count * throughput.GPU_TOKENS_PER_S, basis
    basis = "on this machine's CPU; to plan for another machine, pass --gpus N"
    return throughput.CPU_TOKENS_PER_S * throughput.DEMO_WEIGHT_COUNT / weight_count, basis


def _build_default_throughput(settings: Settings, assumptions: Assumptions) -> ThroughputProfile:
    model = Architecture.from_config(_load_model_config(settings.model, settings.revision, settings.api))
    default_count = throughput.DEMO_WEIGHT_COUNT if is_small_model(settings.model) else throughput.PAPER_WEIGHT_COUNT
    weight_count = model.layer_weight_count + model.head_weight_count if model else default_count
    rate, basis = _estimate_sampling_rate(settings, assumptions, weight_count)
    record = settings.to_record()
    profile = ThroughputProfile.from_settings(record, rate, basis, _load_user_task_texts(settings))
    if not settings.is_rl_arm or settings.training.backend == "tinker":
        return profile
    length = sum(profile.tokens_per_call["generate"])
    flops_per_token = estimate.estimate_sample_flops(record, model, profile) / length if model else 6 * weight_count
    gpu_count = min(_count_gpus(assumptions), 1) if settings.is_local_training else _count_gpus(assumptions)
    cpu_flops_per_s = len(os.sched_getaffinity(0)) * throughput.CORE_TRAINING_FLOPS_PER_S
    flops_per_s = gpu_count * throughput.GPU_TRAINING_FLOPS_PER_S or cpu_flops_per_s
    return replace(profile, training_tokens_per_s=flops_per_s / flops_per_token)


def _get_serving_mode(settings: Settings) -> str:
    with suppress(TtmeError):
        return select_serving_mode(settings)
    return "endpoint"  # this machine has no way to serve it


def _estimate_throughput(
    settings: Settings, run_directory: Path, assumptions: Assumptions
) -> tuple[ThroughputProfile, int]:
    """Return the throughput profile and the finished step count. A reference run or those steps calibrate it."""
    profile = _build_default_throughput(settings, assumptions)
    rate = assumptions.tokens_per_second
    finished_count = 0
    if store := open_store_if_started(run_directory):
        with closing(store):
            finished_count = store.steps.finished_count
    if reference_run := assumptions.reference_run or (run_directory if finished_count and not rate else None):
        with open_store(reference_run) as store:
            profile = profile.calibrate_from_run(store, settings.budget)
        if rate:
            note = f"But the model gives {rate:,.0f} tokens a second."
            profile = replace(profile, tokens_per_s=rate, assumptions=[*profile.assumptions, note])
    return profile, finished_count


def _load_user_task_texts(settings: Settings) -> UserTaskTexts | None:
    if not (task := load_task(settings.task, settings.sandbox_runner).user_task):
        return None
    description = task.config.system_message if isinstance(task, TaskDirectory) else task.description
    return UserTaskTexts(description, task.seed_program)


def _iter_caveats(settings: Settings) -> Iterator[str]:
    if settings.training.backend == "tinker":
        rate = throughput.SERVER_TRAINING_TOKENS_PER_S
        yield f"A training server takes {rate:,} tokens a second, unless measured by --like."
    if settings.arm not in ARMS or settings.arm == RELEASE_ARM:
        yield "The calls of a method file, and the extra ones of ttme-release, are not counted."
    if settings.arm == ADAPTIVE_ARM:
        yield "The memory calls are counted as those of ttme, which makes more."
    if settings.ray and not settings.cores:
        yield "For a cluster, give its cores with --set cores=N."
    if settings.endpoint or settings.training.url:
        yield "The endpoint has not been contacted. `ttme doctor` does that."


@cache
def _load_model_config(model: str, revision: str | None, api: str) -> dict[str, Any] | None:
    with suppress(TtmeError):  # the dry run's checks report this error
        return None if api == "chat" else read_config(fetch_model(model, revision))
    return None


def _find_disk_shortfall(directory: Path, required_bytes: float) -> list[str]:
    existing = next(path for path in (directory.absolute(), *directory.absolute().parents) if path.exists())
    return [f"{existing} has too little free space."] if shutil.disk_usage(existing).free < required_bytes else []
