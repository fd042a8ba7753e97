"""A run's settings. docs/settings.md is generated from this file."""

import json
import math
import shlex
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from ttme.core.arms import ADAPTIVE_ARM, ARMS, Arm, get_arm, get_arm_name, is_method_file
from ttme.core.framework_defaults import FrameworkDefaults, load_framework_defaults
from ttme.evaluation.holdout import HoldoutEvaluator
from ttme.evaluation.loading import create_evaluator
from ttme.evaluation.protocol import UserEvaluator
from ttme.evaluation.sandbox_runner import SandboxRunner
from ttme.execution.paper_environment import PAPER_PYTHON
from ttme.execution.types import SCORE_TIMEOUT_SECONDS, Limits
from ttme.inference.errors import KEY_VARIABLE
from ttme.methods.settings import MemorySettings, SettingsSection, ThinkingSetting
from ttme.methods.ttme.direction_planner import split
from ttme.tasks.catalog import PAPER_TASKS, Task
from ttme.training import credentials
from ttme.utils.files import make_path_absolute

Framework = Literal["tttdiscover", "thetaevolve"]

MIN_TRAINING_TEMPERATURE = 0.1  # the gradient scales with its inverse, and greedy sampling has none
_LENGTH_FIELDS = {"max_tokens", "max_completion_tokens"}
_RESERVED_REQUEST_FIELDS = {"model", "messages", "n", "stream", "seed", "temperature", *_LENGTH_FIELDS}


def _check_arm(arm: str) -> str:
    if not is_method_file(arm) and arm not in ARMS:
        raise ValueError(f"it should be one of {', '.join(ARMS)}, or a method file that ends in .py")
    if is_method_file(arm) and get_arm_name(arm) in ARMS:
        raise ValueError(f"the file name collides with the built-in arm {get_arm_name(arm)} in tables, so rename it")
    return arm


def _normalize_base_url(url: str, key_variable: str) -> str:
    url = url.strip() if "://" in url else f"http://{url.strip()}"
    parts = urlsplit(url)
    if parts.username or parts.query:
        raise ValueError(f"put the key in {key_variable}, not in the URL")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("it should look like http://localhost:8000")
    return url


def _check_flags(text: str) -> str:
    shlex.split(text)
    return text


def _normalize_extra_body(text: str) -> str:
    body = json.loads(text or "{}")
    if not isinstance(body, dict):
        raise ValueError('it should be a JSON object, such as {"top_k": 20}')
    if reserved := body.keys() & _RESERVED_REQUEST_FIELDS:
        raise ValueError(f"TTME sets {', '.join(sorted(reserved))} itself")
    return json.dumps(body, sort_keys=True) if body else ""


def _check_method_options(options: dict[str, Any]) -> dict[str, Any]:
    for name, value in options.items():
        if not (name.isidentifier() and name.isascii()):
            raise ValueError(f"the option name {name!r} should be ASCII letters, digits and underscores")
        for item in value if isinstance(value, list | tuple) else [value]:
            if not (isinstance(item, str | int) or (isinstance(item, float) and math.isfinite(item))):
                raise ValueError(
                    f"{name} should be a string, a finite number, a boolean or a list of these, not {item}"
                )
    return json.loads(json.dumps(options, sort_keys=True))  # the values as a resumed run reads them


def _split_comma_list(value: Any) -> Any:
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else value


AbsolutePath = Annotated[str, AfterValidator(make_path_absolute)]
ArmOrFile = Annotated[str, AfterValidator(_check_arm)]
EndpointUrl = Annotated[str, AfterValidator(lambda url: _normalize_base_url(url, KEY_VARIABLE))]
TrainingUrl = Annotated[str, AfterValidator(lambda url: _normalize_base_url(url, credentials.KEY_VARIABLE))]


class ChatSettings(SettingsSection):
    """The `chat.` settings."""

    omit: Annotated[tuple[Literal["temperature", "seed"], ...], BeforeValidator(_split_comma_list)] = ()
    """Chat path: which of `temperature` and `seed` to omit, for a model that rejects them."""
    length_field: Literal["max_tokens", "max_completion_tokens"] = "max_tokens"
    """Chat path: the reply length field. OpenAI's reasoning models require `max_completion_tokens`."""
    extra_body: Annotated[str, AfterValidator(_normalize_extra_body)] = ""
    """Chat path: extra request fields, as a JSON object. The run stores them, so do not include an API key."""


