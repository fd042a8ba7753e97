"""Selects a probe's parents and conditions, and loads those parents from the probed run."""

import os
import random
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from ttme.config.settings import Settings
from ttme.core.arms import ADAPTIVE_ARM, ARMS, RELEASE_ARM
from ttme.core.framework_defaults import load_framework_defaults
from ttme.core.memory import Memory
from ttme.evaluation.result import EvaluationResult
from ttme.exceptions import UsageError
from ttme.methods import split
from ttme.runs.lineage import FixedParent, load_parent_construction, load_result
from ttme.store import ParentRecord, Store
from ttme.store.probe import MIN_PARENT_COUNT, ProbeDesign, compute_run_digest
from ttme.utils.text import format_count

METHOD_CONDITION = "method"  # the condition of a method that does not support ablation


@dataclass(frozen=True, kw_only=True)
class ProbeOptions:
    """The options of `ttme probe`, other than the model and the settings."""

    parents: int = 128
    candidates: int = 8  # per parent and condition
    primary_only: bool = False
    seed: int = 0
    arm: str | None = None  # a method file, or None for the run's arm
    memory_from: str | None = None


def supports_ablation(arm: str) -> bool:
    return arm in ARMS and arm not in (RELEASE_ARM, ADAPTIVE_ARM)


def build_design(
    run_store: Store,
    probe_directory: Path,
    options: ProbeOptions,
    settings: Settings,
    arm: str,
    memory: Memory | None,
    inputs_digest: str,
) -> ProbeDesign:
    """Select the parents and conditions. `memory`, from --memory-from, replaces the run's memory at every step."""
    steps = range(run_store.steps.finished_count)
    memories = {step: memory or run_store.memories.get_memory_after(step - 1) for step in steps}
    steps_with_memory = [step for step in steps if not memories[step].is_empty]
    is_ablation = supports_ablation(arm)
    if is_ablation and not steps_with_memory:
        raise UsageError(
            f"{run_store.directory} had no memory in its {format_count(len(steps), 'finished step')}, so there is "
            "nothing to probe. Try one on its parents with --memory-from RUN_OR_FILE, or a method with --arm FILE.py."
        )
    is_same_arm = arm == run_store.metadata.settings["arm"]
    eligible = [parent for parent in run_store.parents.list_parents(steps) if _is_usable_parent(run_store, parent)]
    if steps_with_memory and is_same_arm:
        eligible = [parent for parent in eligible if parent.step in steps_with_memory]
    rng = random.Random(options.seed)
    if not (distinct := _deduplicate_parents(eligible, rng)):
        raise UsageError(f"{run_store.directory} has no parent with a score at a step that can be probed.")
    parents = _sample_parents(distinct, options.parents, rng)
    conditions = _list_conditions([memories[p.step] for p in parents]) if is_ablation else ["none", METHOD_CONDITION]
    if len(conditions) == 1:
        raise UsageError("That memory has no guideline and no strategy. Name the method that it is for with --arm.")
    full = next(name for name in ("both", "strategy", "guidelines", METHOD_CONDITION) if name in conditions)
    should_replay = not is_ablation and memory is None
    planned_count = settings.parents * (parents[-1].step + 1) if should_replay else len(parents)
    guided_count = split(settings.candidates, settings.memory).count(0) if is_ablation else settings.candidates
    totals = run_store.calls.get_totals()
    memory_tokens = {name: total.prompt + total.reply for name, total in totals.items() if name != "generate"}
    return ProbeDesign(
        run=os.path.relpath(run_store.directory.resolve(), probe_directory.resolve()),
        arm=arm,
        asked=asdict(options),
        picks=[[parent.step, parent.slot] for parent in parents],
        eligible=len(distinct),
        conditions=["none", full] if options.primary_only else conditions,
        full=full,
        candidates=options.candidates,
        learning_tokens=_compute_learning_tokens(run_store, memory_tokens) if memory is None and is_same_arm else {},
        served=planned_count * max(guided_count, 1),
        copied_tokens=sum(memory_tokens.values()) if should_replay and is_same_arm else 0,
        inputs_digest=inputs_digest,
        run_step_count=len(steps),
        run_digest=compute_run_digest(run_store, len(steps)),
    )


def format_design(design: ProbeDesign) -> str:
    parents, candidates = format_count(len(design.picks), "parent"), format_count(design.candidates, "candidate")
    warning = f". It takes {MIN_PARENT_COUNT} parents to show any difference" * (len(design.picks) < MIN_PARENT_COUNT)
    return f"{parents} of {design.eligible}, with {candidates} for each of {', '.join(design.conditions)}{warning}"


def load_fixed_parents(run_store: Store, design: ProbeDesign) -> list[FixedParent]:
    parents = []
    for index, (step, slot) in enumerate(design.picks):
        parent = run_store.parents.list_parents(range(step, step + 1))[slot]
        result = load_result(run_store, parent.id) or EvaluationResult("")
        code, construction = run_store.blobs.get_text(parent.code), load_parent_construction(run_store, step, slot)
        result = replace(result, code=code, score=parent.score, construction=construction)
        candidate = run_store.candidates.find_candidate(parent.id)
        parents.append(FixedParent(f"parent-{index}", result, candidate and candidate.parent_score))
    return parents


def _is_usable_parent(run_store: Store, parent: ParentRecord) -> bool:
    """Return False if `parent` has no score to beat, or is a seed whose required construction older stores lack."""
    task, framework = run_store.metadata.task, run_store.metadata.settings["framework"]
    needs_construction = not task.is_folder and (
        task.sha256 or load_framework_defaults()[framework].passes_constructions
    )
    if parent.score is None or not (needs_construction and parent.id.startswith("seed")):
        return parent.score is not None
    return load_parent_construction(run_store, parent.step, parent.slot) is not None


def _deduplicate_parents(parents: list[ParentRecord], rng: random.Random) -> list[ParentRecord]:
    """Return one random parent per distinct program, because duplicates are not independent samples."""
    return sorted({parent.code: parent for parent in rng.sample(parents, len(parents))}.values())


def _sample_parents(parents: list[ParentRecord], count: int, rng: random.Random) -> list[ParentRecord]:
    """Sample `count` evenly spaced `parents` from a random offset, so that all are equally likely."""
    if len(parents) <= count:
        return parents
    start = rng.random()
    return [parents[int((index + start) * len(parents) / count)] for index in range(count)]


def _list_conditions(memories: list[Memory]) -> list[str]:
    """Return the conditions that `memories` support. An empty Strategy Memory counts: directions are proposed."""
    has_guidelines = any(memory.guidelines for memory in memories)
    has_strategies = any(memory.strategies is not None for memory in memories)
    possible = {
        "none": True,
        "guidelines": has_guidelines,
        "strategy": has_strategies,
        "both": has_guidelines and has_strategies,
        "placebo": has_strategies and len(memories) > 1,
    }
    return [name for name, is_possible in possible.items() if is_possible]


def _compute_learning_tokens(run_store: Store, tokens_by_operation: dict[str, int]) -> dict[str, float]:
    counts = run_store.candidates.get_counts()
    guidelines = tokens_by_operation.get("distill", 0)
    strategy = sum(tokens_by_operation.get(name, 0) for name in ("extract", "group", "consolidate"))
    per_memory = {"guidelines": guidelines / counts.total, "strategy": strategy / (counts.guided or counts.total)}
    return per_memory | {
        "both": sum(per_memory.values()),
        "placebo": per_memory["strategy"],
        METHOD_CONDITION: sum(tokens_by_operation.values()) / counts.total,
    }
