"""Label the ideas in programs, and measure how often a selected parent combines ideas from different branches."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import NamedTuple

from ttme.analysis.ideas.labels import REPLY_PATTERN as REPLY_PATTERN
from ttme.analysis.ideas.labels import Labels, append_entry, build_prompt, compute_signature, parse_reply, read_labels
from ttme.store import Store, compute_digest

GAIN_THRESHOLD = 1e-5
MAX_VOCABULARY_SIZE = 200  # the maximum number of existing labels in a prompt
MAX_BATCH_SIZE = 32
EMPTY_CODE_DIGEST = compute_digest(b"")


class Program(NamedTuple):
    """A valid candidate, a parent or an initial state."""

    step: int  # -1 for an initial state
    code_digest: str
    parent_id: str | None
    parent_digest: str | None
    score_delta: float | None  # its score minus its parent's


class Selection(NamedTuple):
    """One selection of a parent."""

    step: int
    is_combination: bool | None  # None where the program or its parent has no labels
    has_gain: bool


@dataclass(frozen=True)
class SelectionHistory:
    """A run's parent selections, classified with one labeller's labels."""

    labeller: str
    selections: list[Selection]
    programs: list[tuple[int, bool]]  # each distinct program's first step, and whether it has labels


@dataclass(frozen=True, kw_only=True)
class CombinationRates:
    """The output of `ttme ideas`."""

    model_labelled_by: str
    share: float | None
    share_with_gain: float | None
    selections: int
    undecided: int
    programs: int
    unlabelled: int


async def label_programs(
    store: Store,
    query_model: Callable[[str], Awaitable[str | None]],
    labeller: str,
    fits_context: Callable[[str], bool],
    on_progress: Callable[[int, int], None],
) -> None:
    """Label the ideas of each distinct program that has no cached labels, oldest first.

    The calls of a batch share one vocabulary. The first batches are small, because two calls in the same batch
    cannot agree on the label for a new idea.
    """
    signature = compute_signature(labeller)
    append_entry(store.directory, {"labeller": signature})
    cached = read_labels(store.directory)
    labels: Labels = cached[1] if cached else {}
    programs = _deduplicate_programs(_load_lineage(store)[0])
    pending = [program for digest, program in programs.items() if digest not in labels]
    label_counts = Counter(name for names in labels.values() for name in names or ())
    done_count = len(programs) - len(pending)
    on_progress(done_count, len(programs))

    async def label_program(program: Program, vocabulary: list[str]) -> None:
        nonlocal done_count
        inherited = labels.get(program.parent_digest or "") or []
        code = store.blobs.get_text(program.code_digest)
        names = None
        prompt = build_prompt(code, list(dict.fromkeys(inherited + vocabulary)), fits_context, store.metadata.language)
        if prompt is not None:
            names = parse_reply(await query_model(prompt)) or parse_reply(await query_model(prompt))  # retry once
        append_entry(store.directory, {"labeller": signature, "program": program.code_digest, "ideas": names})
        labels[program.code_digest] = names
        label_counts.update(names or ())
        done_count += 1
        on_progress(done_count, len(programs))

    while pending:
        batch_size = min(MAX_BATCH_SIZE, 1 + done_count // 4)
        batch, pending = pending[:batch_size], pending[batch_size:]
        vocabulary = _select_vocabulary(label_counts)
        tasks = [asyncio.create_task(label_program(program, vocabulary)) for program in batch]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()


def _select_vocabulary(label_counts: Counter[str]) -> list[str]:
    """Return the most common labels, and the newest, which could otherwise never be reused."""
    newest = list(label_counts)[-MAX_VOCABULARY_SIZE // 4 :]
    most_common = [name for name, _ in label_counts.most_common(MAX_VOCABULARY_SIZE - len(newest))]
    return list(dict.fromkeys(most_common + newest))


def _load_lineage(store: Store) -> tuple[dict[str, Program], list[tuple[int, str]]]:
    """Return the possible parents and ancestors by id, oldest first, and each selection's step and id after step 0."""
    parents = store.parents.list_parents(range(store.steps.finished_count))
    code_by_slot = {(parent.step, parent.slot): parent.code for parent in parents}
    parent_codes = {parent.id: parent.code for parent in parents}
    programs = {}
    for step in range(parents[-1].step if parents else 0):
        for child in store.candidates.list_candidates(step):
            if child.score is not None or child.id in parent_codes:
                parent_code = code_by_slot.get((step, child.parent_slot))
                programs[child.id] = Program(step, child.code, child.parent, parent_code, child.score_change)
    initial = {name: Program(-1, code, None, None, None) for name, code in parent_codes.items() if name not in programs}
    return initial | programs, [(parent.step, parent.id) for parent in parents if parent.step > 0]


