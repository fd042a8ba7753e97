"""The result of evaluating a program, and the functions that build it from a job's output."""

import json
import math
import re
import signal
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from ttme.core.packed import PackedData
from ttme.execution.harness.metrics import MAX_DEPTH, PRIVATE_KEY
from ttme.execution.types import Job, JobResult
from ttme.utils.text import collapse_whitespace, escape_surrogates, truncate_text

INVALID_PREFIX = "Invalid result: "
SCORE_TOLERANCE = 1e-11  # relative; the rounding error of float64 verifiers is much smaller
MAX_OUTPUT_CHARS = 2000
MAX_FEEDBACK_CHARS = 20_000
MAX_METRICS = 50
MAX_PRIVATE_CHARS = 1_000_000  # as JSON. Above this, private metrics are truncated like public ones
TIMEOUT_MESSAGE = "The program was still running at its time limit of {seconds:g} s"

Metrics = Mapping[str, Any]  # finite numbers, booleans and short texts

_TRACEBACK_FRAME = re.compile(r'^  File "([^"]*)", line (\d+).*\n(?:    .*\n)*', re.MULTILINE)
_LIMIT_MESSAGES = {
    "timeout": TIMEOUT_MESSAGE,
    "memory": "The program used too much memory",
    "processes": "The program started too many processes",
    "output": "The program printed too much",
    "disk": "The program wrote too much to disk",
}


@dataclass(frozen=True)
class EvaluationResult:
    """The score or error of one candidate."""

    code: str
    score: float | None = None  # None if invalid
    construction: PackedData | None = None  # as it was scored
    error: str = ""
    detail: str = ""
    output: str = ""
    seconds: float = 0.0
    metrics: Metrics = field(default_factory=dict)  # the evaluator's measurements other than the score
    feedback: str = ""  # the evaluator's text output
    averaged_metrics: tuple[str, ...] | None = None  # the metrics whose mean is `score`; None if not recorded
    private_metrics: Metrics = field(default_factory=dict)  # stored and exported, and never shown to the model

    @property
    def assessment(self) -> str:
        """The metrics and feedback, formatted for a prompt."""
        pairs = (f"{name}: {value:{'.6g' if type(value) is float else ''}}" for name, value in self.metrics.items())
        return f"{truncate_text('; '.join(pairs), 800)}\n{truncate_text(self.feedback, 1500)}".strip()


def are_scores_close(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=SCORE_TOLERANCE)


def get_hard_timeout(budget: float) -> float:
    """Return `budget` plus TTT-Discover's margin, such as 1,100 s for a budget of 1,000 s."""
    return budget + max(budget / 10, 1)


def parse_job_result(code: str, job: Job, job_result: JobResult, preamble_line_count: int = 0) -> EvaluationResult:
    """Return an unscored result, with an error if the program failed. Line numbers exclude the preamble."""
    result = EvaluationResult(code, output=job_result.stdout[-MAX_OUTPUT_CHARS:].strip(), seconds=job_result.seconds)
    if job_result.is_successful:
        return result
    if job_result.ending != "exited":
        return replace(result, error=_LIMIT_MESSAGES[job_result.ending].format(seconds=job.timeout_seconds))
    exception_text, line_numbers = parse_traceback(job_result.stderr)
    if not exception_text:
        exit_code = job_result.exit_code
        signal_name = exit_code < 0 and signal.strsignal(-exit_code)
        error = f"The program died: {signal_name}" if signal_name else f"The program exited with code {exit_code}"
        return replace(result, error=error, detail=job_result.stderr[-500:].strip())
    return mark_failed(result, exception_text, [number - preamble_line_count for number in line_numbers])


def parse_traceback(text: str) -> tuple[str, list[int]]:
    """Return the text after the last traceback frame in `text`, and the line numbers of the frames in program.py."""
    frames = list(_TRACEBACK_FRAME.finditer(text))
    line_numbers = [int(frame[2][:9]) for frame in frames if frame[1].endswith("program.py")]
    return text[frames[-1].end() :].strip() if frames else "", line_numbers


def mark_failed(result: EvaluationResult, error: str, line_numbers: Iterable[int] = ()) -> EvaluationResult:
    lines = result.code.split("\n")
    excerpts = [f"line {n}: {truncate_text(lines[n - 1].strip(), 200)}" for n in line_numbers if 0 < n <= len(lines)]
    return replace(result, score=None, error=_format_single_line(error), detail="\n".join(excerpts[-3:]))


def mark_invalid(result: EvaluationResult, reason: object) -> EvaluationResult:
    return mark_failed(result, f"{INVALID_PREFIX}{reason}")


def attach_assessment(result: EvaluationResult, metrics: Mapping[str, Any], feedback: str) -> EvaluationResult:
    """Return `result` with truncated `metrics` and `feedback`. The entry "private" becomes its private metrics."""
    public = {name: value for name, value in metrics.items() if name != PRIVATE_KEY}
    private = metrics.get(PRIVATE_KEY, {})
    private = _sanitize_json(private if isinstance(private, dict) else {PRIVATE_KEY: private})
    if private and len(json.dumps(private)) > MAX_PRIVATE_CHARS:
        private = _truncate_metrics(private)
    feedback = truncate_text(escape_surrogates(feedback).strip(), MAX_FEEDBACK_CHARS)
    return replace(result, metrics=_truncate_metrics(public), private_metrics=private, feedback=feedback)


def _truncate_metrics(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Return the first MAX_METRICS entries. A value that is not a finite number becomes one line of text."""
    sanitized: dict[str, Any] = {}
    for name, value in islice(metrics.items(), MAX_METRICS):
        is_finite = isinstance(value, int | float) and abs(value) < 1e300
        sanitized[truncate_text(escape_surrogates(name), 80)] = value if is_finite else _format_single_line(str(value))
    return sanitized


def _sanitize_json(value: Any, depth: int = 0) -> Any:
    """Convert non-finite numbers and lone surrogates, which JSON cannot hold, to text."""
    if depth > MAX_DEPTH:
        return "…"
    if isinstance(value, dict):
        return {escape_surrogates(key): _sanitize_json(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [_sanitize_json(item, depth + 1) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return escape_surrogates(value) if isinstance(value, str) else value


def _format_single_line(text: str) -> str:
    return truncate_text(collapse_whitespace(escape_surrogates(text)), 300)
