"""Prepares and runs a probe. A probe writes to its own directory and never modifies the probed run."""

import json
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

from ttme.config.resolution import SettingsLayer, resolve_settings
from ttme.config.settings import RuntimeSettings, Settings
from ttme.core.arms import ADAPTIVE_ARM, ARMS, RELEASE_ARM, get_arm_name, is_method_file
from ttme.core.memory import PRE_RUN_STEP, Memory
from ttme.exceptions import UsageError
from ttme.methods import Context, Method
from ttme.methods.adaptive.method import AdaptiveMethod
from ttme.methods.ttme.release import ReleaseMethod
from ttme.runner import launch
from ttme.runner.probe.design import ProbeOptions, build_design, format_design, load_fixed_parents, supports_ablation
from ttme.runner.probe.identity import ProbeInputs, find_probe_directory
from ttme.runner.probe.methods import AblationProbeMethod, BlackBoxProbeMethod
from ttme.runs import stored_inputs
from ttme.runs.directory import check_run_identity, get_start_date, lock_run_directory, open_store_if_started
from ttme.runs.initial_memory import load_initial_memory
from ttme.runs.initial_solution import load_initial_solution
from ttme.runs.method_file import MethodFile, compile_method_file, load_method_file
from ttme.runs.prompts import load_templates
from ttme.runs.spec import ProbeSpec, RunSpec
from ttme.runs.stored_inputs import load_original_task, load_run_settings
from ttme.search.serving import load_chat_template
from ttme.store import Store, compute_digest, encode_text
from ttme.store.probe import ProbeDesign
from ttme.tasks.catalog import Task
from ttme.utils.log import logger
from ttme.utils.text import flatten_dict

_API_SETTINGS = ("revision", "constrain", "chat.")
_REPLY_SETTINGS = ("reply_tokens", "temperature", "thinking", "memory.thinking", "memory.reply_")
_MODEL_SETTINGS = (*_API_SETTINGS, *_REPLY_SETTINGS, "api", "context")
_DESIGN_SETTINGS = ("framework", "arm", "steps", "parents", "candidates", "seed", "memory_from", "start_", "stop.")


@dataclass(frozen=True, kw_only=True)
class PreparedProbe:
    """The resolved inputs of a probe."""

    run_store: Store
    directory: Path
    design: ProbeDesign
    settings: Settings  # of the probe's single step
    run_settings: Settings  # with the probed run's sizes
    task: Task
    method_file: MethodFile | None
    memory: Memory | None
    is_finished: bool


def prepare_probe(
    run_store: Store, options: ProbeOptions, layers: Sequence[SettingsLayer], output_directory: Path | None
) -> PreparedProbe:
    """Resolve the probe's design, directory and settings. Raise UsageError if a user-supplied input is invalid."""
    if ProbeDesign.from_store(run_store):
        raise UsageError(f"{run_store.directory} is a probe. Pass the directory of the probed run.")
    overrides = {key: value for _, values in layers for key, value in values.items()}
    if fixed_key := next((key for key in overrides if key.startswith(_DESIGN_SETTINGS)), None):
        raise UsageError(f"A probe cannot be given the setting {fixed_key}. See `ttme probe --help` for its sizes.")
    excluded_prefixes = _MODEL_SETTINGS if "model" in overrides else _API_SETTINGS if "api" in overrides else ()
    run_settings = load_run_settings(run_store, layers, excluded_prefixes)
    method_file = _resolve_method_file(run_store, options.arm)
    arm = get_arm_name(options.arm) if options.arm else run_store.metadata.settings["arm"]
    memory = _load_probe_memory(run_settings, options, arm)
    hashed = {key: value for key, value in overrides.items() if key not in RuntimeSettings.model_fields}
    identity = json.dumps([asdict(options), hashed, method_file and method_file.sha256], sort_keys=True, default=str)
    run_directory = run_store.directory.resolve()
    base_path = run_directory.with_name(f"{run_directory.name}-probe-{compute_digest(encode_text(identity))[:6]}")
    if output_directory and output_directory.resolve().is_relative_to(run_directory):
        raise UsageError(f"A probe never modifies its run, so --out {output_directory} must be outside it.")
    inputs = ProbeInputs(run_store, options, run_settings, method_file, memory)
    directory, design, is_finished = find_probe_directory(inputs, base_path, output_directory)
    design = design or build_design(run_store, directory, options, run_settings, arm, memory, inputs.digest)
    sizes = {
        "steps": 1,
        "parents": len(design.picks),
        "candidates": design.candidates * len(design.conditions),
        "seed": int(compute_digest(f"probe {run_settings.seed} {options.seed}".encode()), 16) % 2**31,
    }
    settings = resolve_settings([("the probe", flatten_dict(run_settings.model_dump(mode="json")) | sizes)])
    return PreparedProbe(
        run_store=run_store,
        directory=directory,
        design=design,
        settings=settings,
        run_settings=run_settings,
        task=load_original_task(run_store, settings),
        method_file=method_file,
        memory=memory,
        is_finished=is_finished,
    )


