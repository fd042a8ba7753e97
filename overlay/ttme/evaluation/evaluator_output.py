"""Parses an evaluator's output. Many evaluators catch an exception and return 0, which must not count as a score."""

import re
import reprlib
import signal
import sys
from collections.abc import Collection
from dataclasses import dataclass, replace
from statistics import mean
from typing import Any, Self

from pydantic import BaseModel, model_validator

from ttme.evaluation.diagnostics import COMMAND_ERROR_PREFIX, COMPILE_ERROR_PREFIX, Diagnostic, find_compile_error
from ttme.evaluation.protocol import get_error_hint
from ttme.evaluation.result import INVALID_PREFIX, EvaluationResult, attach_assessment, mark_failed, parse_traceback
from ttme.execution.harness.metrics import COMBINED_SCORE, PRIVATE_KEY, is_number
from ttme.utils.text import escape_surrogates, truncate_text

MAX_ARTIFACT_CHARS = 4000
_ERROR_KEYS = ("error_message", "error", "stderr", "validation_error")
_VALIDITY_KEYS = ("validity", "valid", "is_valid", "runs_successfully")
_VALIDITY_NAME = re.compile(r"(?!not?_)(\w+_)?(valid|validity|feasible|runs_successfully)(_(?!loss|err)\w+)?", re.I)


@dataclass(frozen=True)
class ScoreRule:
    """Selects the metrics that make up a program's score."""

    score_metric: str | None  # the setting of the same name
    features: Collection[str]  # metrics that are excluded from a mean
    averaged_metrics: tuple[str, ...] | None = None  # the seed's: () if it reported a score, None before it runs

    @property
    def metric_name(self) -> str:
        return self.score_metric or COMBINED_SCORE


class ExceptionInfo(BaseModel):
    """An exception in the evaluator's process."""

    type: str
    message: str
    lines: list[int | None]  # line numbers in the program
    evaluator_lines: list[int | None]

    def to_failed_result(self, result: EvaluationResult) -> EvaluationResult:
        if not self.lines and self.type in ("ValueError", "AssertionError") and self.message:
            return mark_failed(result, INVALID_PREFIX + self.message)
        failure = mark_failed(result, f"{self.type}: {self.message}".removesuffix(": "), filter(None, self.lines))
        if self.evaluator_lines and not self.lines:
            return replace(failure, detail=f"evaluator.py, line {self.evaluator_lines[-1]}")
        return failure


class CommandFailure(BaseModel):
    """The evaluator's last subprocess, which failed. It is recorded only for programs that are not in Python."""

    name: str
    exit_code: int
    stdout: str
    stderr: str

    @property
    def description(self) -> str:
        is_signal = -self.exit_code in signal.valid_signals()
        ending = f"died: {signal.strsignal(-self.exit_code)}" if is_signal else f"exited with code {self.exit_code}"
        return f"{COMMAND_ERROR_PREFIX}{self.name} {ending}"


class StageOutput(BaseModel):
    """The return value of one evaluator function, and the last exception that the function caught."""

    metrics: dict[str, Any]
    artifacts: dict[str, Any]
    caught: ExceptionInfo | None
    private_metrics: dict[str, Any] = {}

    @model_validator(mode="after")
    def _separate_private_metrics(self) -> Self:
        """Remove the "private" entries before any rule for a score or any text for the model reads the others."""
        for values in (self.artifacts, self.metrics.get("artifacts"), self.metrics):
            if isinstance(values, dict) and PRIVATE_KEY in values:
                private = values.pop(PRIVATE_KEY)
                self.private_metrics |= private if isinstance(private, dict) else {PRIVATE_KEY: private}
        return self

    @property
    def text_artifacts(self) -> dict[str, Any]:
        """The artifacts, including those that some evaluators return in `metrics`."""
        nested = self.metrics.get("artifacts")
        text_metrics = {name: value for name, value in self.metrics.items() if isinstance(value, str)}
        return text_metrics | (nested if isinstance(nested, dict) else {}) | self.artifacts

    @property
    def error_message(self) -> str:
        values = map(self.text_artifacts.get, _ERROR_KEYS)
        return next((value for value in values if isinstance(value, str) and value.strip()), "")


