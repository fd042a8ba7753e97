"""Selects the device that an RL arm trains on and checks this machine's requirements, without loading a model."""

from contextlib import suppress
from dataclasses import dataclass

from ttme.config.settings import Settings
from ttme.exceptions import TtmeError
from ttme.execution.pool.memory_guard import MachineMemory
from ttme.inference import placement
from ttme.inference.hub import fetch_model, read_config
from ttme.search.serving import select_serving_mode
from ttme.training.credentials import TinkerConnection, is_tinker_configured
from ttme.training.resources import TINKER_HINT, ModelShape
from ttme.utils.installation import format_install_command, list_missing_extras
from ttme.utils.units import format_bytes


@dataclass(frozen=True)
class TrainerPlacement:
    """The devices of a local trainer, and of the vLLM servers that TTME starts beside it."""

    device: str  # a PyTorch device name
    gpu: placement.Gpu | None
    sampler_gpus: list[placement.Gpu]

    @property
    def is_shared(self) -> bool:
        return self.gpu in self.sampler_gpus


def get_trainer_placement(settings: Settings) -> TrainerPlacement:
    """Assign the last visible GPU to the trainer, and the others to a managed vLLM. A single GPU is shared."""
    if not (gpus := placement.list_gpus()):
        return TrainerPlacement("cpu", None, [])
    is_managed = True  # if vLLM is missing, assume that it will be installed
    with suppress(TtmeError):
        is_managed = select_serving_mode(settings) == "managed"
    return TrainerPlacement(f"cuda:{len(gpus) - 1}", gpus[-1], (gpus[:-1] or gpus) if is_managed else [])


def load_model_shape(settings: Settings) -> ModelShape:
    """Raise TtmeError if the model cannot be found, or the local back end does not support it."""
    if not (config := read_config(directory := fetch_model(settings.model, settings.revision))):
        raise TtmeError(f"{directory} has no config.json, so its weights cannot be trained.")
    return ModelShape.from_config(config, settings.context)


def describe_trainer(settings: Settings, assumed_gpu_count: int | None = None) -> str:
    """Describe the back end and its device. `assumed_gpu_count` overrides GPU detection to plan for another machine."""
    if settings.training.backend == "auto":
        return "slime, on Megatron and SGLang"
    if settings.is_local_training and assumed_gpu_count:
        return f"local, on one GPU{', shared with vLLM' * (assumed_gpu_count == 1 and not settings.endpoint)}"
    if settings.is_local_training:
        trainer = get_trainer_placement(settings)
        device = f"GPU {trainer.gpu.id} ({trainer.gpu.name})" if trainer.gpu else "the CPU"
        return f"local, on {device}{', shared with vLLM' * trainer.is_shared}"
    if list_missing_extras(["tinker"]):  # only the SDK can resolve its default URL
        return "tinker, on the server in training.url" if settings.training.url else "tinker, whose service is paid"
    connection = TinkerConnection.from_url(settings.training.url)
    if connection.is_paid_service:
        return "tinker, on Tinker's service, which is paid: it bills each token that is sampled, scored or trained"
    return f"tinker, on the server at {connection.url}"


def find_missing_requirements(settings: Settings) -> list[str]:
    """Return every requirement of training that this machine does not meet."""
    if settings.training.backend == "tinker":
        if settings.training.url or is_tinker_configured():
            return []
        return [
            "a key for Tinker, which is a paid service: set TINKER_API_KEY or run `tinker auth login`. "
            "For a server of your own, pass --set training.url=URL"
        ]
    if not settings.is_local_training:
        return []
    missing = []
    try:
        select_serving_mode(settings)
    except TtmeError as error:
        missing.append(
            f"--endpoint URL, or vLLM: {format_install_command('vllm')}"
            if placement.list_gpus()
            else f"a GPU, or Tinker's paid service with TINKER_API_KEY: {str(error).partition(' You can:')[0]}"
        )
    try:
        missing += _find_memory_shortfalls(settings, load_model_shape(settings))
    except TtmeError as error:
        missing.append(f"a model that it can train: {error}")
    return missing


def _find_memory_shortfalls(settings: Settings, shape: ModelShape) -> list[str]:
    trainer = get_trainer_placement(settings)
    host_bytes = MachineMemory.from_meminfo().total_bytes
    gpu = trainer.gpu
    required_bytes = shape.estimate_memory_bytes(settings.context, is_on_gpu=bool(gpu))
    device, total_bytes = (f"GPU {gpu.id}", gpu.memory_bytes) if gpu else ("this machine", host_bytes)
    missing = []
    if 0 < total_bytes < required_bytes:
        missing.append(
            f"{format_bytes(required_bytes)} of memory to train at context={settings.context}, and {device} has "
            f"{format_bytes(total_bytes)}: lower context, use a smaller model, or {TINKER_HINT}"
        )
    # vLLM (in sleep mode) and the trainer each offload a bfloat16 copy of the weights to host memory.
    if trainer.is_shared and host_bytes < (offloaded_bytes := 2 * 2 * shape.parameter_count):
        required, total = format_bytes(offloaded_bytes), format_bytes(host_bytes)
        missing.append(f"{required} of host memory to share one GPU with vLLM, and this machine has {total}")
    return missing
