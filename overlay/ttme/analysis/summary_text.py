"""Format a run summary as the text output of `ttme show`."""

from ttme.analysis.effects import EFFECTS_NOTE, EffectSummary, format_effect_cells
from ttme.analysis.holdouts import format_holdout
from ttme.analysis.run_warnings import MemoryCallCounts
from ttme.analysis.summary import (
    BestResult,
    FailureGroup,
    GuidelineSnapshot,
    RunSummary,
    TrainingSummary,
    UpdateSummary,
)
from ttme.store.events import format_event_counts
from ttme.utils import units
from ttme.utils.text import collapse_whitespace, escape_control_chars, format_count, truncate_text

MAX_ENTRIES = 8  # for each type of memory
MAX_ENTRY_CHARS = 800  # long enough to include the action at the end of a guideline
MAX_FAILURE_GROUPS = 5
MAX_UPDATE_ROWS = 6
UPDATE_COLUMNS = ("Step", "Loss", "KL", "Gradient norm", "Log-probability gap", "Tokens", "Time")


def format_summary(summary: RunSummary) -> str:
    lines = [f"{name:<13} {value}" for name, value in _build_summary_fields(summary).items() if value]
    lines += _format_updates(summary.training.updates if summary.training else [])
    lines += _format_failures(summary)
    lines += _format_entries("Guidelines", list(map(_format_guideline, summary.guidelines)))
    lines += _format_entries("Strategies", [f"{strategy.id} {strategy.summary}" for strategy in summary.strategies])
    lines += _format_effects(summary.effects)
    if summary.state:
        lines += ["", "State", f"  {truncate_text(collapse_whitespace(summary.state), MAX_ENTRY_CHARS)}"]
    if summary.warnings:
        lines += ["", *(f"Warning: {warning}" for warning in summary.warnings)]
    return escape_control_chars("\n".join(lines))


def _build_summary_fields(summary: RunSummary) -> dict[str, str | None]:
    counts, tokens, notes = summary.candidates, summary.tokens, summary.notes
    scale = "higher is better" if summary.maximize else "lower is better"
    if summary.seed_score is not None:
        scale += f"; the seed scored {summary.seed_score:.10g}"
    progress = f"{summary.steps_done} of {summary.steps} finished"
    if summary.under_way:
        progress += f", and {format_count(summary.under_way, 'candidate')} of the next, which cannot be the best yet"
    memory_calls = sum(totals.calls for operation, totals in tokens.by_operation.items() if operation != "generate")
    return {
        "Run": f"{summary.task} on {summary.framework}, arm {summary.arm}, seed {summary.seed}",
        "Model": summary.model,
        "Language": None if summary.language == "python" else summary.language,
        "Steps": progress,
        "Time": units.format_duration(summary.seconds),
        "Stopped": "by stop.{rule}: {reason}".format_map(summary.stopped) if summary.stopped else None,
        "Start": summary.started_from and f"from --start-from ({summary.started_from}), not from the task's seed",
        "Best": f"{_format_best_result(summary.best)} ({scale})",
        "Held-out": _format_holdout_scores(summary),
        "Program": summary.best.program,
        "Construction": summary.best.construction,
        "Candidates": f"{counts.total:,}: {counts.valid:,} valid, {counts.improved:,} beat their parent;"
        f" {counts.direct:,} direct, {counts.guided:,} guided ({counts.guided_by_strategy:,} by a strategy)",
        "Tokens": f"{tokens.prompt:,} prompt, {tokens.reply:,} reply, in {tokens.calls:,} calls"
        f" ({memory_calls:,} for memory)",
        "Tokens lost": f"{tokens.lost:,}, in replies that broke off" if tokens.lost else None,
        "Training": format_training_summary(summary.training) if summary.training else None,
        "Memory calls": _format_memory_calls(summary.memory_calls),
        "Notes": f"{notes.filed:,} of {notes.total:,} filed" if notes.total else None,
        "Incidents": format_event_counts(summary.incidents),
    }


def _format_best_result(best: BestResult) -> str:
    if best.score is None or best.candidate is None:
        return "none yet"
    is_seed = best.candidate.startswith("seed")
    source = "the seed, which nothing has beaten" if is_seed else f"candidate {best.candidate}"
    verification = "verified" if best.verified else "noisy" if best.construction else "by the task's own evaluator"
    if best.standard_error is not None:
        verification = f"noisy: the mean of {best.draw_count} draws, with a standard error of {best.standard_error:.2g}"
    return f"{best.score:.10g}, {verification}, from {source}"


def _format_holdout_scores(summary: RunSummary) -> str | None:
    if not summary.seed_holdout:
        return None
    best = summary.best
    text = (best.holdout_error or "none yet") if best.holdout_score is None else f"{best.holdout_score:.10g}"
    if best.holdout_standard_error is not None:
        text += f", with a standard error of {best.holdout_standard_error:.2g}"
    return f"{text} (for that best; the seed's: {format_holdout(summary.seed_holdout, '.10g')})"


