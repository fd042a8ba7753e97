"""The machine checks of `ttme doctor`, each with a hint for fixing a failure."""

import math
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ttme.analysis.cost.estimate import estimate_run_cost
from ttme.analysis.cost.throughput import ThroughputProfile
from ttme.config.settings import Settings
from ttme.core.framework_defaults import load_framework_defaults
from ttme.evaluation.protected_paths import check_protected_paths
from ttme.exceptions import TtmeError
from ttme.execution.paper_environment import get_environment_directory, is_environment_built
from ttme.execution.sandbox.selection import select_sandbox
from ttme.execution.types import Job
from ttme.inference.managed_vllm import find_vllm
from ttme.inference.placement import list_gpus
from ttme.inference.types import Request
from ttme.inference.vllm import ExpectedModel, VllmEndpoint, VllmReplica
from ttme.runner.estimation import Assumptions, estimate_runs
from ttme.runner.launch import disable_telemetry, list_missing_requirements
from ttme.runner.memory_requirements import get_memory_requirements
from ttme.runs.directory import get_default_run_directory
from ttme.search.event_loop import EventLoopThread
from ttme.search.serving import open_executor, open_model
from ttme.search.trainers import open_tinker_trainer
from ttme.tasks.catalog import get_task_name
from ttme.upstream.audit import audit_checkout
from ttme.upstream.checkout import find_checkout
from ttme.utils.installation import format_install_command, require_extras
from ttme.utils.log import suppress_logging
from ttme.utils.units import format_bytes, format_duration

FREE_SOLVERS = ("CBC", "CVXOPT", "GLOP", "GLPK", "PDLP", "SCIP", "ECOS")
LICENSED_SOLVERS = ("GUROBI", "MOSEK", "XPRESS")

CheckStatus = Literal["ok", "note", "fail"]  # a note limits what can run here; a failure stops a run


@dataclass(frozen=True)
class CheckResult:
    """The result of one check."""

    name: str
    status: CheckStatus
    detail: str
    hint: str = ""


def run_checks(planned_runs: list[Settings]) -> Iterator[CheckResult]:
    """Yield the results for `planned_runs`. The first run supplies the endpoint, model, context, sandbox and cores."""
    settings = planned_runs[0]
    yield from map(_check_checkout, load_framework_defaults())
    for name, check in (("sandbox", _check_sandbox), ("endpoint", _check_endpoints)):
        try:
            yield from check(settings)
        except TtmeError as error:
            yield CheckResult(name, "fail", str(error))
    yield _check_gpus()
    yield from _check_training(planned_runs)
    yield _check_disk_space(planned_runs)
    yield _check_memory(planned_runs)
    yield _check_step_duration(planned_runs)


def _check_checkout(framework: str) -> CheckResult:
    bootstrap_hint = f"Run `ttme bootstrap {framework}`, with --source if GitHub is unreachable."
    if not (checkout := find_checkout(framework, should_allow_release=True)):
        return CheckResult(framework, "note", "no checkout yet", bootstrap_hint)
    if not (report := audit_checkout(checkout)).is_clean:
        return CheckResult(framework, "fail", report.problems[0], f"Undo that in {checkout.path}. See `ttme audit`.")
    if checkout.kind == "release":
        return CheckResult(framework, "note", "the release alone, which lacks the paper's tasks", bootstrap_hint)
    if not checkout.is_pin:
        return CheckResult(framework, "note", f"at {checkout.commit[:12]}, not the pin", "Bootstrap it at the pin.")
    return CheckResult(framework, "ok", f"at the pin, {checkout.commit[:12]}, and patched")


def _check_sandbox(settings: Settings) -> list[CheckResult]:
    """Run a sandboxed program that lists the solvers it can import."""
    require_extras(["ray"] if settings.ray else [])
    check_protected_paths(settings.sandbox_paths, settings.task)
    is_built = is_environment_built()
    event_loop = EventLoopThread()
    job = Job({"main.py": b"print('ran')\nimport cvxpy\nprint(*cvxpy.installed_solvers())"}, timeout_seconds=300)
    task = {"framework": "tttdiscover", "task": "erdos" if is_built else "demo"}
    with open_executor(settings.model_copy(update=task), event_loop) as executor:
        words = event_loop.run(executor.run_job(job)).stdout.split()
    if "ran" not in words:
        raise TtmeError("A program that prints one word failed in the sandbox. Try --set sandbox=landlock.")
    location = f"on Ray at {settings.ray}" if settings.ray else select_sandbox(settings.sandbox)
    sandbox = CheckResult("sandbox", "ok", location)
    if not is_built:
        hint = "Run `ttme bootstrap tttdiscover`, or start such a task."
        return [sandbox, CheckResult("solvers", "note", "the environment of the paper's programs is not built", hint)]
    missing = [name for name in FREE_SOLVERS if name not in words]
    unlicensed = [name for name in LICENSED_SOLVERS if name not in words]
    detail = f"TTT-Discover's prompts offer these, which are missing: {', '.join(missing + unlicensed) or 'none'}"
    hint = f"Remove {get_environment_directory()}, and run `ttme bootstrap tttdiscover`. " if missing else ""
    if unlicensed:
        hint += f"{', '.join(unlicensed)} need licences."
    return [sandbox, CheckResult("solvers", "note" if missing else "ok", detail, hint)]


