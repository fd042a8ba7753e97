"""Launches a run: checks its inputs, the machine and the checkout, then calls the framework's adapter."""

import json
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, redirect_stderr, redirect_stdout, suppress
from importlib import import_module
from pathlib import Path
from threading import Thread
from typing import Protocol

from ttme.config.settings import Settings
from ttme.evaluation.protocol import Evaluator
from ttme.exceptions import TtmeError, UsageError
from ttme.execution.paper_environment import resolve_interpreter
from ttme.execution.sandbox.linux import raise_open_file_limit, set_mmap_threshold
from ttme.execution.sandbox.selection import select_sandbox
from ttme.runs.directory import (
    apply_stored_limits,
    check_run_identity,
    load_inputs,
    lock_run_directory,
    open_store_if_started,
    update_stop_settings,
)
from ttme.runs.initial_memory import load_initial_memory
from ttme.runs.initial_solution import InitialSolution
from ttme.runs.metadata import record_launch
from ttme.runs.spec import RunSpec
from ttme.search.early_stopping import find_stop_reason
from ttme.search.replay import derive_seed
from ttme.search.serving import check_model, list_required_extras, reserve_vllm_cores, select_serving_mode
from ttme.search.session import build_run_spec
from ttme.search.training_requirements import find_missing_requirements
from ttme.store import DiskError, Store
from ttme.tasks.catalog import PAPER_TASKS
from ttme.upstream.audit import AuditResult, audit_checkout
from ttme.upstream.checkout import Checkout, ensure_checkout, find_checkout
from ttme.utils.installation import describe_missing_extras, list_missing_extras, require_extras
from ttme.utils.log import configure_logging, logger
from ttme.utils.text import flatten_dict

_ENVIRONMENT_DEFAULTS = {
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TRANSFORMERS_NO_ADVISORY_WARNINGS": "1",  # such as that PyTorch is not installed
    "TINKER_TELEMETRY": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
}


class FrameworkAdapter(Protocol):
    """The interface of the module `frameworks/NAME/launch.py`."""

    def list_missing_requirements(self, settings: Settings) -> list[str]: ...
    def describe_command(self, settings: Settings, run_directory: Path, checkout: Path) -> str: ...
    def run_search(self, spec: RunSpec) -> None: ...

    def create_evaluator(self, spec: RunSpec) -> Evaluator:
        """Return the evaluator of one of the paper's tasks, for use outside a search."""


def load_adapter(framework: str) -> FrameworkAdapter:
    return import_module(f"ttme.frameworks.{framework}.launch")


def disable_telemetry() -> None:
    """Disable library telemetry and log noise, except where the user has set the environment variable."""
    for name, value in _ENVIRONMENT_DEFAULTS.items():
        os.environ.setdefault(name, value)
    for name in ("httpx", "httpx2"):  # at upstream's log level these print every URL, and a path may contain a key
        logging.getLogger(name).setLevel(logging.WARNING)


def resolve_checkout(settings: Settings) -> Checkout:
    is_user_task = settings.task not in PAPER_TASKS
    if not (checkout := find_checkout(settings.framework, should_allow_release=is_user_task)):
        logger.info(f"Fetching and patching {settings.framework}.")
    return checkout or ensure_checkout(settings.framework, should_allow_release=is_user_task)


def check_inputs(settings: Settings, run_directory: Path) -> bool:
    """Return whether the run is already finished. Raise UsageError if a user-supplied input is invalid."""
    inputs = load_inputs(settings, run_directory)
    if settings.method and not inputs.method_file:
        raise UsageError(f"method.{min(settings.method)} is for a method file, and does nothing in arm={settings.arm}.")
    if store := open_store_if_started(run_directory):
        with closing(store):
            if store.metadata.probe:
                raise UsageError(f"{run_directory} contains a probe. Use a new --out.")
            check_run_identity(store, inputs.get_identity(), inputs.templates.builtin_names, inputs)
            is_stopped = store.metadata.stopped and find_stop_reason(settings.stop, store, store.steps.finished_count)
            return bool(is_stopped) or store.metadata.finished == store.steps.finished_count == settings.steps
    load_initial_memory(settings)
    return False


def _list_uninstallable_requirements(settings: Settings) -> list[str]:
    return [*load_adapter(settings.framework).list_missing_requirements(settings), *find_missing_requirements(settings)]


def check_seed(settings: Settings, run_directory: Path) -> None:
    """Raise UsageError if a user task's seed fails. Skip the check on Ray, where only the nodes can run the seed."""
    inputs = load_inputs(settings, run_directory)
    if settings.task != "demo" and not settings.ray and (evaluator := settings.create_evaluator(inputs.task)):
        initial = inputs.initial_solution or InitialSolution()
        code = initial.code or evaluator.seed_program
        runner, seed = settings.sandbox_runner, derive_seed(settings.seed, "seed-0")
        runner.run_attempt(lambda attempt: evaluator.evaluate_seed(attempt, code, initial.construction), seed)


def list_missing_requirements(settings: Settings) -> list[str]:
    extras = list_missing_extras(list_required_extras(settings))
    missing = _list_uninstallable_requirements(settings)
    return [describe_missing_extras(extras), *missing] if extras else missing


