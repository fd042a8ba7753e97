"""ThetaEvolve's entry points: requirement checks, evaluator creation and the search loop."""

import shlex
from contextlib import suppress
from pathlib import Path
from types import ModuleType, SimpleNamespace

from ttme.config.settings import Settings
from ttme.evaluation.protocol import Evaluator
from ttme.frameworks.imports import use_checkout
from ttme.frameworks.substitution import replace_attribute
from ttme.runs.spec import RunSpec
from ttme.search.early_stopping import StopSearch
from ttme.search.session import open_controller

_CLIENT_PACKAGES = ("httpx", "aiohttp", "openai", "sglang_router", "pybase64")
_DEFERRED_PACKAGES = ("torch", "ray", "transformers", "sympy", "pylatexenc", *_CLIENT_PACKAGES)


def list_missing_requirements(settings: Settings) -> list[str]:
    """List the requirements of `settings.arm` that this machine does not meet."""
    from ttme.frameworks.thetaevolve import training

    return training.list_missing_requirements(settings) if settings.is_rl_arm else []


def describe_command(settings: Settings, run_directory: Path, checkout: Path) -> str:
    if not settings.is_rl_arm:
        return "slime.rollout.sglang_rollout.generate_rollout runs in this process, once a step."
    from ttme.frameworks.thetaevolve import training

    return "\n".join(map(shlex.join, training.build_commands(settings, run_directory, checkout)))


def create_evaluator(spec: RunSpec) -> Evaluator:
    use_checkout(spec.checkout / "openevolve_adapted", deferred_packages=_DEFERRED_PACKAGES)
    from openevolve.evolving_gym import SingleTaskEvolvingGym

    from ttme.frameworks.thetaevolve.evaluators import PaperEvaluator
    from ttme.frameworks.thetaevolve.tasks import write_gym_files

    files = write_gym_files(spec)
    SingleTaskEvolvingGym(str(files.program), str(files.evaluator), str(files.config))  # imports the evaluator module
    return PaperEvaluator(spec)


def run_search(spec: RunSpec) -> None:
    from ttme.frameworks.thetaevolve import arguments, tasks, training

    if spec.settings.is_rl_arm:
        training.run_training(spec)
        return
    use_checkout(spec.checkout, spec.checkout / "openevolve_adapted", deferred_packages=_DEFERRED_PACKAGES)
    from slime.rollout import data_source, sglang_rollout

    from ttme.frameworks.thetaevolve.hook import Hook

    files = tasks.write_gym_files(spec)
    args = arguments.build_frozen_namespace(arguments.build_rollout_arguments(spec.settings, files, Path()))
    _install_tokenizer(spec, data_source, sglang_rollout)
    with open_controller(spec) as controller:
        source = data_source.RolloutDataSourceWithBuffer(args)
        first_step = controller.event_loop.run(Hook(controller, source).start_search())
        with suppress(StopSearch):
            for step_index in range(first_step, spec.settings.steps):
                sglang_rollout.generate_rollout(args, step_index, source)
        controller.event_loop.run(controller.finish_search())


def _install_tokenizer(spec: RunSpec, data_source: ModuleType, sglang_rollout: ModuleType) -> None:
    """Audited as "Tokenizer" (prompt): in frozen arms slime gets the run's tokenizer, or on a chat API a stub."""
    template = spec.chat_template
    tokenizer = template.tokenizer if template else SimpleNamespace(apply_chat_template=lambda *_, **__: "")
    replace_attribute(data_source, "load_tokenizer", lambda *_, **__: tokenizer)
    replace_attribute(sglang_rollout, "load_tokenizer", lambda *_, **__: tokenizer)
    replace_attribute(sglang_rollout, "load_processor", lambda *_, **__: None)