class LimitSettings(SettingsSection):
    """The `limits.` settings."""

    memory_mb: int = Field(default=Limits.memory_mb, ge=256)
    """Maximum resident memory of a program, over all its processes. The only limit that may change on resume."""
    processes: int = Field(default=Limits.processes, ge=1)
    """Maximum number of processes of a program."""
    output_mb: int = Field(default=Limits.output_mb, ge=1)
    """Maximum size of a program's printed output."""
    disk_mb: int = Field(default=Limits.disk_mb, ge=1)
    """Maximum size of the files that a program writes."""
    score_seconds: float = Field(default=SCORE_TIMEOUT_SECONDS, gt=0, le=86_400)
    """Timeout of a task file's `score` for one construction."""


class StopSettings(SettingsSection):
    """The `stop.` settings. They may change when a run resumes."""

    target: float | None = None
    """Stop once the best score reaches this value."""
    patience: int | None = Field(default=None, ge=1)
    """Stop after this many steps without a new best score."""
    tokens: int | None = Field(default=None, ge=1)
    """Stop after the step in which the prompts and replies of all calls reach this many tokens."""


class TrainingSettings(SettingsSection):
    """The `training.` settings."""

    backend: Literal["auto", "local", "tinker"] = "auto"
    """TTT-Discover's RL arms: [the training back end](training.md#back-ends)."""
    url: TrainingUrl | None = None
    """TTT-Discover's RL arms: a Tinker-API server, such as SkyRL. It may change on resume, and is not stored."""
    learning_rate: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    """RL arms: the learning rate. Default: upstream's."""
    reward: Literal["original_reward", "rl_normalized_reward"] = "original_reward"
    """ThetaEvolve's RL arms: which of upstream's rewards to train on."""


class RuntimeSettings(SettingsSection):
    """The settings for hardware, servers and speed. They may change when a run resumes."""

    endpoint: Annotated[tuple[EndpointUrl, ...], BeforeValidator(_split_comma_list)] = ()
    """Base URLs of running servers, each a replica of the model."""
    endpoint_has_overrides: bool = False
    """The servers of `endpoint` have the [`--hf-overrides` that the model needs](serving.md#the-model)."""
    concurrency: int | None = Field(default=None, ge=1)
    """Maximum concurrent requests to the endpoint. Default: 32 on the chat path, otherwise unlimited."""
    serving: Literal["auto", "embedded", "managed"] = "auto"
    """With no endpoint: load the model in this process, or start vLLM."""
    vllm_flags: Annotated[str, AfterValidator(_check_flags)] = ""
    """Extra command-line options for a vLLM server that TTME starts. The run records them."""
    cores: int | None = Field(default=None, ge=1)
    """Cores for programs, one per program. Default: all but those reserved for a vLLM server that TTME starts."""
    ray: str | None = None
    """The address of a Ray cluster that runs the programs."""
    python: str | None = None
    """The interpreter for a user task and its programs, so that their packages need not be in TTME's environment."""
    sandbox: Literal["auto", "bubblewrap", "landlock", "none"] = "auto"
    """How programs are isolated."""
    sandbox_paths: Annotated[tuple[AbsolutePath, ...], BeforeValidator(_split_comma_list)] = ()
    """[More paths that programs can read](sandbox.md#toolchains-and-large-data), for toolchains and large data."""
    silence_seconds: float = Field(default=300, gt=0)
    """Idle timeout after which a request is retried. A queued or paused request waits 24 times as long."""
    outage_seconds: float = Field(default=900, gt=0)
    """The run stops when its servers or nodes have been unreachable for this long."""
    allow_modified: bool = False
    """Run on a checkout that fails the audit. The run records the failure."""
    wandb_project: str | None = None
    """Log each step to this Weights & Biases project."""
    megatron: str | None = None
    """ThetaEvolve's RL arms: the Megatron-LM directory, if it is not installed."""