def check_machine(settings: Settings, *, should_install: bool = False) -> None:
    """Raise TtmeError for missing requirements. With `should_install`, install extras if nothing else is missing."""
    can_install = not _list_uninstallable_requirements(settings) and should_install
    if not can_install and (missing := list_missing_requirements(settings)):
        raise TtmeError("\n  - ".join([f"The arm {settings.arm_name} on {settings.framework} needs:", *missing]))
    select_serving_mode(settings)
    require_extras(list_required_extras(settings))
    if not settings.ray:
        select_sandbox(settings.sandbox)


def build_run_command(settings: Settings, run_directory: Path) -> list[str]:
    """Return the argv that starts the run in a new process. Upstream's module state allows one run per process."""
    values = flatten_dict(settings.model_dump(mode="json", exclude={"framework"}, exclude_none=True))
    pairs = [f"--set={key}={json.dumps(value, ensure_ascii=False)}" for key, value in values.items()]
    return [sys.executable, "-P", "-m", "ttme", "run", settings.framework, f"--out={run_directory}", *pairs]


def launch_run(settings: Settings, run_directory: Path) -> None:
    """Start or resume the run in this process, which cannot run another search."""
    disable_telemetry()
    Thread(target=_preload_modules, daemon=True).start()
    settings = apply_stored_limits(settings, run_directory)
    if check_inputs(settings, run_directory):
        update_stop_settings(run_directory, settings)
        hint = "More --steps or a looser stop rule extends it, and another --out starts a new run."
        logger.info(f"{run_directory} is finished. {hint}")
        _report_unused_holdout(settings, run_directory)
        return
    settings, checkout, report = prepare_launch(settings)
    with lock_run_directory(run_directory), wrap_disk_errors(run_directory):
        check_inputs(settings, run_directory)  # another process may have written a run before the lock was taken
        logger.info(f"Running {settings.task} on {settings.framework}, arm {settings.arm_name}, in {run_directory}")
        spec = build_run_spec(settings, run_directory.resolve(), checkout.path)
        for note in spec.task.user_task.notices if spec.task.user_task else ():
            logger.info(f"note: {note}")
        run_search(spec, report)


def _report_unused_holdout(settings: Settings, run_directory: Path) -> None:
    if evaluator := settings.create_holdout_evaluator(load_inputs(settings, run_directory).task):
        with closing(Store.from_directory(run_directory)) as store:
            if store.metadata.holdout != evaluator.digest:
                logger.info(f"note: the holdout is new or has changed. Score it: ttme rerun {run_directory} --holdout")


def _preload_modules() -> None:
    """Import slow modules while the main thread waits for the sandbox."""
    with suppress(ImportError):  # git is missing, which is reported later
        for name in ("git", "httpx2"):
            import_module(name)


def check_checkout(settings: Settings) -> tuple[Checkout, AuditResult]:
    checkout = resolve_checkout(settings)
    if not (report := audit_checkout(checkout)).is_clean and not settings.allow_modified:
        hint = "Undo that, or pass --allow-modified, which marks the run."
        raise TtmeError("\n".join([f"{checkout.path} is not upstream plus TTME's patches:", *report.problems, hint]))
    return checkout, report


def prepare_launch(settings: Settings) -> tuple[Settings, Checkout, AuditResult]:
    """Check the machine, the model and the checkout. The returned settings exclude the cores reserved for vLLM."""
    check_machine(settings, should_install=True)
    check_model(settings)
    checkout, report = check_checkout(settings)
    resolve_interpreter(settings.program_python)
    if not checkout.is_pin:
        logger.info(f"note: this checkout is at {checkout.commit[:12]}, not at the pin. The run records that.")
    return reserve_vllm_cores(settings), checkout, report


def run_search(spec: RunSpec, audit_report: AuditResult) -> None:
    """Record the launch and run the search. The caller must hold the lock on `spec.run_directory`."""
    raise_open_file_limit()  # each candidate opens one stream
    settings = spec.settings
    if (serving := select_serving_mode(settings)) == "embedded" or settings.is_local_training:
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # PyTorch then backs large tensors with huge pages
    else:
        set_mmap_threshold()
    sandbox = settings.sandbox if settings.ray else select_sandbox(settings.sandbox)
    # Run directories are shared, so omit the checkout's path and source, which may be private.
    audit_record = {key: value for key, value in audit_report.to_json().items() if key not in ("path", "source")}
    record_launch(spec, audit_record, serving=serving, sandbox=sandbox)
    # Upstream's output is verbose, so it goes to a log file.
    log = (spec.upstream_directory / "output.log").open("a", buffering=1, errors="backslashreplace")
    configure_logging(sys.stderr)  # before it is redirected
    with redirect_stdout(log), redirect_stderr(log):
        load_adapter(settings.framework).run_search(spec)
    with closing(Store.from_directory(spec.run_directory)) as store:
        store.metadata.put_documents(finished=store.steps.finished_count)


@contextmanager
def wrap_disk_errors(run_directory: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, DiskError) as error:
        raise TtmeError(f"The run in {run_directory} cannot continue: {error}. Check the disk.") from None