def format_training_summary(training: TrainingSummary) -> str:
    tokens = sum(update.tokens for update in training.updates)
    duration = units.format_duration(sum(update.seconds for update in training.updates))
    updates = format_count(len(training.updates), "update")
    return f"{updates} on {tokens:,} tokens, in {duration} (back end: {training.backend})"


def format_update_cells(update: UpdateSummary) -> list[str]:
    """Return one cell for each of UPDATE_COLUMNS."""
    metrics = (update.loss, update.kl, update.grad_norm, update.logprob_gap)
    cells = ["-" if value is None else f"{value:.4g}" for value in metrics]
    return [str(update.step), *cells, f"{update.tokens:,}", units.format_duration(update.seconds)]


def _format_updates(updates: list[UpdateSummary]) -> list[str]:
    if not updates:
        return []
    rows = [UPDATE_COLUMNS, *map(format_update_cells, updates[-MAX_UPDATE_ROWS:])]
    widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)]
    title = "Updates" if len(updates) <= MAX_UPDATE_ROWS else f"Updates (the last {MAX_UPDATE_ROWS} of {len(updates)})"
    return ["", title, *("".join(map(str.rjust, row, widths)) for row in rows)]


def _format_memory_calls(call_counts: dict[str, MemoryCallCounts]) -> str:
    usable = [f"{name} {counts.asked - counts.failed:,} of {counts.asked:,}" for name, counts in call_counts.items()]
    retried = sum(counts.retried for counts in call_counts.values())
    return f"usable: {', '.join(usable)} ({retried:,} asked twice)" if usable else ""


def _format_failures(summary: RunSummary) -> list[str]:
    if not (groups := summary.failures):
        return []
    total = sum(group.count for group in groups)
    lines = ["", f"Failures ({total:,}), with their trend from the first step to the last"]
    for group in groups[:MAX_FAILURE_GROUPS]:
        branches = ", ".join(f"{count:,} {branch}" for branch, count in sorted(group.by_branch.items()))
        lines.append(f"  {group.count:>5,}  {truncate_text(collapse_whitespace(group.cause), 110)}")
        lines.append(f"{'':9}{_format_failure_trend(group, summary)}  {branches}; such as {group.candidate}")
        lines += [f"{'':9}{group.advice}"] if group.advice else []
    if omitted := groups[MAX_FAILURE_GROUPS:]:
        lines.append(f"  {sum(group.count for group in omitted):>5,}  of {len(omitted):,} other causes")
    return [*lines, "  To see one: ttme show RUN CANDIDATE"]


def _format_failure_trend(group: FailureGroup, summary: RunSummary) -> str:
    """Format the mean failure count per step of `group`, in up to 8 ranges of steps."""
    step_count = summary.steps_done + bool(summary.under_way)
    bin_count = min(step_count, 8)
    bins = [range(step_count * index // bin_count, step_count * (index + 1) // bin_count) for index in range(bin_count)]
    means = [sum(group.by_step.get(step, 0) for step in steps) / len(steps) for steps in bins]
    return f"[{' '.join(f'{mean:.0f}' if mean >= 10 else f'{mean:.2g}' for mean in means)}] a step;"


def _format_guideline(guideline: GuidelineSnapshot) -> str:
    if guideline.prompt_text is None:
        return f"{guideline.count}x (in no prompt so far) {guideline.text}"
    remark = f" (cut from {len(guideline.text):,} characters)" * (guideline.prompt_text != guideline.text)
    return f"{guideline.count}x{remark} {guideline.prompt_text}"


def _format_effects(effects: list[EffectSummary]) -> list[str]:
    if not effects:
        return []
    lines = ["", f"Effects ({len(effects)})"]
    for name, valid, improved, shown, withheld, probability in map(format_effect_cells, effects):
        lines.append(f"  {truncate_text(collapse_whitespace(name), MAX_ENTRY_CHARS)}")
        lines.append(f"    validity {valid}; improvement {improved}")
        lines.append(f"    shown {shown}, withheld {withheld}; probability now {probability}")
    return [*lines, f"  {EFFECTS_NOTE}"]


def _format_entries(title: str, entries: list[str]) -> list[str]:
    if not entries:
        return []
    lines = [f"  {truncate_text(collapse_whitespace(entry), MAX_ENTRY_CHARS)}" for entry in entries[:MAX_ENTRIES]]
    if len(entries) > MAX_ENTRIES:
        lines.append(f"  and {len(entries) - MAX_ENTRIES} more: see `ttme show --json` or `ttme report`")
    return ["", f"{title} ({len(entries)})", *lines]
