"""Load and format one candidate's prompt, reply, code and evaluation result."""

from dataclasses import dataclass
from typing import Any

from ttme.analysis.export import get_hidden_results
from ttme.exceptions import UsageError
from ttme.store import CandidateRecord, Store
from ttme.store.probe import ProbeDesign
from ttme.utils.text import compute_diff, escape_control_chars


@dataclass(frozen=True, kw_only=True)
class CandidateDetails:
    """The output of `ttme show RUN CANDIDATE --json`."""

    id: str
    step: int
    parent: str
    parent_score: float | None
    branch: str
    strategy: str | None
    condition: str | None  # None outside a probe
    valid: bool
    score: float | None
    improved: bool
    seconds: float
    prompt: str
    direction: str
    reply: str
    diff: str
    code: str
    output: str
    metrics: dict[str, Any]
    feedback: str
    error: str
    detail: str
    private_metrics: dict[str, Any]
    holdout_score: float | None
    holdout_metrics: dict[str, Any]
    holdout_error: str | None

    @property
    def outcome_text(self) -> str:
        parent = "which failed" if self.parent_score is None else f"which scored {self.parent_score:.10g}"
        branch = "direct" if self.branch == "direct" else f"guided by {self.strategy or 'a new idea'}"
        branch += f", in the condition {self.condition}" if self.condition else ""
        result = "It failed" if self.score is None else f"It scored {self.score:.10g}"
        return f"From {self.parent}, {parent}; {branch}. {result}{', and beat its parent' * self.improved}."

    @property
    def sections(self) -> dict[str, str]:
        """The non-empty texts by title, in chronological order."""
        holdout = self.holdout_error or ("" if self.holdout_score is None else f"score: {self.holdout_score:.10g}")
        texts = {
            "Prompt": self.prompt,
            "Direction": self.direction,
            "Reply": self.reply,
            "Diff": self.diff,
            "Output": self.output,
            "Metrics and feedback": f"{_format_metrics(self.metrics)}\n{self.feedback}".strip(),
            "Error": f"{self.error}\n{self.detail}".strip(),
            "Private metrics": _format_metrics(self.private_metrics),
            "Held-out evaluation": f"{holdout}\n{_format_metrics(self.holdout_metrics)}".strip(),
        }
        return {title: text for title, text in texts.items() if text}


def _format_metrics(metrics: dict[str, Any]) -> str:
    return "; ".join(f"{name}: {value}" for name, value in metrics.items())


def load_candidate_details(store: Store, candidate_id: str) -> CandidateDetails:
    if not (candidate := store.candidates.find_candidate(candidate_id)):
        hint = "An id is a step and a position, such as 0-3."
        raise UsageError(f"{store.directory} has no candidate {candidate_id}. {hint}")
    get_text = store.blobs.get_text
    calls = store.calls.list_candidate_calls(candidate_id)
    metrics, feedback = store.assessments.get_assessment(candidate_id)
    probe = ProbeDesign.from_store(store)
    copied_fields = ("id", "step", "parent", "parent_score", "branch", "strategy", "score", "seconds")
    fields = {field: getattr(candidate, field) for field in copied_fields}
    fields |= {field: get_text(getattr(candidate, field)) for field in ("direction", "code", "output", "detail")}
    return CandidateDetails(
        **fields,
        **get_hidden_results(store, candidate_id),
        condition=probe.get_condition(candidate.position) if probe else None,
        valid=candidate.score is not None,
        improved=bool(candidate.improved),
        prompt=get_text(calls[0].prompt) if calls else "",
        reply="\n[The answer was forced here.]\n".join(get_text(call.reply) for call in calls),
        diff=compute_parent_diff(store, candidate),
        metrics=dict(metrics),
        feedback=feedback,
        error=candidate.error or "",
    )


def compute_parent_diff(store: Store, candidate: CandidateRecord) -> str:
    """Return the diff from the parent's code to that of `candidate`, or "" if the reply contained no program."""
    code = store.blobs.get_text(candidate.code)
    return code and compute_diff(store.blobs.get_text(store.parents.get_code_digest(candidate)), code)


def format_candidate_details(details: CandidateDetails) -> str:
    parts = [f"==== {title} ====\n{text.rstrip()}\n" for title, text in details.sections.items()]
    return escape_control_chars("\n".join([*parts, f"Candidate {details.id}. {details.outcome_text}"]))