class EvaluatorOutput(BaseModel):
    """The contents of the result file that the harness writes."""

    stages: list[StageOutput] = []
    raised: ExceptionInfo | None = None
    rebound_name: str | None = None
    failed_command: CommandFailure | None = None

    def to_compiled_result(
        self, run_result: EvaluationResult, stderr: str, rule: ScoreRule, *, is_seed: bool
    ) -> EvaluationResult:
        """Like `to_result`, for a program that runs in a subprocess. A failure has the compiler's first error."""
        command = self.failed_command
        result = self.to_result(run_result, stderr, rule, is_seed=is_seed)
        if self.rebound_name or (result.score is not None and result.score > 0):
            return result
        is_reported = result.score is None or result.feedback.startswith(INVALID_PREFIX)
        if (is_reported or command) and (diagnostic := self._find_compile_error(f"{stderr}\n{run_result.output}")):
            return replace(mark_failed(result, COMPILE_ERROR_PREFIX + diagnostic.message), detail=diagnostic.excerpt)
        if not command or not (is_reported or result.score == 0):
            return result
        reason = self.stages[-1].error_message if self.stages else ""
        if self.raised and self.raised.type != "CalledProcessError":
            reason = result.error.removeprefix(INVALID_PREFIX)
        failure = mark_failed(result, f"{command.description}. {reason}".removesuffix(". "))
        detail = escape_surrogates(command.stderr or stderr).strip()[-500:]
        if is_seed and result.score is not None and command.exit_code == 1 and not detail:  # a checker, such as diff
            return replace(result, feedback=INVALID_PREFIX + failure.error)
        return replace(failure, detail=detail)

    def _find_compile_error(self, job_output: str) -> Diagnostic | None:
        texts = [self.failed_command.stderr, self.failed_command.stdout] if self.failed_command else []
        texts += [self.raised.message] if self.raised else []
        texts += [text for stage in self.stages[-1:] for text in stage.text_artifacts.values() if isinstance(text, str)]
        return next(filter(None, map(find_compile_error, [*texts, job_output])), None)

    def to_result(
        self, run_result: EvaluationResult, stderr: str, rule: ScoreRule, *, is_seed: bool
    ) -> EvaluationResult:
        """Return `run_result`, which holds the program's code and output, with a score or an error.

        A seed that runs but has no valid answer yet keeps its combined_score, and gets the reason as its feedback.
        A seed that lacks a package or a file fails like any other program.
        """
        if self.rebound_name:
            return mark_failed(run_result, f"The program changes {self.rebound_name}, which belongs to its evaluator")
        if self.raised:
            return self.raised.to_failed_result(run_result)
        if not self.stages:
            return mark_failed(run_result, "The evaluator gave no result")
        last_stage = self.stages[-1]
        metrics = {name: value for stage in self.stages for name, value in stage.metrics.items()}
        numbers = {name: value for name, value in metrics.items() if isinstance(value, int | float)}
        numbers.pop(rule.metric_name, None)
        texts = {name: text for stage in self.stages for name, text in stage.text_artifacts.items() if text}
        feedback = "\n".join(f"{name}: {truncate_text(str(text), MAX_ARTIFACT_CHARS)}" for name, text in texts.items())
        private = {name: value for stage in self.stages for name, value in stage.private_metrics.items()}
        result = attach_assessment(run_result, numbers | {PRIVATE_KEY: private}, feedback)
        is_combined = rule.metric_name == COMBINED_SCORE and COMBINED_SCORE in metrics
        flag = None if is_combined else _find_failure_flag(metrics, rule)
        try:
            averaged = self._list_averaged_metrics(metrics, rule)
            values = [_get_finite_metric(metrics, name) for name in averaged or [rule.metric_name]]
        except ValueError as error:
            return _explain_failure(result, last_stage, stderr, flag or str(error))
        result = replace(result, averaged_metrics=averaged)
        score = mean(values)
        if not flag and not _is_failure(last_stage, stderr + run_result.output, rule):
            return replace(result, score=score)
        failure = _explain_failure(result, last_stage, stderr, flag)
        if is_seed and is_combined and failure.error.startswith(INVALID_PREFIX) and not get_error_hint(failure.error):
            return replace(result, score=score, feedback=failure.error)
        return failure

    def _list_averaged_metrics(self, metrics: dict[str, Any], rule: ScoreRule) -> tuple[str, ...]:
        """List the metrics to average without combined_score, as OpenEvolve does: the seed's, and later stages'."""
        if rule.score_metric or COMBINED_SCORE in metrics or rule.averaged_metrics == ():
            return ()
        if rule.averaged_metrics is None:
            return _list_numeric_metrics(metrics, rule)
        names = dict.fromkeys(rule.averaged_metrics)
        seen = set(self.stages[0].metrics)
        for stage in self.stages[1:]:
            new_names = [name for name in _list_numeric_metrics(stage.metrics, rule) if name not in seen]
            names |= dict.fromkeys(new_names if names.keys().isdisjoint(new_names) else ())
            seen |= stage.metrics.keys()
        return tuple(names)


