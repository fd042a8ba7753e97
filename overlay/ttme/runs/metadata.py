"""Creates a run's store, and records the versions, hardware and prompts of each launch."""

import os
import platform
import time
from contextlib import closing
from datetime import date
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from ttme.core.memory import PRE_RUN_STEP, Memory
from ttme.core.memory_file import format_memory
from ttme.execution.paper_environment import RECORDED_LIBRARIES, read_program_versions
from ttme.inference.errors import redact_arguments
from ttme.inference.hub import read_config
from ttme.inference.placement import list_gpus
from ttme.runs import stored_inputs
from ttme.runs.directory import check_run_identity, has_source_changed, list_identity_changes, open_store_if_started
from ttme.runs.initial_memory import load_initial_memory
from ttme.runs.initial_solution import load_initial_solution
from ttme.runs.spec import RunSpec
from ttme.runs.task_copy import delete_task_copy, save_task_copy
from ttme.store import STORE_FILE, Store, compute_digest, encode_text
from ttme.tasks.secrets import redact_source
from ttme.utils.files import read_text
from ttme.utils.installation import compute_source_hash
from ttme.utils.log import logger

_NUMERICAL_PACKAGES = ("numpy", "scipy", "cvxpy", "joblib")
_MODEL_PACKAGES = ("torch", "transformers", "tokenizers", "tinker", "peft", "vllm")
_RECORDED_PACKAGES = sorted(("ttme", "ray", *_NUMERICAL_PACKAGES, *_MODEL_PACKAGES))


def _create_or_reuse_store(spec: RunSpec, metadata: dict[str, Any], audit: dict[str, Any]) -> Store:
    """Create the store, or reuse one from a failed launch of the same run, which caches the seed program's result."""
    run_directory, template, method = spec.run_directory, spec.chat_template, spec.method_file
    model = {
        "id": spec.settings.model,
        "revision": template.directory.name if template and template.directory.parent.name == "snapshots" else None,
        "config": template and read_config(template.directory),
    }
    today = template.prompt_date if template else date.today()
    metadata = metadata | {"model": model, "upstream": audit, "date": today.isoformat()}
    memory = load_initial_memory(spec.settings)
    metadata["inherited"] = memory and compute_digest(encode_text(format_memory(memory)))
    metadata["method_source"] = method and redact_source(method.source)
    metadata["method_helpers"] = method and {name: redact_source(text) for name, text in method.helpers.items()}
    metadata["task_selection"] = "referenced"  # store format 3 or older copied every file of a task directory
    metadata |= {"language": spec.task.language.name, "program_suffix": spec.task.language.suffix}
    store = Store.from_directory(run_directory, is_writable=True) if (run_directory / STORE_FILE).exists() else None
    if not store or list_identity_changes(store, metadata) or load_initial_solution(store) != spec.initial_solution:
        delete_task_copy(run_directory)
        store = Store.create_store(run_directory, metadata | {"starts": []})
    if spec.initial_solution:
        with store.begin_transaction():
            spec.initial_solution.save_to_store(store)
    if memory:
        with store.begin_transaction():
            store.memories.put_memory(PRE_RUN_STEP, memory, Memory())
    return store


def record_launch(spec: RunSpec, audit: dict[str, Any], **launch_info: Any) -> None:
    identity, settings = spec.get_identity(), spec.settings
    store = open_store_if_started(spec.run_directory, is_writable=True) or _create_or_reuse_store(spec, identity, audit)
    save_task_copy(spec.run_directory, spec.task)
    stored_inputs.trust_inputs(settings.python, spec.method_file.source if spec.method_file else None)
    stored_inputs.trust_sandbox_paths(settings.sandbox_paths)
    metadata = store.metadata
    with closing(store), store.begin_transaction():
        metadata.put_documents(stopped=None)
        if spec.probe:
            spec.probe.initialize_store(store)
        check_run_identity(store, {"upstream": {"commit": audit["commit"]}})
        prompt_versions = metadata.prompt_versions
        for name, digest in spec.templates.hashes.items():
            prompt_versions.setdefault(name, {})[digest] = spec.templates.texts[name]
        metadata.put_documents(prompt_versions=prompt_versions)
        if has_source_changed(store):
            changed = [name for name, digest in identity["prompts"].items() if metadata.prompts.get(name) != digest]
            prompts = f", and so have its prompts ({', '.join(changed)})" if changed else ""
            logger.info(f"note: TTME's source has changed since this run last started{prompts}. The run records that.")
            metadata.put_documents(prompts=identity["prompts"])
        if not audit["clean"]:
            metadata.put_documents(upstream=audit)
        versions = {name: package.version for name in _RECORDED_PACKAGES for package in distributions(name=name)}
        program_versions = read_program_versions(settings.program_python)
        last_launch = metadata.starts[-1] if metadata.starts and store.steps_begun else {}
        if changes := _list_version_changes(last_launch, program_versions):
            logger.info(f"note: programs now get other versions than when this run last started: {', '.join(changes)}.")
        launch = {
            "time": time.time(),
            "versions": versions | {"python": platform.python_version()},
            "program_versions": program_versions,
            "hardware": {
                "cpu": _read_cpu_model(),
                "cores": len(os.sched_getaffinity(0)),
                "gpus": [gpu.name for gpu in list_gpus()],
            },
            "clean": audit["clean"],
            "source": compute_source_hash(),
            "vllm_flags": redact_arguments(settings.vllm_flags) or None,
            "python": settings.python,
            "sandbox_paths": settings.sandbox_paths,
            "memory_mb": settings.limits.memory_mb,
        }
        metadata.put_documents(starts=[*metadata.starts, launch | launch_info], settings=identity["settings"])


def _list_version_changes(last_launch: dict[str, Any], versions: dict[str, str]) -> list[str]:
    # Store format 3 or older has only TTME's library versions. Programs used those too, unless --python was set.
    legacy_versions = {} if last_launch.get("python") else last_launch.get("versions", {})
    previous = last_launch.get("program_versions") or legacy_versions
    current = {name: versions.get(name, "missing") for name in ("python", *RECORDED_LIBRARIES) if name in previous}
    return [f"{name} {previous[name]} is now {current[name]}" for name in current if previous[name] != current[name]]


def update_launch_record(store: Store, launch_info: dict[str, Any]) -> None:
    """Merge `launch_info`, which is known only once the model server responds, into the latest launch record."""
    *earlier, latest = store.metadata.starts
    store.metadata.put_documents(starts=[*earlier, latest | launch_info])


def _read_cpu_model() -> str:
    lines = read_text(Path("/proc/cpuinfo"), 2**24).splitlines()
    return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
