"""Selects, checks and opens the model and the executor that a run's settings specify."""

import json
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ttme.config.defaults import PAPER_MODELS, is_small_model
from ttme.config.settings import Settings
from ttme.exceptions import TtmeError, UsageError
from ttme.execution.types import Executor
from ttme.inference import managed_vllm, placement
from ttme.inference.endpoint import Endpoint
from ttme.inference.hub import fetch_model
from ttme.inference.template import ChatTemplate
from ttme.inference.token_client import TokenClient
from ttme.inference.types import LLMClient, TokenModel
from ttme.search.event_loop import EventLoopThread
from ttme.utils.installation import format_install_command
from ttme.utils.log import logger
from ttme.utils.text import format_count

if TYPE_CHECKING:
    from ttme.inference.vllm import ExpectedModel

MAX_CPU_CANDIDATES = 2000


@dataclass(frozen=True)
class ModelSession:
    """A ready model client, and the server metadata to store in the launch record."""

    llm_client: LLMClient
    metadata: dict[str, Any] = field(default_factory=dict)


def select_serving_mode(settings: Settings) -> str:
    """Return "endpoint", "chat", "managed", "embedded", or the name of a trainer that has its own sampler."""
    if settings.is_rl_arm and not settings.is_local_training:
        return settings.framework_defaults.trainer
    if settings.api == "chat":
        if not settings.endpoint:
            raise UsageError("--api chat needs --endpoint URL, such as http://localhost:11434 for Ollama.")
        return "chat"
    if settings.endpoint:
        return "endpoint"
    candidate_count = settings.steps * settings.parents * settings.candidates
    needs_gpu = candidate_count > MAX_CPU_CANDIDATES or settings.model in PAPER_MODELS
    mode = settings.serving
    if mode == "embedded" or (mode == "auto" and is_small_model(settings.model) and not needs_gpu):
        return "embedded"
    if mode == "managed" or placement.list_gpus():
        if not managed_vllm.find_vllm():
            raise UsageError(
                "vLLM is not installed. Pass --endpoint URL, load the model in this process with "
                f"--set serving=embedded, or run: {format_install_command('vllm')}"
            )
        return "managed"
    if needs_gpu:
        raise UsageError(
            f"{candidate_count:,} candidates from {settings.model} need a GPU, and this machine has none. You can:\n"
            "  - pass --endpoint URL, for a vLLM server elsewhere, with --api chat for any other server;\n"
            "  - run this on a machine with a GPU, where TTME starts vLLM itself;\n"
            "  - try --task demo, which runs a small model here;\n"
            "  - run on the CPU anyway, with --set serving=embedded."
        )
    return "embedded"


def list_required_extras(settings: Settings) -> list[str]:
    is_embedded = False
    with suppress(TtmeError):  # the caller reports this error
        is_embedded = select_serving_mode(settings) == "embedded"
    extras = {
        "demo": is_embedded and not settings.is_local_training,
        "training": settings.is_local_training,
        "tinker": settings.training.backend == "tinker",
        settings.framework: settings.is_rl_arm and settings.framework_defaults.trains_in_checkout,
        "ray": settings.ray,
        "wandb": settings.wandb_project,
    }
    return [extra for extra, is_required in extras.items() if is_required]


def load_chat_template(settings: Settings, today: date, model_directory: Path | None = None) -> ChatTemplate | None:
    """Return the model's chat template, or None for api=chat, where the server tokenizes."""
    if settings.api == "chat":
        return None
    template = ChatTemplate(model_directory or fetch_model(settings.model, settings.revision), today)
    if not template.can_think and {settings.thinking, settings.memory.thinking} - {None, "off"}:
        raise UsageError(f"{settings.model} does not think, so leave thinking and memory.thinking unset.")
    return template


@contextmanager
def open_model(
    settings: Settings,
    template: ChatTemplate | None,
    event_loop: EventLoopThread,
    log_directory: Path,
    policy_model: TokenModel | None = None,
) -> Iterator[ModelSession]:
    select_serving_mode(settings)  # raises UsageError if the model cannot be served
    with ExitStack() as stack:
        if template is None:
            yield stack.enter_context(_open_chat_model(settings, event_loop))
            return
        model = policy_model or stack.enter_context(_open_token_model(settings, template, event_loop, log_directory))
        yield ModelSession(TokenClient(model, template, settings.context, settings.temperature))


@contextmanager
def _open_token_model(
    settings: Settings, template: ChatTemplate, event_loop: EventLoopThread, log_directory: Path
) -> Iterator[TokenModel]:
    with ExitStack() as stack:
        if select_serving_mode(settings) == "embedded":
            from ttme.inference.embedded import EmbeddedModel, get_default_device, load_model

            logger.info(f"Loading {settings.model} in this process.")
            device = get_default_device()
            model = load_model(fetch_model(settings.model, settings.revision, include_weights=True), device)
            embedded_model = EmbeddedModel(model.to(device), template)
            stack.callback(event_loop.cancel_tasks, embedded_model.close())
            yield embedded_model
            return
        from ttme.inference.vllm import VllmEndpoint, VllmReplica

        urls = settings.endpoint or stack.enter_context(start_vllm(settings, log_directory))
        expected_model = get_expected_model(settings, template)
        replicas = [VllmReplica(url, expected_model, settings.silence_seconds) for url in urls]
        endpoint = VllmEndpoint(replicas, outage_seconds=settings.outage_seconds, concurrency=settings.concurrency)
        stack.callback(event_loop.cancel_tasks, endpoint.close())
        event_loop.run(endpoint.check_replicas())
        yield endpoint


