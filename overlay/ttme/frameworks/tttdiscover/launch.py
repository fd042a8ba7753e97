"""TTT-Discover's entry points: requirement checks, evaluator creation and the search."""

from pathlib import Path

from ttme.config.settings import Settings
from ttme.evaluation.protocol import Evaluator
from ttme.frameworks.imports import use_checkout
from ttme.frameworks.tttdiscover import checkpoint_index
from ttme.frameworks.tttdiscover.sdk_replacements import SDK_REPLACEMENTS
from ttme.runs.spec import RunSpec
from ttme.search.session import open_controller


def list_missing_requirements(settings: Settings) -> list[str]:
    """List the requirements of `settings.arm` that this machine does not meet. This adapter adds none."""
    return []


def describe_command(settings: Settings, run_directory: Path, checkout: Path) -> str:
    trainer = "with its RL update" if settings.is_rl_arm else "without its RL update"
    return f"ttt_discover.rl.train.main runs in this process, {trainer}."


def create_evaluator(spec: RunSpec) -> Evaluator:
    _import_checkout(spec)
    from ttme.frameworks.tttdiscover.paper_evaluators import create_paper_evaluator

    return create_paper_evaluator(spec)


def run_search(spec: RunSpec) -> None:
    # This process has exclusive use of the run directory, so any lock is stale. Upstream would wait 10 minutes for it.
    for lock in spec.upstream_directory.glob("*.lock"):
        lock.unlink()
    index_path = spec.upstream_directory / checkpoint_index.FILE_NAME
    if spec.settings.is_rl_arm:
        checkpoint_index.truncate_partial_line(index_path)
    else:
        index_path.unlink(missing_ok=True)  # a frozen arm has no weights to resume from

    _import_checkout(spec)
    from ttme.frameworks.tttdiscover.hook import Hook

    with open_controller(spec) as controller:
        controller.event_loop.run(Hook(controller).run_search())


def _import_checkout(spec: RunSpec) -> None:
    # ray.remote only decorates a scheduler that is never started. Upstream builds a table even with W&B off.
    replacements: dict[str, object] = {"ray.remote": lambda **_: lambda actor: actor, "wandb.Table": lambda **_: None}
    deferred_packages = ["ray", "transformers"]
    if not spec.settings.is_rl_arm:
        deferred_packages += ["torch", "tinker", "wandb"]
        replacements |= SDK_REPLACEMENTS
    elif not spec.settings.wandb_project:
        deferred_packages.append("wandb")
    use_checkout(spec.checkout, deferred_packages=deferred_packages, replacements=replacements)