def _check_endpoints(settings: Settings) -> list[CheckResult]:
    if not settings.endpoint:
        return [CheckResult("endpoint", "note", "none given", "Pass --endpoint URL and --model ID to check one.")]
    check = _check_chat_server if settings.api == "chat" else _check_vllm_server
    short_timeouts = {"silence_seconds": 60, "outage_seconds": 2}
    return [check(settings.model_copy(update=short_timeouts | {"endpoint": (url,)})) for url in settings.endpoint]


def _check_vllm_server(settings: Settings) -> CheckResult:
    event_loop = EventLoopThread()
    model = ExpectedModel(settings.model, settings.context)
    replica = VllmReplica(settings.endpoint[0], model, settings.silence_seconds)
    endpoint = VllmEndpoint([replica], outage_seconds=settings.outage_seconds)
    try:
        with suppress_logging():
            event_loop.run(endpoint.generate_completion(Request([100, 101, 102], 4, 1.0, 0, stop_tokens=[])))
    finally:
        event_loop.cancel_tasks(endpoint.close())
    return CheckResult("endpoint", "ok", f"serves {settings.model}, {settings.context} tokens or more, with token ids")


def _check_chat_server(settings: Settings) -> CheckResult:
    with suppress_logging(), open_model(settings, None, EventLoopThread(), Path()) as model:
        detail = "answers as {model}, with a context of {context:,} tokens".format_map(model.metadata["server"])
        if model.llm_client.context_window < settings.context:
            return CheckResult("endpoint", "note", detail, f"The paper's runs have {settings.context:,}.")
        return CheckResult("endpoint", "ok", detail)


def _check_gpus() -> CheckResult:
    if not (names := [gpu.name for gpu in list_gpus()]):
        return CheckResult("GPUs", "note", "none", "The paper's models need --endpoint, or a machine with a GPU.")
    detail = f"{len(names)} x {names[0]}"
    if not find_vllm():
        hint = f"Pass --endpoint, or run: {format_install_command('vllm')}"
        return CheckResult("GPUs", "note", f"{detail}, but no vLLM", hint)
    return CheckResult("GPUs", "ok", detail)


def _check_training(planned_runs: list[Settings]) -> Iterator[CheckResult]:
    """Yield, for the first planned run of each framework, what its RL arm costs and what it lacks."""
    if not planned_runs[0].is_rl_arm:
        yield CheckResult("training", "note", "not checked", "Pass --arm ttt to check an RL arm.")
        return
    for framework in dict.fromkeys(run.framework for run in planned_runs):
        settings = next(run for run in planned_runs if run.framework == framework)
        report = estimate_runs(Path(), {get_default_run_directory(settings): settings}, Assumptions())
        assert report.training
        detail = (
            f"{get_task_name(settings.task)} on {framework}: {report.training.backends[0]}. The run takes about "
            f"{format_duration(report.seconds)} and {format_bytes(report.disk_bytes)} of disk. "
            f"Training takes {report.training.format_summary()}"
        )
        missing = list_missing_requirements(settings)
        hint = "\n".join(f"It needs {requirement}" for requirement in missing)
        yield CheckResult("training", "fail" if missing else "ok", detail, hint)
        if settings.training.backend == "tinker" and not missing:
            yield _check_training_server(settings)


def _check_training_server(settings: Settings) -> CheckResult:
    disable_telemetry()
    try:
        with open_tinker_trainer(settings.model_copy(update={"outage_seconds": 20}), EventLoopThread()):
            return CheckResult("trainer", "ok", f"trains {settings.model}, and returns prompt log-probabilities")
    except TtmeError as error:
        return CheckResult("trainer", "fail", str(error))


def _check_disk_space(planned_runs: list[Settings]) -> CheckResult:
    free_bytes = shutil.disk_usage(Path.cwd()).free
    records = [run.to_record() for run in planned_runs]
    costs = [estimate_run_cost(record, None, ThroughputProfile.from_settings(record, 1, ""), 1) for record in records]
    required_bytes = max(cost.disk_bytes for cost in costs)
    detail = f"{format_bytes(free_bytes)} free here, and a run takes up to {format_bytes(required_bytes)}"
    if required_bytes < free_bytes:
        return CheckResult("disk", "ok", detail)
    return CheckResult("disk", "fail", detail, "Free disk space, or put --out on another disk.")


def _check_memory(planned_runs: list[Settings]) -> CheckResult:
    largest_run = max(planned_runs, key=lambda run: get_memory_requirements(run).typical_bytes)
    requirements = get_memory_requirements(largest_run)
    detail = f"on {get_task_name(largest_run.task)}, {requirements.format_summary()}"
    if requirements.feasible_concurrency == requirements.concurrency:
        return CheckResult("memory", "ok", detail)
    hint = "The other programs are queued." if requirements.feasible_concurrency else "It needs a larger machine."
    return CheckResult("memory", "note", detail, hint)


def _check_step_duration(planned_runs: list[Settings]) -> CheckResult:
    cores = planned_runs[0].cores or len(os.sched_getaffinity(0))
    batch_counts = [math.ceil(run.parents * run.candidates / cores) for run in planned_runs]
    durations = []
    for run, batch_count in zip(planned_runs, batch_counts, strict=True):
        duration = format_duration(batch_count * run.budget)
        durations.append(f"{get_task_name(run.task)} on {run.framework} ({run.parents * run.candidates}) {duration}")
    detail = f"if all of a step's programs use their budget, {cores} cores take: {', '.join(durations)}"
    if max(batch_counts) > 8:
        return CheckResult("step time", "note", detail, "Add cores with --ray. --dry-run estimates a whole run's time.")
    return CheckResult("step time", "ok", detail)
