"""Summarize one run. This module imports no numerical library, so that it loads quickly."""

from collections import Counter
from dataclasses import asdict, dataclass

from ttme.analysis.accounting import compute_run_seconds, sort_operations
from ttme.analysis.effects import EffectSummary
from ttme.analysis.holdouts import has_holdout, load_holdout
from ttme.analysis.prompted_guidelines import find_prompt_texts
from ttme.analysis.run_warnings import (
    MemoryCallCounts,
    collect_run_warnings,
    count_memory_calls,
    is_checkout_modified,
    is_pinned_commit,
)
from ttme.core.arms import get_arm
from ttme.core.error_groups import get_cause_hint, group_errors_by_cause
from ttme.core.memory import PRE_RUN_STEP, Guideline, Memory, Strategy
from ttme.store import BEST_CONSTRUCTION_FILE, CallTotals, HoldoutRecord, Store
from ttme.store.candidates import CandidateCounts


@dataclass(frozen=True, kw_only=True)
class FailureGroup:
    """The candidates that failed with the same cause."""

    cause: str
    count: int
    example: str  # the most common error message
    candidate: str  # the id of the latest candidate with that message
    advice: str | None  # None unless a setting is the cause
    by_branch: dict[str, int]
    by_step: dict[int, int]


@dataclass(frozen=True)
class BestResult:
    """The best result so far. Every field except `verified` is None until a step has finished."""

    score: float | None
    candidate: str | None  # the id; it starts with "seed" if no candidate has improved on the seed
    verified: bool
    construction: str | None  # the path of a JSON file
    program: str | None  # the path of a source file
    draw_count: int | None = None  # for a noisy task: `score` is the mean over this many new random seeds
    standard_error: float | None = None
    holdout_score: float | None = None  # of this program, which was selected by `score` alone
    holdout_standard_error: float | None = None  # for a noisy task
    holdout_error: str | None = None  # why `holdout_score` is None, if the task has a holdout


@dataclass(frozen=True, kw_only=True)
class GuidelineSnapshot(Guideline):
    """A guideline, and its text as the model received it."""

    prompt_text: str | None  # None if it is in no prompt


@dataclass(frozen=True, kw_only=True)
class StrategySnapshot(Strategy):
    """A strategy, and the step at which its entry was last rewritten."""

    updated: int


@dataclass(frozen=True)
class NoteCounts:
    """The number of notes: in total, filed under a strategy, and not yet filed."""

    total: int
    filed: int
    waiting: int


@dataclass(frozen=True)
class TokenTotals(CallTotals):
    """The token counts of all model calls."""

    total: int
    lost: int  # tokens of interrupted replies, which no other count includes
    by_operation: dict[str, CallTotals]


@dataclass(frozen=True, kw_only=True)
class UpdateSummary:
    """One optimizer step. A metric is None if the back end did not report it."""

    step: int
    loss: float | None = None
    kl: float | None = None
    grad_norm: float | None = None
    logprob_gap: float | None = None
    tokens: int
    seconds: float


@dataclass(frozen=True)
class TrainingSummary:
    """The RL updates of a run."""

    backend: str  # local, tinker or slime
    updates: list[UpdateSummary]


@dataclass(frozen=True, kw_only=True)
class RunSummary:
    """The output of `ttme show --json`."""

    folder: str
    framework: str
    arm: str
    model: str
    seed: int
    steps: int
    task: str
    language: str
    maximize: bool
    steps_done: int
    stopped: dict[str, str] | None  # the `rule` that stopped the run early, and the `reason`
    started_from: str | None  # the digest of the initial solution that replaced the seed
    seconds: float
    seed_score: float | None
    seed_holdout: HoldoutRecord | None  # None if the task has no holdout
    best: BestResult
    candidates: CandidateCounts
    under_way: int  # the number of those candidates that are in an unfinished step
    failures: list[FailureGroup]
    guidelines: list[GuidelineSnapshot]
    strategies: list[StrategySnapshot]
    effects: list[EffectSummary]  # empty unless the method tests its entries
    state: str  # any other state that the method reports
    notes: NoteCounts
    memory_calls: dict[str, MemoryCallCounts]
    tokens: TokenTotals
    training: TrainingSummary | None  # None in a frozen arm
    incidents: dict[str, int]
    modified: bool
    is_pin: bool
    warnings: list[str]


