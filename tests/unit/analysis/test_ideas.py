import asyncio
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.synthetic import write_run
from ttme.analysis.ideas import combination
from ttme.analysis.ideas.labels import LABELS_FILE_NAME, build_prompt, parse_reply
from ttme.exceptions import TtmeError
from ttme.store import open_store

# id: parent, score (lower is better), ideas. The code of each program lists its ideas.
LINEAGE = {
    "seed-0": (None, 2.0, "base"),
    "0-0": ("seed-0", 1.9, "base; anneal"),  # anneal is new, so this combines nothing
    "0-1": ("seed-0", 1.9, "base; lp"),
    "0-2": ("seed-0", 1.9, "base; lp; anneal"),  # both were first tried in this same step
    "0-3": ("seed-0", 1.9, "base; own"),
    "1-0": ("0-0", 1.8, "anneal; lp"),  # combines, and gains
    "1-1": ("0-1", 1.9 - 5e-6, "lp; anneal"),  # combines, and gains less than GAIN_THRESHOLD
    "1-2": ("0-0", 1.5, "lp"),  # shares no idea with its parent
    "1-3": ("0-3", 1.8, "base"),
    "1-4": ("0-2", 1.95, "lp; anneal"),  # adds nothing
    "1-5": ("0-1", 1.95, "lp; anneal; base"),  # combines, and scores worse
    "1-6": ("0-0", 1.8, "???"),  # cannot be labelled
    "2-0": ("1-3", 1.7, "base; own"),  # only its own ancestor had this idea
}
PARENTS_BY_STEP = [
    ["seed-0"],
    ["0-0", "0-1", "0-2", "0-3"],
    ["1-0", "1-1", "1-2", "1-3", "1-4", "1-5", "1-6"],
    ["2-0", "1-0", "seed-0"],
]


@pytest.fixture
def store(tmp_path):
    with open_store(write_run(tmp_path / "run", completed_steps=0, parents=0)) as store:
        code = {name: store.blobs.put_text(f"# {name} <{names}>") for name, (_, _, names) in LINEAGE.items()}
        with store.begin_transaction():
            for step, parent_ids in enumerate(PARENTS_BY_STEP):
                store.db.put_row("steps", step=step, archive_size=1, archive_digest="", seconds=1)
                for slot, name in enumerate(parent_ids):
                    store.db.put_row("parents", step=step, slot=slot, id=name, score=LINEAGE[name][1], code=code[name])
            for name, (parent, score, _) in list(LINEAGE.items())[1:]:
                step, position = map(int, name.split("-"))
                location = {"step": step, "position": position, "parent_slot": PARENTS_BY_STEP[step].index(parent)}
                outcome = {"score": score, "parent_score": LINEAGE[parent][1], "improved": 0, "seconds": 1}
                store.db.put_row(
                    "candidates", id=name, parent=parent, branch="direct", code=code[name], **location, **outcome
                )
        yield store


def run_labelling(store, labeller="reader", fail_after=None, fits_context=lambda prompt: True):
    prompts, progress = [], []

    async def query_model(prompt):
        if len(prompts) == fail_after:
            raise TtmeError("the server is unreachable")
        prompts.append(prompt)
        return re.search("<(.*)>", prompt)[1]

    asyncio.run(
        combination.label_programs(store, query_model, labeller, fits_context, lambda *counts: progress.append(counts))
    )
    assert progress[-1] == (len(LINEAGE), len(LINEAGE))
    return prompts


def test_combination_rates_match_paper_definition(store):
    assert combination.load_combination_rates(store) is None
    run_labelling(store)
    result = vars(combination.load_combination_rates(store))
    assert (result["selections"], result["undecided"]) == (14, 1)
    assert (result["share"], result["share_with_gain"]) == (4 / 13, 2 / 13)
    assert (result["programs"], result["unlabelled"]) == (13, 1)


def test_labelling_extends_vocabulary_and_does_not_modify_store(store):
    original_bytes = (store.directory / "run.sqlite").read_bytes()
    prompts = run_labelling(store)
    assert "- base" not in prompts[0]
    assert all(f"- {name}\n" in prompts[-1] for name in ("base", "anneal", "lp", "own"))
    assert (store.directory / "run.sqlite").read_bytes() == original_bytes


def test_interrupted_labelling_resumes_and_labels_are_cached(store):
    with pytest.raises(TtmeError):
        run_labelling(store, fail_after=5)
    with (store.directory / LABELS_FILE_NAME).open("a") as file:
        file.write('\n{"labeller": "truncated')
    assert combination.load_combination_rates(store).unlabelled == 8
    assert len(run_labelling(store)) == 8 + 1  # the unparsable reply is retried once
    assert run_labelling(store) == []
    assert len(run_labelling(store, labeller="another")) == 14
    assert run_labelling(store) == []
    assert combination.load_combination_rates(store).model_labelled_by.startswith("reader")


def test_programs_that_exceed_context_count_as_unlabelled(store):
    assert run_labelling(store, fits_context=lambda prompt: False) == []
    assert combination.load_combination_rates(store).unlabelled == len(LINEAGE)


def test_prompt_truncates_vocabulary_and_preserves_code():
    prompt = build_prompt("x = '```{{ y }}'", [f"idea {n}" for n in range(200)], lambda text: len(text) < 900)
    assert "````python\nx = '```{{ y }}'\n````" in prompt
    assert "- idea 0\n" in prompt
    assert "idea 199" not in prompt


@pytest.mark.parametrize(
    ("reply", "names"),
    [
        ("L-BFGS; l bfgs; Restarts.", ["l bfgs", "restarts"]),
        ("Ideas:\n1. **Annealing**\n2) 2-opt", ["annealing", "2 opt"]),
        ("```text\nfft\n```", ["fft"]),
        ("I am sorry but I cannot name the ideas of this program", None),
        ("", None),
        (None, None),
    ],
)
def test_reply_parses_to_normalized_labels(reply, names):
    assert parse_reply(reply) == names


@settings(max_examples=50)
@given(st.from_regex(combination.REPLY_PATTERN, fullmatch=True))
def test_constrained_reply_parses(reply):
    assert parse_reply(reply)


def test_prompt_names_the_language_of_the_program():
    assert "\n```cpp\nint main() {}\n```" in build_prompt("int main() {}", [], lambda prompt: True, "cpp")
