"""Rebuilds results, parents with their lineage, and outcomes from the store."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ttme.core.packed import PackedData
from ttme.evaluation.result import EvaluationResult
from ttme.methods.types import Direction, Hop, Outcome, Parent, Trial
from ttme.store import Store

MAX_ANCESTORS = 6
MAX_TRIALS = 12


@dataclass(frozen=True)
class FixedParent:
    """A parent from an earlier run, which a framework uses instead of selecting one."""

    id: str
    result: EvaluationResult  # with the construction that its children received
    parent_score: float | None  # the score of this parent's parent


def load_result(store: Store, candidate_id: str) -> EvaluationResult | None:
    """Return the result of a candidate or a seed. Only the best seed is stored, and a user task has only one seed."""
    get_text = store.blobs.get_text
    if candidate := store.candidates.find_candidate(candidate_id):
        code, construction = get_text(candidate.code), store.blobs.get_packed(candidate.construction)
        execution = (candidate.error or "", get_text(candidate.detail), get_text(candidate.output), candidate.seconds)
        assessment = store.assessments.get_assessment(candidate_id)
        return EvaluationResult(code, candidate.score, construction, *execution, *assessment)
    seed = store.metadata.seed
    if not seed or (seed["id"] != candidate_id and not store.metadata.task.sha256):
        return None
    metrics, feedback = store.assessments.get_assessment(seed["id"])
    seed_result = store.metadata.seed_result
    # The archive holds a noisy seed's first score, not the reported mean.
    score = seed_result["score"] if store.steps.get_best_after(-1).draws else seed["score"]
    averaged = None if (names := seed_result.get("averaged_metrics")) is None else tuple(names)
    result = EvaluationResult(get_text(seed["code"]), score, store.blobs.get_packed(seed["construction"]))
    return replace(result, output=seed.get("output", ""), metrics=metrics, feedback=feedback, averaged_metrics=averaged)


def load_parent_construction(store: Store, step: int, parent_index: int) -> PackedData | None:
    """Return the construction that the children of parent `parent_index` in `step` received, if it is stored."""
    if digest := store.parents.get_construction_digest(step, parent_index):
        return store.blobs.get_packed(digest)
    parent = load_result(store, store.parents.list_parents(range(step, step + 1))[parent_index].id)
    return parent.construction if parent else None


def format_candidate_output(result: EvaluationResult, is_user_task: bool) -> str:
    """Return the program's output, followed by the evaluator's metrics and feedback if `is_user_task`."""
    return f"{result.output}\n{result.assessment}".strip() if is_user_task else result.output


def attach_lineage(store: Store, step: int, parent: Parent) -> Parent:
    """Return `parent` with its output, its ancestors, and the directions tried on any of them before `step`."""
    get_text = store.blobs.get_text
    report = ""
    if result := load_result(store, parent.id):
        report = f"{format_candidate_output(result, bool(store.metadata.task.sha256))}\n{result.error}".strip()
    lineage_ids = [parent.id]
    hops: list[Hop] = []
    while len(hops) < MAX_ANCESTORS and (child := store.candidates.find_candidate(lineage_ids[-1])):
        old_code, new_code = get_text(store.parents.get_code_digest(child)), get_text(child.code)
        hops.append(Hop(old_code, new_code, child.parent_score, child.score, get_text(child.direction) or None))
        lineage_ids.append(child.parent)
    trials = tuple(
        Trial(group.strategy, get_text(group.direction), group.candidate_count, group.improved_count)
        for group in store.candidates.list_guided_groups(lineage_ids, step, MAX_TRIALS)
    )
    return replace(parent, report=report, lineage=tuple(hops), trials=trials)


def load_parents(store: Store, step: int) -> list[Parent]:
    get_text = store.blobs.get_text
    return [
        attach_lineage(store, step, Parent(row.id, get_text(row.code), row.score, statement=get_text(row.statement)))
        for row in store.parents.list_parents(range(step, step + 1))
    ]


def load_outcomes(store: Store, step: int, parents: Sequence[Parent]) -> list[Outcome]:
    get_text = store.blobs.get_text
    is_user_task = bool(store.metadata.task.sha256)
    return [
        Outcome(
            id=row.id,
            parent=parents[row.parent_slot],
            code=get_text(row.code),
            score=row.score,
            error=row.error or "",
            detail=get_text(row.detail),
            output=format_candidate_output(
                EvaluationResult("", output=get_text(row.output), metrics=metrics, feedback=feedback), is_user_task
            ),
            direction=Direction(get_text(row.direction), row.strategy) if row.branch == "guided" else None,
            metrics=metrics,
            feedback=feedback,
        )
        for row in store.candidates.list_candidates(step)
        for metrics, feedback in [store.assessments.get_assessment(row.id)]
    ]