def _deduplicate_programs(programs: dict[str, Program]) -> dict[str, Program]:
    distinct: dict[str, Program] = {}
    for program in programs.values():
        if program.code_digest != EMPTY_CODE_DIGEST:
            distinct.setdefault(program.code_digest, program)
    return distinct


def load_selection_history(store: Store) -> SelectionHistory | None:
    """Classify each parent selection after step 0. Return None if the run has not been labelled."""
    if (cached := read_labels(store.directory)) is None:
        return None
    labeller, labels = cached
    labels[EMPTY_CODE_DIGEST] = []
    programs, selected_parents = _load_lineage(store)
    programs_by_idea = defaultdict(list)
    label_statuses = []
    for digest, program in _deduplicate_programs(programs).items():
        label_statuses.append((program.step, labels.get(digest) is not None))
        for name in labels.get(digest) or ():
            programs_by_idea[name].append(program)
    sign = 1 if store.metadata.task.maximize else -1
    selections = []
    for step, parent_id in selected_parents:
        parent = programs[parent_id]
        has_gain = sign * (parent.score_delta or 0) > GAIN_THRESHOLD
        selections.append(Selection(step, _is_combination(parent, programs, labels, programs_by_idea), has_gain))
    return SelectionHistory(labeller, selections, label_statuses)


def _is_combination(
    program: Program, programs: dict[str, Program], labels: Labels, programs_by_idea: dict[str, list[Program]]
) -> bool | None:
    """Return whether `program` keeps an idea of its parent and adds one from an earlier step outside its ancestry."""
    if program.parent_digest is None:
        return False
    ideas = labels.get(program.code_digest)
    inherited = labels.get(program.parent_digest)
    if ideas is None or inherited is None:
        return None
    ancestry = set()
    ancestor = program
    while ancestor.parent_id in programs:
        ancestor = programs[ancestor.parent_id]
        ancestry.add(ancestor.code_digest)
    return not set(ideas).isdisjoint(inherited) and any(
        other.step < program.step and other.code_digest not in ancestry
        for name in set(ideas).difference(inherited)
        for other in programs_by_idea[name]
    )


def compute_combination_rates(history: SelectionHistory, step_count: int) -> CombinationRates:
    """Return the rates over the selections in the first `step_count` steps that could be classified."""
    selections = [selection for selection in history.selections if selection.step < step_count]
    classified = [selection for selection in selections if selection.is_combination is not None]
    combined = [selection for selection in classified if selection.is_combination]
    labelled = [has_labels for step, has_labels in history.programs if step < step_count - 1]
    return CombinationRates(
        model_labelled_by=history.labeller,
        share=len(combined) / len(classified) if classified else None,
        share_with_gain=sum(selection.has_gain for selection in combined) / len(classified) if classified else None,
        selections=len(selections),
        undecided=len(selections) - len(classified),
        programs=len(labelled),
        unlabelled=labelled.count(False),
    )


def load_combination_rates(store: Store) -> CombinationRates | None:
    history = load_selection_history(store)
    return compute_combination_rates(history, store.steps.finished_count) if history else None
