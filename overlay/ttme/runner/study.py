"""Runs a study. Each run is a subprocess, and all runs share the model servers and one pool of cores."""

import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, closing
from itertools import groupby
from pathlib import Path
from subprocess import Popen

from ttme.analysis.run_warnings import collect_run_warnings
from ttme.config.settings import Settings
from ttme.config.study_file import Study
from ttme.exceptions import TtmeError, UsageError
from ttme.execution.paper_environment import resolve_interpreter
from ttme.runner import launch
from ttme.runs.directory import apply_stored_limits, lock_run_directory, update_stop_settings
from ttme.search.serving import check_model, reserve_vllm_cores, select_serving_mode, start_vllm
from ttme.store import STORE_FILE, Store
from ttme.utils.log import logger
from ttme.utils.processes import supervise_process
from ttme.utils.text import format_count

PROGRESS_COLUMNS = ("run", "state", "steps", "valid", "best")

ProgressTable = list[tuple[str, ...]]


def find_unfinished_runs(study: Study, study_directory: Path) -> dict[str, Settings]:
    """Return the settings of the unfinished runs by name. Raise UsageError if any run has an invalid input."""
    runs = {name: apply_stored_limits(settings, study_directory / name) for name, settings in study.runs.items()}
    pending = {name: run for name, run in runs.items() if not launch.check_inputs(run, study_directory / name)}
    if len({run.model for run in pending.values() if run.endpoint and run.api != "chat"}) > 1:
        raise UsageError("An endpoint serves one model, and this study has several. Choose one with --model.")
    for name in {(run.task, run.start_from): name for name, run in pending.items()}.values():
        launch.check_seed(pending[name], study_directory / name)
    return pending


def get_max_parallel_runs(study: Study, serving: str, trains_locally: bool) -> int:
    """Return 1 if a run uses the whole machine (local training, embedded or SGLang serving), else the study's limit."""
    return 1 if trains_locally or serving in ("embedded", "sglang") else study.max_parallel_runs


class StudyRunner:
    """Starts a study's runs and tracks their progress."""

    def __init__(self, study: Study, directory: Path, on_progress: Callable[[ProgressTable], None]) -> None:
        self._study = study
        self._directory = directory
        self._on_progress = on_progress
        self._states = dict.fromkeys(study.runs, "done")
        self._run_metrics: dict[str, tuple[str, ...]] = {}

    def run_study(self) -> None:
        launch.disable_telemetry()
        pending = find_unfinished_runs(self._study, self._directory)
        for settings in pending.values():
            launch.check_machine(settings)
        self._states |= dict.fromkeys(pending, "waiting")
        for name in self._study.runs.keys() - pending.keys():
            update_stop_settings(self._directory / name, self._study.runs[name])

        def get_server_key(name: str) -> tuple[str, str, bool]:
            return pending[name].model, select_serving_mode(pending[name]), pending[name].is_local_training

        for name in {get_server_key(name): name for name in pending}.values():
            check_model(pending[name])
        for settings in {run.task: run for run in pending.values()}.values():
            launch.check_checkout(settings)
            resolve_interpreter(settings.program_python)

        with lock_run_directory(self._directory, is_study=True):
            (self._directory / "logs").mkdir(exist_ok=True)
            for (_, serving, trains_locally), names in groupby(sorted(pending, key=get_server_key), get_server_key):
                with ExitStack() as stack:
                    runs = {name: pending[name] for name in names}
                    if serving == "managed" and not trains_locally:  # a run that trains starts its own server
                        urls = stack.enter_context(start_vllm(next(iter(runs.values())), self._directory))
                        update = {"endpoint": urls}
                        runs = {name: reserve_vllm_cores(run).model_copy(update=update) for name, run in runs.items()}
                    self._run_in_parallel(runs, get_max_parallel_runs(self._study, serving, trains_locally))
        self._on_progress(self.build_table())
        self._log_warnings()
        if failures := [self._describe_failure(name) for name, state in self._states.items() if state == "failed"]:
            raise TtmeError("\n".join([f"{format_count(len(failures), 'run')} stopped early.", *failures]))

    def build_table(self) -> ProgressTable:
        for name, state in self._states.items():
            if state == "running" or name not in self._run_metrics:
                self._run_metrics[name] = self._read_run_metrics(name)
        return [(name, state, *self._run_metrics[name]) for name, state in self._states.items()]

    def _run_in_parallel(self, runs: dict[str, Settings], max_parallel: int) -> None:
        running: dict[str, Popen[bytes]] = {}
        max_parallel = min(max_parallel, len(runs), *(run.concurrency or max_parallel for run in runs.values()))
        last_progress_time = 0.0
        with ExitStack() as stack:
            try:
                while runs or running:
                    while runs and len(running) < max_parallel:
                        name = next(iter(runs))
                        settings = _divide_concurrency(runs.pop(name), max_parallel)
                        command = launch.build_run_command(settings, self._directory / name)
                        running[name] = stack.enter_context(supervise_process(command, self._get_log_path(name), {}))
                        self._states[name] = "running"
                    for name in [name for name, child in running.items() if child.poll() is not None]:
                        self._states[name] = "failed" if running.pop(name).returncode else "done"
                        self._run_metrics.pop(name, None)
                    if time.monotonic() - last_progress_time > 2:
                        last_progress_time = time.monotonic()
                        self._on_progress(self.build_table())
                    time.sleep(0.1)
            finally:
                for child in running.values():
                    child.terminate()  # signal every process before the stack waits for each one

    def _log_warnings(self) -> None:
        runs_by_warning = defaultdict(list)
        for name in (name for name, state in self._states.items() if state == "done"):
            with closing(Store.from_directory(self._directory / name)) as store:
                for warning in collect_run_warnings(store):
                    runs_by_warning[warning].append(name)
        for warning, names in runs_by_warning.items():
            logger.warning(f"{', '.join(names)}: {warning}")

    def _read_run_metrics(self, name: str) -> tuple[str, ...]:
        step_count = self._study.runs[name].steps
        steps = []
        if (self._directory / name / STORE_FILE).exists():
            with closing(Store.from_directory(self._directory / name)) as store:
                steps = store.steps.list_statistics()
        if not steps:
            return f"0/{step_count}", "", ""
        valid_share = sum(step.valid_count for step in steps) / sum(step.candidate_count for step in steps)
        best_score = steps[-1].best_score
        return f"{len(steps)}/{step_count}", f"{valid_share:.0%}", "" if best_score is None else f"{best_score:.8g}"

    def _get_log_path(self, name: str) -> Path:
        return self._directory / "logs" / f"{name}.log"

    def _describe_failure(self, name: str) -> str:
        path = self._get_log_path(name)
        errors = [line for line in path.read_text(errors="replace").splitlines() if line.startswith("error: ")]
        return f"{name}: {errors[-1].removeprefix('error: ') if errors else 'it was killed.'} See {path}."


def _divide_concurrency(settings: Settings, run_count: int) -> Settings:
    """Divide `settings.concurrency` among `run_count` runs, because the limit applies to the whole study."""
    return settings.model_copy(update={"concurrency": settings.concurrency and settings.concurrency // run_count})
