"""Export a run's candidates and model calls as dicts. Reads are paginated so that a live run can still write."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from ttme.store import HoldoutRecord, Store
from ttme.store.probe import ProbeDesign

ExportRecord = dict[str, Any]  # for JSON and pandas. docs/results.md lists the keys.


def iter_candidate_records(store: Store) -> Iterator[ExportRecord]:
    get_text = lru_cache(maxsize=64)(store.blobs.get_text)
    run_labels = _get_run_labels(store)
    language = store.metadata.language
    probe = ProbeDesign.from_store(store)
    for step in range(store.candidates.count_started_steps()):
        for candidate in store.candidates.list_candidates(step):
            record = candidate._asdict() | {"valid": candidate.score is not None, "improved": bool(candidate.improved)}
            del record["construction"]
            if probe:
                record["condition"] = probe.get_condition(candidate.position)
            texts = {key: get_text(record[key]) or None for key in ("direction", "detail", "output")}
            metrics, feedback = store.assessments.get_assessment(candidate.id)
            assessment = {"metrics": dict(metrics), "feedback": feedback or None}
            hidden = get_hidden_results(store, candidate.id)
            yield (
                record
                | texts
                | assessment
                | hidden
                | {"code": get_text(candidate.code), "language": language}
                | run_labels
            )


def get_hidden_results(store: Store, candidate_id: str) -> ExportRecord:
    """Return the results that the model never sees. Only a candidate that was once the best has held-out results."""
    holdout = store.holdouts.find_holdout(candidate_id) or HoldoutRecord(None)
    return {
        "private_metrics": store.private_metrics.get_metrics(candidate_id),
        "holdout_score": holdout.score,
        "holdout_metrics": dict(holdout.metrics),
        "holdout_error": holdout.error or None,
    }


def iter_call_records(store: Store) -> Iterator[ExportRecord]:
    """Yield a record for each model call, in order of completion."""
    get_text = lru_cache(maxsize=64)(store.blobs.get_text)
    run_labels = _get_run_labels(store)
    for call in store.calls.iterate_calls():
        yield call._asdict() | {"prompt": get_text(call.prompt), "reply": get_text(call.reply)} | run_labels


def _get_run_labels(store: Store) -> ExportRecord:
    """Return the fields that identify the run among the records of a study."""
    settings = {key: store.metadata.settings[key] for key in ("framework", "model", "arm", "seed")}
    return {"run": store.directory.resolve().name, "task": store.metadata.task.name} | settings