def run_probe(probe: PreparedProbe) -> None:
    """Start or resume `probe` in this process, which cannot run another search."""
    launch.disable_telemetry()
    design = probe.design
    settings, checkout, report = launch.prepare_launch(probe.settings)
    with lock_run_directory(probe.directory), launch.wrap_disk_errors(probe.directory):
        spec = RunSpec(
            settings=settings,
            task=probe.task,
            templates=load_templates(settings.prompts),
            method_file=probe.method_file,
            initial_solution=load_initial_solution(probe.run_store),
            chat_template=load_chat_template(settings, get_start_date(probe.run_store.directory)),
            run_directory=probe.directory.resolve(),
            checkout=checkout.path,
            probe=ProbeSpec(
                load_fixed_parents(probe.run_store, design),
                partial(_build_method, probe),
                partial(_initialize_store, probe),
            ),
        )
        if store := open_store_if_started(probe.directory):
            with closing(store):
                check_run_identity(store, spec.get_identity(), spec.templates.builtin_names, spec)
        spec.upstream_directory.mkdir(exist_ok=True)
        logger.info(f"Probing {format_design(design)}. Its directory is {probe.directory}")
        launch.run_search(spec, report)


def _resolve_method_file(run_store: Store, arm: str | None) -> MethodFile | None:
    if arm and not is_method_file(arm):
        raise UsageError("A probe's --arm takes a method file. Leave it out to probe the run's own arm.")
    if arm:
        return load_method_file(Path(arm))
    name = run_store.metadata.settings["arm"]
    if name in ARMS:
        return None
    if run_store.metadata.method_helpers:
        raise UsageError(f"The method {name} imports local modules. Give its file: --arm FILE.py")
    if not stored_inputs.is_trusted_input(source := run_store.metadata.method_source):
        hint = "Give its file: --arm FILE.py"
        raise UsageError(f"The method {name} would run with your privileges, and has not been run here. {hint}")
    return compile_method_file(Path(f"{name}.py"), source)


def _load_probe_memory(run_settings: Settings, options: ProbeOptions, arm: str) -> Memory | None:
    """Load `options.memory_from`. For a built-in `arm`, load both memory types, even if the run used only one."""
    update = {"memory_from": options.memory_from, "arm": "ttme" if arm in ARMS else "method.py"}
    memory = load_initial_memory(run_settings.model_copy(update=update))
    if memory and memory.is_empty:
        raise UsageError(f"{options.memory_from} contains no memory that {'TTME' if arm in ARMS else arm} can use.")
    return memory and replace(memory, guidelines=memory.guidelines or None, strategies=memory.strategies or None)


def _build_method(probe: PreparedProbe, context: Context) -> Method:
    if supports_ablation(probe.design.arm):
        return AblationProbeMethod(context, probe.run_store, probe.design)
    built_in_classes = {RELEASE_ARM: ReleaseMethod, ADAPTIVE_ARM: AdaptiveMethod}
    method_class = probe.method_file.method_class if probe.method_file else built_in_classes[probe.design.arm]
    return BlackBoxProbeMethod(context, probe.run_store, probe.design, probe.run_settings, method_class)


def _initialize_store(probe: PreparedProbe, store: Store) -> None:
    """Store the design and memory. For a replay, copy the run's memory calls so that they get the same replies."""
    if ProbeDesign.from_store(store) and store.steps_begun:
        return
    store.metadata.put_documents(probe=asdict(probe.design))
    if probe.memory:
        store.memories.put_memory(PRE_RUN_STEP, probe.memory, Memory())
    for call in probe.run_store.calls.iterate_calls() if probe.design.copied_tokens else ():
        if call.candidate is None:
            store.blobs.put_text(probe.run_store.blobs.get_text(call.prompt))
            store.blobs.put_text(probe.run_store.blobs.get_text(call.reply))
            store.calls.put_call(call)
