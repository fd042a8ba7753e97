"""Builds a run's spec and opens its controller, with a model, trainer and executor that are closed on every exit."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from threadpoolctl import threadpool_limits

from ttme.config.settings import Settings
from ttme.inference.types import TokenModel
from ttme.runs.directory import get_start_date, load_inputs
from ttme.runs.metadata import update_launch_record
from ttme.runs.spec import RunSpec
from ttme.search.controller import SearchController
from ttme.search.event_loop import EventLoopThread
from ttme.search.serving import load_chat_template, open_executor, open_model
from ttme.search.trainers import open_trainer
from ttme.search.wandb_logger import open_wandb_logger


def build_run_spec(
    settings: Settings, run_directory: Path, checkout: Path, model_directory: Path | None = None
) -> RunSpec:
    template = load_chat_template(settings, get_start_date(run_directory), model_directory)
    inputs = load_inputs(settings, run_directory)
    spec = RunSpec(**vars(inputs), chat_template=template, run_directory=run_directory, checkout=checkout)
    spec.upstream_directory.mkdir(exist_ok=True)
    return spec


@contextmanager
def open_controller(spec: RunSpec, policy_model: TokenModel | None = None) -> Iterator[SearchController]:
    # Upstream's verifiers run concurrently here. BLAS threads would busy-wait and make rounding machine-dependent.
    threadpool_limits(1, "blas")
    event_loop = EventLoopThread()
    settings = spec.settings
    with ExitStack() as stack:
        executor = stack.enter_context(open_executor(settings, event_loop))  # first: its launcher starts concurrently
        log_step = stack.enter_context(open_wandb_logger(spec))
        needs_trainer = settings.is_rl_arm and not policy_model  # slime has its own trainer
        trainer = stack.enter_context(open_trainer(spec, event_loop)) if needs_trainer else None
        policy = policy_model or trainer
        model = stack.enter_context(open_model(settings, spec.chat_template, event_loop, spec.run_directory, policy))
        controller = SearchController(spec, event_loop, model.llm_client, executor, log_step, trainer)
        async_store = controller.async_store
        stack.callback(async_store.close)
        stack.callback(event_loop.cancel_tasks)
        event_loop.run(async_store.run_transaction(lambda store: update_launch_record(store, model.metadata)))
        yield controller
