"""Runs a search whose first step receives fixed replies, and reads the framework's archive."""

from contextlib import closing

from tests.support import fake_llm
from tests.support.runner import query_rows, run_ttme
from ttme.search.replay import derive_seed
from ttme.store import Store
from ttme.store.database import unpack_value

_ENTRY_POINTS = {
    "demo": "solve(previous)",
    "erdos": "run()",
    "ac1": "propose_candidate()",
    "ac2": "construct_function()",
}


def run_first_step(build_short_run, server, framework, task, replies, *extra_argv, **settings):
    """Run with `replies` as one parent's candidates in step 0. Return their rows and the run directory."""
    replies_by_seed = {derive_seed(0, f"0/generate/0-{index}/1"): reply for index, reply in enumerate(replies)}
    generate_default_reply = server.generate_reply

    def generate_reply(prompt, seed, *limits):
        is_fixed = seed in replies_by_seed
        server.generate_answer = (lambda *_: replies_by_seed[seed]) if is_fixed else fake_llm.generate_answer
        return generate_default_reply(prompt, seed, *limits)

    server.generate_reply = generate_reply
    settings = {"steps": 1, "parents": 1, "candidates": len(replies), "seed": 0, "memory__interval": 1} | settings
    argv, run_directory = build_short_run(framework, task, *extra_argv, **settings)
    run_ttme(*argv)
    return query_rows(run_directory, "SELECT * FROM candidates WHERE step = 0 ORDER BY position"), run_directory


def make_reply_with_result(framework, task, value):
    """Return a reply whose program has the Python expression `value` as its construction."""
    if framework == "thetaevolve" and task != "demo":
        return fake_llm.make_save_diff(value)
    code = f"def {_ENTRY_POINTS[task]}:\n    return {value}" + (", 0.5, 40" if task == "erdos" else "")
    if framework == "tttdiscover":
        return fake_llm.format_code_block(code)
    return fake_llm.format_diff("def solve(previous):", code)


def read_archive_scores(run_directory):
    """Return the framework's own score for each entry in its archive checkpoint."""
    with closing(Store.from_directory(run_directory)) as store:
        checkpoint = unpack_value(store.db.fetch_value("SELECT data FROM checkpoints"))
        if "states" in checkpoint:
            return [store.blobs.get_data(blob)["value"] for blob in checkpoint["states"]]
        return [program[4]["combined_score"] for program in checkpoint["programs"]]