def get_expected_model(settings: Settings, template: ChatTemplate) -> "ExpectedModel":
    from ttme.inference.vllm import ExpectedModel

    # The sample has no spaces: some servers' tokenizers drop them, which is harmless because requests send token ids.
    sample = f"{template.decode_tokens(template.stop_tokens[:1])}return"
    is_unchecked = settings.endpoint and not settings.endpoint_has_overrides
    override = managed_vllm.build_rope_override(template.directory) if is_unchecked else None
    return ExpectedModel(settings.model, settings.context, (sample, template.encode_text(sample)), override)


@contextmanager
def _open_chat_model(settings: Settings, event_loop: EventLoopThread) -> Iterator[ModelSession]:
    from ttme.inference.chat.client import ChatClient
    from ttme.inference.chat.health_check import check_server_health, list_uncontrolled_factors
    from ttme.inference.chat.replica import ChatReplica

    replicas = [ChatReplica(url, settings.silence_seconds) for url in settings.endpoint]
    client = ChatClient(
        endpoint=Endpoint(replicas, outage_seconds=settings.outage_seconds, concurrency=settings.concurrency),
        model=settings.model,
        context_window=settings.context,
        temperature=settings.temperature,
        omitted_fields=settings.chat.omit,
        length_field=settings.chat.length_field,
        extra_body=json.loads(settings.chat.extra_body or "{}"),
    )
    try:
        limits_thinking = bool({settings.thinking, settings.memory.thinking} - {None, "on"})
        servers = event_loop.run(check_server_health(client, limits_thinking))
        if (window := client.context_window) < settings.context:
            logger.info(f"note: the server has a context of {window:,} tokens, which limits prompts and replies.")
        names = ", ".join(sorted({server.model or settings.model for server in servers}))
        if not names.startswith(settings.model):
            logger.info(f"note: the server answers as {names}, not {settings.model}. The run records both.")
        versions = ", ".join(sorted({server.fingerprint or "unknown" for server in servers}))
        server_info = {"model": names, "version": versions, "context": window}
        yield ModelSession(client, {"server": server_info, "uncontrolled": list_uncontrolled_factors(client, servers)})
    finally:
        event_loop.cancel_tasks(client.endpoint.close())


def check_model(settings: Settings, *, should_fetch_weights: bool = True) -> None:
    """Fetch the model files that the run needs, so that a missing file is reported now instead of mid-run."""
    if (mode := select_serving_mode(settings)) == "chat":
        return
    needs_weights = settings.is_local_training or mode in ("managed", "embedded", "sglang")
    directory = fetch_model(settings.model, settings.revision, include_weights=should_fetch_weights and needs_weights)
    if mode == "managed":
        managed_vllm.check_vocabulary(directory)


def reserve_vllm_cores(settings: Settings) -> Settings:
    if settings.cores or settings.ray or select_serving_mode(settings) != "managed":
        return settings
    layout = placement.partition_gpus(fetch_model(settings.model, settings.revision))
    return settings.model_copy(update={"cores": placement.count_program_cores(layout)})


@contextmanager
def start_vllm(
    settings: Settings,
    log_directory: Path,
    *,
    gpus: list[placement.Gpu] | None = None,
    flags: Sequence[str] = (),
    environment: Mapping[str, str] | None = None,
) -> Iterator[tuple[str, ...]]:
    """Yield the servers' URLs. `gpus` defaults to all that are visible."""
    model_directory = fetch_model(settings.model, settings.revision)
    server_spec = managed_vllm.ServerSpec(
        model=settings.model,
        revision=settings.revision,
        model_directory=model_directory,
        context_window=settings.context,
        flags=[*flags, *shlex.split(settings.vllm_flags)],
        environment=environment or {},
    )
    layout = placement.partition_gpus(model_directory, gpus)
    servers = format_count(len(layout), "vLLM server")
    logger.info(f"Starting {servers} with {settings.model}. The logs are {log_directory / 'vllm*.log'}.")
    with managed_vllm.start_servers(server_spec, layout, log_directory) as urls:
        yield urls


@contextmanager
def open_executor(settings: Settings, event_loop: EventLoopThread) -> Iterator[Executor]:
    limits, python, paths = settings.program_limits, settings.program_python, settings.sandbox_paths
    executor: Executor
    if settings.ray:
        from ttme.execution.cluster.executor import RayExecutor

        executor = RayExecutor(settings.ray, limits, settings.sandbox, settings.outage_seconds, python, paths)
    else:
        from ttme.execution.pool.local import LocalExecutor
        from ttme.execution.sandbox.selection import select_sandbox

        executor = LocalExecutor(
            limits, select_sandbox(settings.sandbox), settings.cores, python=python, sandbox_paths=paths
        )
    try:
        yield executor
    finally:
        event_loop.cancel_tasks(executor.close())
