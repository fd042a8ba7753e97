"""Task directories with the evaluator, a package or the configurations in subdirectories."""

import json

import pytest

from tests.support import user_tasks
from tests.support.runner import run_standalone_program, run_ttme
from tests.support.user_tasks import PROGRAM, evaluate_code, load_task, make_guess_program
from tests.unit.tasks.test_file_selection import write_files

EVALUATE = (
    "import runpy\n{}\ndef evaluate(path):\n    return {{'combined_score': runpy.run_path(path)['answer']() / TARGET}}"
)
READ_TARGET = (
    "from pathlib import Path\nTARGET = int((Path(__file__).resolve().parent / '../data/target.txt').read_text())"
)


@pytest.mark.parametrize(
    "files",
    [
        {"evaluator/evaluator.py": EVALUATE.format(READ_TARGET), "data/target.txt": "8"},
        {"evaluator/evaluator.py": EVALUATE.format("from goal import TARGET"), "evaluator/goal.py": "TARGET = 8"},
        {"evaluator/evaluator.py": EVALUATE.format("from .goal import TARGET"), "evaluator/goal.py": "TARGET = 8"},
        {"evaluator/evaluator.py": EVALUATE.format("from evaluator.goal import *"), "evaluator/goal.py": "TARGET = 8"},
        {"evaluator.py": EVALUATE.format("from game.goal import TARGET"), "src/game/goal.py": "TARGET = 8"},
        {"evaluator.py": EVALUATE.format("from src.game.goal import TARGET"), "src/game/goal.py": "TARGET = 8"},
        {"src/game/evaluator.py": EVALUATE.format("from .goal import TARGET"), "src/game/goal.py": "TARGET = 8"},
    ],
)
def test_evaluator_finds_its_modules_and_data(tmp_path, files):
    write_files(tmp_path, files | {"initial_program.py": PROGRAM, "notes.md": ""})
    task = load_task(tmp_path)
    assert task.user_task.files.keys() == {"initial_program.py", *files}
    assert evaluate_code(task, make_guess_program("return 2")).score == 0.25


def test_program_cannot_rebind_a_name_in_the_package(tmp_path):
    evaluator = EVALUATE.format("from game import goal").replace("/ TARGET", "/ goal.TARGET")
    write_files(tmp_path, {"evaluator/evaluator.py": evaluator, "src/game/goal.py": "TARGET = 8"})
    write_files(tmp_path, {"src/initial_program.py": PROGRAM})
    result = evaluate_code(load_task(tmp_path), make_guess_program("import game.goal; game.goal.TARGET = 1; return 2"))
    assert result.error.startswith("The program changes game.goal.TARGET")


def test_run_of_a_nested_layout_can_be_rerun_without_the_original(build_short_run, server, tmp_path):
    seed = f"from game.goal import TARGET\n{PROGRAM}if __name__ == '__main__':\n    print(TARGET)"
    files = {
        "initial_program.py": seed,
        "evaluator/evaluator.py": EVALUATE.format("from game.goal import TARGET"),
        "src/game/goal.py": "TARGET = 1000",
        "configs/a.yaml": "prompt: {system_message: First.}",
        "configs/b.yaml": "prompt: {system_message: Second.}\nevaluator: {timeout: 9}",
    }
    write_files(task := tmp_path / "guess", files)
    assert load_task(task).user_task.config.system_message == "First."
    server.generate_answer = user_tasks.generate_guess_answer
    argv, directory = build_short_run("tttdiscover", task / "configs/b.yaml", arm="none", steps=1, parents=1)
    summary = json.loads(run_ttme(*argv, "--json").out)
    assert (
        "Second.\n\nAn evaluator runs the program and scores it, within 9 s" in run_ttme("show", directory, "0-0").out
    )
    task.rename(tmp_path / "moved")
    assert json.loads(run_ttme("rerun", directory, "--json").out)["score"] == summary["best"]["score"] > 0.001
    assert run_standalone_program(directory / "best_program.py", tmp_path) == "1000\n"