def _list_numeric_metrics(metrics: dict[str, Any], rule: ScoreRule) -> tuple[str, ...]:
    names = [name for name, value in metrics.items() if is_number(value) and str(value) != "nan"]
    return tuple([name for name in names if name not in rule.features] or names)


def _get_finite_metric(metrics: dict[str, Any], name: str) -> float:
    if name not in metrics:
        available = truncate_text(", ".join(metrics), 150) or "an empty dict"
        raise ValueError(f"the evaluator gave no {name}, only {available}")
    value = metrics[name]
    if not isinstance(value, int | float) or not abs(value) <= sys.float_info.max:
        raise ValueError(f"the evaluator gave {name} = {reprlib.repr(value)}, which is not one finite real number")
    return float(value)


def _find_failure_flag(metrics: dict[str, Any], rule: ScoreRule) -> str | None:
    """Describe a metric that reports a failure. Only a combined_score can be assumed to account for one."""
    for name, value in metrics.items():
        is_error = name in ("error", "timeout") and (value is True or (name == "error" and value == 1))
        is_invalid = value == 0 and _VALIDITY_NAME.fullmatch(name)
        if (is_error or is_invalid) and name != rule.score_metric:
            return f"the evaluator reports {name} = {value}"
    return None


def _is_failure(stage: StageOutput, output: str, rule: ScoreRule) -> bool:
    """Return whether `stage` failed. A positive combined_score never counts as one: it may be partial credit."""
    if stage.error_message and (rule.score_metric or COMBINED_SCORE not in stage.metrics):
        return True
    names = [rule.metric_name] if rule.metric_name in stage.metrics else _list_numeric_metrics(stage.metrics, rule)
    total = sum(stage.metrics[name] for name in names)  # only its sign matters
    if total > 0:
        return False
    if stage.error_message or stage.metrics.get("timeout") is True:
        return True
    if any(stage.metrics.get(key) == 0 for key in _VALIDITY_KEYS):
        return True
    is_error_fallback = len(stage.metrics) == 1 and stage.caught and stage.caught.lines
    return bool(is_error_fallback or (not total and (stage.caught or parse_traceback(output)[0])))


def _explain_failure(result: EvaluationResult, stage: StageOutput, stderr: str, reason: str | None) -> EvaluationResult:
    caught = stage.caught
    if caught and caught.lines:
        return caught.to_failed_result(result)
    exception_text, lines = parse_traceback(f"{result.output}\n")
    if not lines:
        exception_text, lines = parse_traceback(stderr)
    if lines:  # the program ran in a subprocess
        return mark_failed(result, exception_text.partition("\n")[0], lines)
    if caught and caught.message in (stage.error_message or caught.message):
        return caught.to_failed_result(result)
    reason = stage.error_message or reason or exception_text.partition("\n")[0] or "the evaluator marks it as not valid"
    return replace(mark_failed(result, INVALID_PREFIX + reason), detail=result.output[-500:])
