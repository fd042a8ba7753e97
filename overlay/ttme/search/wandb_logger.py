"""Logs the step metrics of a frozen-model run to Weights & Biases. In RL arms, upstream does the logging."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ttme.exceptions import TtmeError
from ttme.runs.spec import RunSpec
from ttme.store import compute_digest

StepLogger = Callable[[int, dict[str, float | None]], None]


@contextmanager
def open_wandb_logger(spec: RunSpec) -> Iterator[StepLogger]:
    """Yield a `StepLogger`. It sends only settings and metrics: no code, prompt, path or output."""
    settings = spec.settings
    if not settings.wandb_project or settings.is_rl_arm:
        yield lambda step, metrics: None
        return
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    path_keys = ("task", "prompts", "memory_from", "start_from")
    config = {key: value for key, value in settings.to_record().items() if key not in path_keys}
    try:
        run = wandb.init(
            project=settings.wandb_project,
            name=spec.run_directory.name,
            id=compute_digest(f"{spec.run_directory} {config | {'steps': None, 'stop': None}}".encode()),
            resume="allow",
            dir=spec.upstream_directory,
            config=config | {"task": spec.task.name},
            allow_val_change=True,
            settings=wandb.Settings(console="off", disable_git=True, x_disable_meta=True, x_disable_stats=True),
        )
    except wandb.Error as error:
        raise TtmeError(f"Weights & Biases: {error} Log in, set WANDB_MODE=offline, or drop wandb_project.") from None
    try:
        yield lambda step, metrics: run.log(metrics, step=step)
    finally:
        run.finish()
