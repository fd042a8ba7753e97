"""Implements --dry-run: runs the start-up checks of a run, study or probe, and estimates its cost."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ttme.config.settings import Settings
from ttme.config.study_file import Study
from ttme.exceptions import TtmeError
from ttme.runner import launch, study
from ttme.runner.estimation import Assumptions, DryRunReport, estimate_runs
from ttme.runner.probe.design import format_design
from ttme.runner.probe.launch import PreparedProbe
from ttme.runs.directory import apply_stored_limits
from ttme.search.serving import check_model


def plan_run(settings: Settings, run_directory: Path, assumptions: Assumptions) -> DryRunReport:
    launch.disable_telemetry()
    settings = apply_stored_limits(settings, run_directory)
    if launch.check_inputs(settings, run_directory):
        return _build_report(run_directory, {}, assumptions)
    launch.check_seed(settings, run_directory)
    report = _build_report(run_directory, {run_directory: settings}, assumptions)
    with suppress(TtmeError):  # already in report.problems
        needs_checkout = settings.is_rl_arm and settings.framework_defaults.trains_in_checkout
        checkout = launch.resolve_checkout(settings).path if needs_checkout else Path()
        adapter = launch.load_adapter(settings.framework)
        report = replace(report, command=adapter.describe_command(settings, run_directory.resolve(), checkout))
    return report


def plan_study(study_config: Study, study_directory: Path, assumptions: Assumptions) -> DryRunReport:
    launch.disable_telemetry()
    unfinished = study.find_unfinished_runs(study_config, study_directory)
    runs = {study_directory / name: settings for name, settings in unfinished.items()}
    get_parallelism = partial(study.get_max_parallel_runs, study_config)
    return _build_report(study_directory, runs, assumptions, get_parallelism=get_parallelism)


def plan_probe(probe: PreparedProbe) -> DryRunReport:
    launch.disable_telemetry()
    design = probe.design
    parent_count = len(design.picks)
    guided_count = parent_count if {"strategy", "both"} & set(design.conditions) else 0
    call_counts = {"generate": parent_count * probe.settings.candidates, "select": guided_count, "adapt": guided_count}
    is_same_model = probe.settings.model == probe.run_store.metadata.settings["model"]
    assumptions = Assumptions(probe.run_store.directory if is_same_model else None)
    runs = {} if probe.is_finished else {probe.directory: probe.settings}
    report = _build_report(probe.directory, runs, assumptions, call_counts=call_counts)
    return replace(report, design=format_design(design))


def _build_report(
    output_directory: Path, runs: dict[Path, Settings], assumptions: Assumptions, **options: Any
) -> DryRunReport:
    report = estimate_runs(output_directory, runs, assumptions, **options)
    return replace(report, problems=_list_problems(list(runs.values())) + report.problems)


def _list_problems(runs: list[Settings]) -> list[str]:
    from huggingface_hub import constants

    check_model_files = partial(check_model, should_fetch_weights=constants.HF_HUB_OFFLINE)  # never downloads weights
    checks: list[tuple[Callable[[Settings], object], tuple[str, ...]]] = [
        (launch.check_machine, ("arm", "task", "model")),
        (check_model_files, ("model", "is_rl_arm")),
        (launch.check_checkout, ("task",)),
    ]
    problems = []
    for check, keys in checks:  # each check runs once per distinct value of its keys
        for settings in {tuple(getattr(run, key) for key in keys): run for run in runs}.values():
            try:
                check(settings)
            except TtmeError as error:
                problems.append(str(error))
    return list(dict.fromkeys(problems))
