"""Formats the progress lines of search steps and RL updates."""

import time
from collections import Counter

from ttme.core.error_groups import get_cause_hint, group_errors_by_cause
from ttme.core.memory import Memory
from ttme.search.step import Step
from ttme.store import TrainingRecord
from ttme.utils.text import truncate_text
from ttme.utils.units import format_duration

MAX_DISPLAYED_CAUSES = 2


class StatusFormatter:
    """Formats step progress. The best score appears only for a finished step, because it is verified then."""

    def __init__(self, step_count: int, first_step: int, is_probe: bool) -> None:
        self._step_count = step_count
        self._first_step = first_step
        self._is_probe = is_probe
        self._start_time = time.time()
        self._printed_hints: set[str] = set()

    def format_running_step(self, step: Step) -> str:
        result_count = len(step.results)
        title = "probe" if self._is_probe else f"step {step.index} ({step.index} of {self._step_count} finished)"
        remaining = self._format_remaining_time(step.index + result_count / step.candidate_count)
        line = f"{title}  {result_count}/{step.candidate_count} evaluated, {step.valid_fraction:.0%} valid  {remaining}"
        for cause, messages in _group_errors(step)[:1]:
            line += f"  {messages.total()} failed with: {truncate_text(cause, 80)}"
        return line

    def format_finished_step(self, step: Step, best_score: float | None, memory: Memory) -> str:
        sizes = {"guidelines": memory.guidelines, "strategies": memory.strategies}
        parts = [
            f"step {step.index} ({step.index + 1} of {self._step_count} finished)",
            f"{step.valid_fraction:.0%} of {step.candidate_count} valid",
            "no score yet" if best_score is None else f"best {best_score:.8g}",
            *(f"{len(entries)} {name}" for name, entries in sizes.items() if entries),
            self._format_remaining_time(step.index + 1) if step.index + 1 < self._step_count else "",
        ]
        lines = ["  ".join(filter(None, parts))]
        if not step.valid_fraction:
            lines.append(f"warning: no candidate of step {step.index} was valid.")
        for cause, messages in _group_errors(step)[:MAX_DISPLAYED_CAUSES]:
            lines.append(f"  {messages.total()} failed with: {truncate_text(cause, 160)}")
            if (hint := get_cause_hint(messages)) and hint not in self._printed_hints:
                self._printed_hints.add(hint)
                lines.append(f"    {hint}")
        return "\n".join(lines)

    def _format_remaining_time(self, completed_steps: float) -> str:
        seconds_per_step = (time.time() - self._start_time) / (completed_steps - self._first_step)
        return f"about {format_duration(seconds_per_step * (self._step_count - completed_steps))} left"


def format_training_update(update: TrainingRecord) -> str:
    parts = [f"update {update.step}"]
    if metrics := update.metrics:
        values = {"loss": metrics.loss, "KL": metrics.kl, "gradient norm": metrics.grad_norm}
        parts += [f"{name} {value:.4g}" for name, value in values.items() if value is not None]
    return "  ".join([*parts, f"trained on {sum(update.lengths):,} tokens in {format_duration(update.seconds)}"])


def _group_errors(step: Step) -> list[tuple[str, Counter[str]]]:
    error_counts = Counter(result.error for result in step.results.values() if result.score is None)
    return list(group_errors_by_cause(error_counts).items())
