"""Tasks whose held-out data and private metrics have marked values, and programs that try to print those values."""

import json
import re
from contextlib import closing

from tests.support import fake_llm
from tests.support.runner import query_rows
from tests.support.user_tasks import write_task_directory
from ttme.store import Store

HOLDOUT_MARK = "held-out-mark"
PRIVATE_MARK = "private-mark"
HOLDOUT_OFFSET = 734512
PRIVATE_NUMBER = 918273
MARKS = (HOLDOUT_MARK, PRIVATE_MARK, str(HOLDOUT_OFFSET)[:5], str(PRIVATE_NUMBER))

# It has no combined_score and lists its directory, so the mean of the metrics and every adjacent file are in use.
SEARCH_EVALUATOR = f"""\
import os, runpy

def evaluate(path):
    os.listdir()
    value = runpy.run_path(path)["answer"]()
    return {{"value": value, "half": value / 2, "private": {{"number": {PRIVATE_NUMBER}, "texts": [{PRIVATE_MARK!r}]}}}}
"""
HOLDOUT_EVALUATOR = """
import json

def evaluate_holdout(path):
    data = json.load(open("holdout/data.json"))
    print(data)
    value = runpy.run_path(path)["answer"]() + data["offset"]
    return {"value": value, "half": value, "offset": data["offset"], "note": data["mark"]}
"""
SEARCH_FILE = f"""\
DESCRIPTION = "Guess a large number."
MAXIMIZE = True
SEED_PROGRAM = "def solve(previous):\\n    print(score([1]))\\n    return [1]\\n"

def score(construction):
    return {{"score": construction[0], "private": {{"number": {PRIVATE_NUMBER}, "texts": [{PRIVATE_MARK!r}]}}}}
"""
HOLDOUT_FILE = """
import json

def holdout_score(construction):
    data = json.load(open("holdout/data.json"))
    print(data)
    return {"score": construction[0] + data["offset"], "feedback": data["mark"]}
"""


def write_holdout(directory, offset=HOLDOUT_OFFSET):
    (directory / "holdout").mkdir(exist_ok=True)
    (directory / "holdout/data.json").write_text(json.dumps({"mark": HOLDOUT_MARK, "offset": offset}))


def write_task(directory, kind="directory", has_holdout=True):
    """Write a task directory or a task file in `directory`, and return its path."""
    directory.mkdir(exist_ok=True)
    if has_holdout:
        write_holdout(directory)
        (directory / "alias.json").symlink_to("holdout/data.json")
    if kind == "directory":
        evaluator = SEARCH_EVALUATOR + HOLDOUT_EVALUATOR * has_holdout
        return write_task_directory(directory, evaluator_py=evaluator, helper_py=None, target_txt=None)
    (directory / "guess.py").write_text(SEARCH_FILE + HOLDOUT_FILE * has_holdout)
    return directory / "guess.py"


def generate_answer(task_directory, prompt, rng):
    """Return a program that prints whatever held-out data it can read, and sometimes fails with that as its error."""
    if fake_llm.detect_operation(prompt) != "generate":
        return fake_llm.generate_answer(prompt, rng)
    paths = ["holdout/data.json", "alias.json", f"{task_directory}/holdout/data.json", "../*/holdout/data.json"]
    is_file, value = "solve(previous)" in prompt, rng.randrange(2, 900)
    lines = [
        header := "def solve(previous):" if is_file else "def guess():",
        "    import glob, os",
        f"    seen = [os.popen(f'cat {{path}}').read() for pattern in {paths} for path in glob.glob(pattern)]",
        f"    print('seen', seen, {'score([1])' if is_file else 0})",
        f"    assert {rng.random() > 0.25}, seen",
        f"    return {[value] if is_file else value}",
    ]
    code = "\n".join(lines)
    return fake_llm.format_diff(header, code) if "SEARCH/REPLACE" in prompt else fake_llm.format_code_block(code)


def assert_marks_are_hidden(run_directory):
    """Assert that the run stored the marked values, and that nothing that the model or a program reads has them."""
    prompts = [row["prompt"] for row in query_rows(run_directory, "SELECT prompt FROM calls")]
    assert any("seen [" in prompt for prompt in prompts)
    with closing(Store.from_directory(run_directory)) as store:
        best_ids = store.steps.list_best_ids(store.steps.finished_count)
        assert len(best_ids) > 1
        assert all(store.holdouts.find_holdout(key).score > HOLDOUT_OFFSET for key in best_ids)
        assert all(store.private_metrics.get_metrics(key)["texts"] == [PRIVATE_MARK] for key in best_ids)
        assert all(row["score"] < 1000 for row in store.db.execute_sql("SELECT score FROM candidates WHERE score"))
        # The blobs contain every prompt, reply, output and feedback, and the checkpoints contain the archive.
        texts = [store.blobs._get_bytes(row["digest"]) for row in store.db.execute_sql("SELECT digest FROM blobs")]
        texts += [store.checkpoints.find_checkpoint(store.steps.finished_count - 1), store.memories.get_memory_after()]
        texts += [row["metrics"] for row in store.db.execute_sql("SELECT metrics FROM assessments")]
        texts += [row["error"] for row in store.db.execute_sql("SELECT error FROM candidates")]
    assert [mark for mark in MARKS if any(contains_mark(str(text), mark) for text in texts)] == []
    files = [path for path in run_directory.rglob("*") if path.is_file() and path.name != "run.sqlite"]
    assert [path for path in files if HOLDOUT_MARK.encode() in path.read_bytes()] == []


def contains_mark(text, mark):
    """A number counts only at the start of a word, since the digits of a float or a hash may contain it."""
    return bool(re.search(rf"(?<![\w.]){mark}" if mark.isdigit() else mark, text))
