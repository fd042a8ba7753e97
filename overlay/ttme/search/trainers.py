"""Opens the `Trainer` that an RL arm's settings select."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ttme.config.settings import Settings
from ttme.exceptions import TtmeError
from ttme.inference.constraints import RegexConstraints
from ttme.inference.hub import fetch_model
from ttme.inference.types import Prompt, Request
from ttme.runs.spec import RunSpec
from ttme.search import training_requirements
from ttme.search.event_loop import EventLoopThread
from ttme.search.serving import get_expected_model, select_serving_mode, start_vllm
from ttme.search.training_requirements import TrainerPlacement, get_trainer_placement, load_model_shape
from ttme.training.credentials import TinkerConnection
from ttme.training.types import LORA_RANK, Trainer
from ttme.utils.log import logger
from ttme.utils.units import format_bytes

PROBE_TOKEN_COUNT = 32
_PROBE_MESSAGES = [{"role": "user", "content": "Write a story about a mathematician."}]


@contextmanager
def open_trainer(spec: RunSpec, event_loop: EventLoopThread) -> Iterator[Trainer]:
    settings = spec.settings
    logger.info(f"Training back end: {training_requirements.describe_trainer(settings)}.")
    is_local = settings.is_local_training
    with _open_local_trainer(spec, event_loop) if is_local else open_tinker_trainer(settings, event_loop) as trainer:
        yield trainer


@contextmanager
def open_tinker_trainer(settings: Settings, event_loop: EventLoopThread) -> Iterator[Trainer]:
    from ttme.training.remote import TinkerTrainer
    from ttme.training.server_monitor import ServerMonitor

    connection = TinkerConnection.from_url(settings.training.url)
    monitor = ServerMonitor(connection, settings.outage_seconds, settings.silence_seconds)
    trainer = TinkerTrainer(
        connection, monitor, model=settings.model, context_window=settings.context, seed=settings.seed
    )
    try:
        event_loop.run(trainer.connect_to_server())
        yield trainer
    finally:
        event_loop.cancel_tasks(trainer.close())


@contextmanager
def _open_local_trainer(spec: RunSpec, event_loop: EventLoopThread) -> Iterator[Trainer]:
    from ttme.inference.embedded import EmbeddedModel, load_model
    from ttme.training.checkpoints import CheckpointDirectory
    from ttme.training.local import LocalTrainer, VllmTrainer
    from ttme.training.policy import LoraPolicy

    settings, template = spec.settings, spec.chat_template
    assert template
    is_embedded = select_serving_mode(settings) == "embedded"
    placement = get_trainer_placement(settings)
    _check_free_gpu_memory(settings, placement)
    logger.info(f"Loading {settings.model} in this process.")
    base_model = load_model(fetch_model(settings.model, settings.revision, include_weights=True), placement.device)
    policy = LoraPolicy(
        base_model,
        context_window=settings.context,
        temperature=settings.temperature,
        seed=settings.seed,
        constraints=RegexConstraints(template, base_model.config.vocab_size, should_force_tokens=is_embedded),
    )
    if not placement.is_shared:
        policy.move_to_device(placement.device)
    checkpoints = CheckpointDirectory(spec.run_directory, policy, settings.model, settings.revision)
    if is_embedded:
        embedded_model = EmbeddedModel(base_model, template)
        try:
            yield LocalTrainer(policy, embedded_model, checkpoints)
        finally:
            event_loop.cancel_tasks(embedded_model.close())
        return
    with _open_adapter_endpoint(spec, placement, event_loop) as endpoint:
        shared_device = placement.device if placement.is_shared else None
        probe_prompt = template.encode_text(template.render_prompt(Prompt(_PROBE_MESSAGES, None)))
        probe_request = Request(probe_prompt, PROBE_TOKEN_COUNT, temperature=1.0, seed=0, stop_tokens=[])
        yield VllmTrainer(policy, endpoint, checkpoints, probe_request, shared_device)


@contextmanager
def _open_adapter_endpoint(spec: RunSpec, placement: TrainerPlacement, event_loop: EventLoopThread) -> Iterator[Any]:
    from ttme.inference import vllm_adapters

    settings = spec.settings
    assert spec.chat_template
    target_modules = load_model_shape(settings).target_modules
    flags = vllm_adapters.get_adapter_flags(LORA_RANK, target_modules)
    environment = dict(vllm_adapters.ADAPTER_ENVIRONMENT)
    if placement.is_shared:
        flags.append("--enable-sleep-mode")
        environment["VLLM_SERVER_DEV_MODE"] = "1"  # adds the routes /sleep and /wake_up
    with ExitStack() as stack:
        urls = settings.endpoint or stack.enter_context(
            start_vllm(settings, spec.run_directory, gpus=placement.sampler_gpus, flags=flags, environment=environment)
        )
        expected_model = get_expected_model(settings, spec.chat_template)
        endpoint = vllm_adapters.AdapterEndpoint(
            [vllm_adapters.AdapterReplica(url, expected_model, settings.silence_seconds) for url in urls],
            vllm_adapters.format_adapter_flags(LORA_RANK, target_modules),
            outage_seconds=settings.outage_seconds,
            concurrency=settings.concurrency,
        )
        stack.callback(event_loop.cancel_tasks, endpoint.close())
        event_loop.run(endpoint.check_replicas())
        yield endpoint


def _check_free_gpu_memory(settings: Settings, placement: TrainerPlacement) -> None:
    import torch

    if not placement.gpu:
        return
    if not torch.cuda.is_available():
        raise TtmeError(
            f"This machine has a GPU, and PyTorch {torch.__version__} cannot use it. Install a CUDA build of PyTorch, "
            'or set CUDA_VISIBLE_DEVICES="" to train on the CPU.'
        )
    required_bytes = load_model_shape(settings).estimate_memory_bytes(settings.context, is_on_gpu=True)
    if (free_bytes := torch.cuda.mem_get_info(placement.device)[0]) < required_bytes:
        raise TtmeError(
            f"Training needs {format_bytes(required_bytes)} on GPU {placement.gpu.id}, where {format_bytes(free_bytes)}"
            " is free. Stop the other processes on it, or choose another GPU with CUDA_VISIBLE_DEVICES."
        )
