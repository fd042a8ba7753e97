"""Default settings: the paper's values for its tasks and models, and laptop-sized values for user tasks."""

from pathlib import Path, PurePath
from typing import Any

from ttme.core.arms import RELEASE_ARM, get_arm
from ttme.core.framework_defaults import load_framework_defaults
from ttme.tasks.layout import is_task_directory
from ttme.tasks.task_directory import read_configured_timeout

SMALL_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
PAPER_MODELS = {
    "Qwen/Qwen3-8B": "b968826d9c46dd6066d109eabc6255188de91218",
    "openai/gpt-oss-120b": "b5c939de8f754692c1647ca79fbf85e8c1e70f8a",
    "deepseek-ai/DeepSeek-R1-0528-Qwen3-8B": None,
}
_USER_TASK_DEFAULTS = {"model": SMALL_MODEL, "steps": 4, "parents": 2, "candidates": 8, "budget": 10}
_SMALL_MODEL_DEFAULTS = {
    "temperature": 0.8,
    "context": 4096,
    "reply_tokens": 320,
    "constrain": True,
    "memory.reply_tokens": 256,
}
_TRAINER_DEFAULTS = {"constrain": False, "temperature": 1.0}  # the losses of Tinker and slime assume both
_CHAT_DEFAULTS = {"revision": None, "constrain": False, "concurrency": 32}


def is_small_model(model: str) -> bool:
    """Return whether `model` is a SmolLM2 model by its base name, which a hub snapshot path has two levels up."""
    path = PurePath(model)
    return "smollm2" in (path.parents[1] if path.parent.name == "snapshots" else path).name.lower()


def get_defaults(framework: str, overrides: dict[str, Any]) -> dict[str, Any]:
    """Return the default settings by dotted key, given the values that the user set in `overrides`."""
    defaults = load_framework_defaults()[framework]
    task = str(overrides.get("task", "demo"))
    budget = defaults.budgets.get(str(overrides.get("task")))
    task_defaults = defaults.paper | {"budget": budget} if budget else _USER_TASK_DEFAULTS
    values: dict[str, Any] = {"task": "demo"} | defaults.defaults | task_defaults
    if not budget and task != "demo" and is_task_directory(path := Path(task).expanduser()):
        values["budget"] = min(read_configured_timeout(path), 86_400)
    model = str(overrides.get("model", values["model"]))
    values |= {"revision": PAPER_MODELS.get(model), "temperature": 1.0, "context": 32_768, "memory.reply_tokens": 8192}
    if (overrides.get("arm"), overrides.get("task"), model) == (RELEASE_ARM, "ac2", "openai/gpt-oss-120b"):
        values["memory.selection"] = "parallel"  # as the release configures this one run
    if isinstance(context := overrides.get("context"), int):
        values["memory.reply_tokens"] = max(min(8192, context // 4), 128)
    if is_small_model(model):
        values |= _SMALL_MODEL_DEFAULTS
    if get_arm(str(overrides.get("arm"))).has_training and overrides.get("training.backend") != "local":
        values |= _TRAINER_DEFAULTS
    if overrides.get("api") == "chat":
        values |= _CHAT_DEFAULTS
    # A memory call's reply is shorter than a candidate's, so the thinking cap may have to shrink.
    thinking, reply_tokens = overrides.get("thinking"), (values | overrides)["memory.reply_tokens"]
    if str(thinking).isdecimal() and isinstance(reply_tokens, int):  # neither value is validated yet
        thinking = min(int(overrides["thinking"]), reply_tokens // 2)
    return values | {"memory.thinking": thinking}