class Settings(RuntimeSettings):
    """Every setting of a run."""

    framework: Framework
    """The search framework."""
    task: str
    """A paper task, `demo`, a task file or a task directory."""
    arm: ArmOrFile = "ttme"
    """What adapts: the memories, the weights, both or neither. Or a method file."""
    model: str = Field(min_length=1)
    """A hub id or a directory. On the chat path, the name that the server uses."""
    api: Literal["tokens", "chat"] = "tokens"
    """The request format: token ids, as in upstream, or messages to any OpenAI-compatible chat endpoint."""
    revision: str | None = None
    """The model's revision on the hub."""
    steps: int = Field(ge=1, le=100_000)
    """Number of search steps."""
    parents: int = Field(ge=1, le=1000)
    """Parents per step."""
    candidates: int = Field(ge=1, le=1024)
    """B: candidates per parent."""
    budget: float = Field(gt=0, le=86_400)
    """Time limit of a program, in seconds."""
    score_metric: str | None = None
    """Task directories: the metric to maximize. Default: `combined_score`, or else the mean of the seed's metrics."""
    seed: int = Field(ge=0, lt=2**31)
    """Seeds the initial states, the sampling and the programs."""
    temperature: float = Field(ge=0, le=2)
    """Sampling temperature of every model call."""
    context: int = Field(ge=512, le=2**21)
    """Maximum tokens of prompt and reply together."""
    reply_tokens: int | None = Field(default=None, ge=1)
    """Maximum tokens of a candidate's reply. Default: the rest of the context."""
    thinking: ThinkingSetting = None
    """For candidates: `on`, `off`, or the token count after which the answer is forced. Default: the model decides."""
    thinking_limit: int = Field(default=26_000, ge=1)
    """gpt-oss on TTT-Discover's token path: tokens of prompt and thinking after which the answer is forced."""
    constrain: bool = False
    """Constrain every reply to a short, well-formed pattern. For small models that do not think."""
    history: bool = False
    """Add the changes and scores of the parent's lineage to its prompts. Not in the paper."""
    prompts: str | None = None
    """A directory of templates that override the built-in ones."""
    memory_from: str | None = None
    """A run or a memory file that provides the initial memories. Not in the paper."""
    start_from: str | None = None
    """A construction, a program or a run (its best candidate) that replaces the seed. Not in the paper."""
    start_entry: str | None = None
    """The construction to use if the `start_from` file contains several."""
    method: Annotated[dict[str, Any], AfterValidator(_check_method_options)] = Field(default_factory=dict)
    """A method file's [own options](own-method.md#options), each set as `method.KEY`."""
    stop: StopSettings = StopSettings()
    memory: MemorySettings = MemorySettings()
    chat: ChatSettings = ChatSettings()
    limits: LimitSettings = LimitSettings()
    training: TrainingSettings = TrainingSettings()

    @property
    def arm_name(self) -> str:
        return get_arm_name(self.arm)

    @property
    def arm_spec(self) -> Arm:
        return get_arm(self.arm)

    @property
    def is_rl_arm(self) -> bool:
        return self.arm_spec.has_training

    @property
    def is_local_training(self) -> bool:
        return self.training.backend == "local"

    @property
    def program_limits(self) -> Limits:
        return Limits(**self.limits.model_dump(exclude={"score_seconds"}))

    @property
    def program_python(self) -> str | None:
        """The executor's `python` argument for programs. None selects TTME's interpreter."""
        is_paper_task = self.task in PAPER_TASKS
        return PAPER_PYTHON if is_paper_task and self.framework_defaults.has_paper_environment else self.python

    @property
    def framework_defaults(self) -> FrameworkDefaults:
        return load_framework_defaults()[self.framework]

    @property
    def sandbox_runner(self) -> SandboxRunner:
        return SandboxRunner(self.sandbox, self.program_python, self.program_limits, self.sandbox_paths)

    def create_evaluator(self, task: Task) -> UserEvaluator | None:
        """Return the evaluator of a user task, or None for a paper task."""
        return create_evaluator(
            self.task,
            task,
            budget=self.budget,
            score_seconds=self.limits.score_seconds,
            python=self.python,
            score_metric=self.score_metric,
        )

    def create_holdout_evaluator(self, task: Task) -> HoldoutEvaluator | None:
        if not task.holdout:
            return None
        return HoldoutEvaluator(
            Path(self.task),
            task,
            budget=self.budget,
            score_seconds=self.limits.score_seconds,
            python=self.python,
            score_metric=self.score_metric,
        )

    def to_record(self) -> dict[str, Any]:
        """Return the settings that can affect a result, in their stored form."""
        excluded: dict[str, Any] = dict.fromkeys(RuntimeSettings.model_fields, True) | {"training": {"url"}}
        return self.model_dump(mode="json", exclude=excluded) | {"arm": self.arm_name}

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        arm, memory = self.arm_spec, self.memory
        has_memory = arm.has_guidelines or arm.has_strategies or is_method_file(self.arm)
        has_guided = any(index is not None for index in split(self.candidates, memory))
        if self.parents * self.candidates > 16_384:
            raise ValueError(f"parents x candidates = {self.parents * self.candidates:,} exceeds the limit of 16,384")
        if has_memory and memory.reply_tokens > self.context * 3 // 4:
            raise ValueError("memory.reply_tokens leaves less than a quarter of context for the prompt")
        if self.arm == ADAPTIVE_ARM and self.candidates < 2:
            raise ValueError(f"the arm {self.arm} compares the children of one parent, so it needs candidates >= 2")
        if arm.has_strategies and self.arm != ADAPTIVE_ARM and memory.direct_share < 1 and not has_guided:
            raise ValueError(
                f"candidates={self.candidates} with memory.direct_share={memory.direct_share:g} leaves fewer guided "
                f"candidates than memory.directions={memory.directions}. Increase candidates or reduce directions"
            )
        if self.memory_from and not has_memory:
            raise ValueError(f"memory_from does nothing in the arm {self.arm}")
        if self.python and self.task in PAPER_TASKS:
            raise ValueError(f"python is for user tasks: task={self.task} uses upstream's library versions")
        if self.start_entry and not self.start_from:
            raise ValueError("start_entry does nothing without start_from")
        return self

    @model_validator(mode="after")
    def _check_training(self) -> Self:
        if not self.is_rl_arm and (self.megatron or self.training != TrainingSettings()):
            raise ValueError("megatron and the training settings are for the RL arms")
        changed = {f"training.{name}" for name in self.training.model_dump(exclude_defaults=True)}
        changed |= {"megatron"} if self.megatron else set()
        for name, defaults in load_framework_defaults().items():
            if name != self.framework and changed & set(defaults.specific_settings):
                raise ValueError(f"{' and '.join(defaults.specific_settings)} are for {name}")
        unusable = [name for name in ("endpoint", "constrain") if getattr(self, name)]
        if self.is_rl_arm and not self.is_local_training and unusable and self.api != "chat":
            alternative = ", or pass --set training.backend=local" * (self.training.backend == "tinker")
            raise ValueError(f"the arm {self.arm} samples from its trainer: drop {' and '.join(unusable)}{alternative}")
        if self.is_local_training and self.training.url:
            raise ValueError("training.url is for training.backend=tinker, not local")
        if self.is_local_training and self.temperature < MIN_TRAINING_TEMPERATURE:
            raise ValueError(f"an RL update needs temperature >= {MIN_TRAINING_TEMPERATURE}, not {self.temperature:g}")
        return self

    @model_validator(mode="after")
    def _check_api_compatibility(self) -> Self:
        if self.api == "tokens" and self.chat != ChatSettings():
            raise ValueError("the chat settings are for --api chat")
        samples_from_trainer = self.is_rl_arm and not self.is_local_training
        if self.vllm_flags and (samples_from_trainer or self.api == "chat" or self.serving == "embedded"):
            raise ValueError("vllm_flags is for a vLLM server that TTME starts")
        if self.api == "chat" and self.is_rl_arm:
            raise ValueError(f"the arm {self.arm} trains on token ids, so it cannot use --api chat")
        if self.api == "chat" and (self.constrain or self.revision or self.serving != "auto"):
            raise ValueError("constrain, revision and serving do nothing with --api chat")
        if self.constrain and {self.thinking, self.memory.thinking} - {None, "off"}:
            raise ValueError("constrain requires thinking and memory.thinking to be off or unset")
        limits_by_prefix = {
            "": (self.thinking, self.reply_tokens or self.context),
            "memory.": (self.memory.thinking, self.memory.reply_tokens),
        }
        for prefix, (thinking, max_tokens) in limits_by_prefix.items():
            if isinstance(thinking, int) and thinking >= max_tokens:
                raise ValueError(f"{prefix}thinking leaves none of the reply's {max_tokens:,} tokens for the answer")
        return self