def summarize_run(store: Store) -> RunSummary:
    with store.begin_snapshot():
        settings = store.metadata.settings
        memory = store.memories.get_memory_after()
        waiting = len(memory.waiting)
        strategies = store.memories.list_strategies_with_steps()
        prompt_texts = find_prompt_texts(store, _get_created_steps(store, memory))
        return RunSummary(
            folder=str(store.directory.absolute()),
            **{key: settings[key] for key in ("framework", "arm", "model", "seed", "steps")},
            task=store.metadata.task.name,
            language=store.metadata.language,
            maximize=store.metadata.task.maximize,
            steps_done=store.steps.finished_count,
            stopped=store.metadata.stopped,
            started_from=store.metadata.start.get("digest"),
            seconds=compute_run_seconds(store),
            seed_score=store.metadata.seed_score,
            seed_holdout=load_holdout(store, store.metadata.seed.get("id")) if has_holdout(store) else None,
            best=_load_best_result(store),
            candidates=store.candidates.get_counts(),
            under_way=store.candidates.get_counts(start_step=store.steps.finished_count).total,
            failures=load_failure_groups(store),
            guidelines=[
                GuidelineSnapshot(**vars(guideline), prompt_text=prompt_texts.get(guideline.text))
                for guideline in memory.guidelines or ()
            ],
            strategies=[StrategySnapshot(**asdict(strategy), updated=step) for strategy, step in strategies],
            effects=[
                EffectSummary(**vars(effect), prompt_text=prompt_texts.get(effect.text)) for effect in memory.effects
            ],
            state=memory.text,
            notes=NoteCounts(len(memory.notes), len(memory.notes) - waiting, waiting),
            memory_calls=count_memory_calls(store),
            tokens=_load_token_totals(store),
            training=_load_training_summary(store),
            incidents=store.events.count_events(),
            modified=is_checkout_modified(store),
            is_pin=is_pinned_commit(store),
            warnings=collect_run_warnings(store),
        )


def _get_created_steps(store: Store, memory: Memory) -> dict[str, int]:
    """Return the step that created each guideline of `memory`, including the retired ones among its effects."""
    history = store.memories.get_guideline_history().values() if memory.effects else ()
    steps = {guideline.text: guideline.created for guidelines in history for guideline in guidelines}
    tested = {
        effect.text: steps.get(effect.text, PRE_RUN_STEP) for effect in memory.effects if effect.kind == "guideline"
    }
    return tested | {guideline.text: guideline.created for guideline in memory.guidelines or ()}


def _load_best_result(store: Store) -> BestResult:
    best = store.steps.get_best_after(store.steps.finished_count - 1)
    if not store.steps.finished_count or best.id is None:
        return BestResult(score=None, candidate=None, verified=False, construction=None, program=None)
    is_directory_task = store.metadata.task.is_folder  # its programs can access the evaluator, and have no construction
    holdout = load_holdout(store, best.id)
    return BestResult(
        score=best.score,
        candidate=best.id,
        verified=not (is_directory_task or store.metadata.noisy),
        construction=None if is_directory_task else str(store.directory.absolute() / BEST_CONSTRUCTION_FILE),
        program=str(store.best_program_path.absolute()),
        draw_count=len(best.draws) or None,
        standard_error=best.standard_error,
        holdout_score=holdout.score,
        holdout_standard_error=holdout.standard_error,
        holdout_error=holdout.error if holdout.score is None and has_holdout(store) else None,
    )


def _load_training_summary(store: Store) -> TrainingSummary | None:
    settings = store.metadata.settings
    if not get_arm(settings["arm"]).has_training:
        return None
    updates = []
    for record in store.steps.list_training_records():
        names = ("loss", "kl", "grad_norm", "logprob_gap") if record.metrics else ()
        metrics = {name: getattr(record.metrics, name) for name in names}
        updates.append(UpdateSummary(step=record.step, tokens=sum(record.lengths), seconds=record.seconds, **metrics))
    backend = settings["training"]["backend"]
    return TrainingSummary("slime" if backend == "auto" else backend, updates)  # only ThetaEvolve leaves it unresolved


def _load_token_totals(store: Store) -> TokenTotals:
    totals = store.calls.get_totals()
    sums = {
        key: sum(getattr(total, key) for total in totals.values()) for key in ("calls", "prompt", "cached", "reply")
    }
    return TokenTotals(
        **sums,
        total=sums["prompt"] + sums["reply"],
        lost=sum(int(event.detail) for event in store.events.list_events("resampled")),
        by_operation={operation: totals[operation] for operation in sort_operations(totals)},
    )


def load_failure_groups(store: Store) -> list[FailureGroup]:
    """Return a group for each cause of failure, the most common first."""
    rows = store.candidates.list_failure_counts()
    error_counts: Counter[str] = Counter()
    for row in rows:
        error_counts[row.error] += row.candidate_count
    causes = group_errors_by_cause(error_counts)
    cause_by_message = {message: cause for cause, messages in causes.items() for message in messages}
    branch_counts: dict[str, Counter[str]] = {cause: Counter() for cause in causes}
    step_counts: dict[str, Counter[int]] = {cause: Counter() for cause in causes}
    for row in rows:
        branch_counts[cause_by_message[row.error]][row.branch] += row.candidate_count
        step_counts[cause_by_message[row.error]][row.step] += row.candidate_count
    latest_ids = {row.error: row.example_id for row in rows}
    return [
        FailureGroup(
            cause=cause,
            count=messages.total(),
            example=(example := messages.most_common(1)[0][0]),
            candidate=latest_ids[example],
            advice=get_cause_hint(messages),
            by_branch=dict(branch_counts[cause]),
            by_step=dict(step_counts[cause]),
        )
        for cause, messages in causes.items()
    ]
