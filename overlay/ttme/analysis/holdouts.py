"""Load and format held-out scores, so that a failed or missing evaluation is always stated."""

from ttme.store import HoldoutRecord, Store
from ttme.utils.text import collapse_whitespace, truncate_text

NOT_EVALUATED = HoldoutRecord(None, "not evaluated")
MAX_ERROR_CHARS = 200


def has_holdout(store: Store) -> bool:
    return bool(store.metadata.holdout or store.holdouts.list_holdouts())


def load_holdout(store: Store, candidate_id: str | None) -> HoldoutRecord:
    """Return the held-out evaluation of `candidate_id`. If it has no score, its `error` says why."""
    if not (holdout := store.holdouts.find_holdout(candidate_id)):
        return NOT_EVALUATED
    if holdout.score is None:
        return HoldoutRecord(None, f"failed: {truncate_text(collapse_whitespace(holdout.error), MAX_ERROR_CHARS)}")
    return holdout


def format_holdout(holdout: HoldoutRecord, format_spec: str) -> str:
    return holdout.error if holdout.score is None else format(holdout.score, format_spec)
