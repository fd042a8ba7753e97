"""Loads and evaluates user-defined tasks outside a run, and writes a sample task directory."""

from tests.support import fake_llm
from ttme.evaluation import loading
from ttme.evaluation.result import INVALID_PREFIX, EvaluationResult
from ttme.evaluation.sandbox_runner import SandboxRunner


def load_task(path):
    return loading.load_task(str(path), SandboxRunner())


def create_evaluator(task, budget=30):
    return loading.create_evaluator("task", task, budget=budget, score_seconds=30, python=None)


def score_construction(task, construction):
    result = SandboxRunner().run_attempt(
        lambda attempt: create_evaluator(task).score_construction(attempt, EvaluationResult(""), construction)
    )
    if result.score is None:
        raise ValueError(result.error.removeprefix(INVALID_PREFIX))
    return result.score


def evaluate_code(task, code, budget=30, sandbox="auto"):
    evaluator = create_evaluator(task, budget)
    return SandboxRunner(sandbox).run_attempt(lambda attempt: evaluator.evaluate_program(attempt, code, None))


PROGRAM = """\
# EVOLVE-BLOCK-START
def guess():
    return 1
# EVOLVE-BLOCK-END
def answer():
    return guess()
"""
EVALUATOR = """\
import runpy
from helper import target
from openevolve.evaluation_result import EvaluationResult

def evaluate(path):
    try:
        value = runpy.run_path(path)["answer"]()
    except Exception:
        return {"combined_score": 0.0}
    return EvaluationResult({"combined_score": value / target(), "value": value}, {"hint": f"{value} is too low"})
"""
CONFIG = """\
max_iterations: 50
llm: {api_base: "http://127.0.0.1:9/v1", api_key: sk-very-secret}
prompt: {system_message: "Guess the {number}."}
evaluator: {timeout: 7}
"""
HELPER = "from pathlib import Path\ndef target():\n    return int(Path(__file__).with_name('target.txt').read_text())\n"


def write_task_directory(directory, **overrides):
    """Write the sample task. Each key of `overrides` is a file name with `_` for the dot. None omits that file."""
    files = {"initial_program_py": PROGRAM, "evaluator_py": EVALUATOR, "config_yaml": CONFIG, "helper_py": HELPER}
    directory.mkdir(exist_ok=True)
    for name, text in (files | {"target_txt": "1000"} | overrides).items():
        if text is not None:
            (directory / ".".join(name.rsplit("_", 1))).write_bytes(text.encode())
    return directory


def make_guess_program(body):
    return PROGRAM.replace("return 1", body)


def generate_guess_answer(prompt, rng):
    if fake_llm.detect_operation(prompt) != "generate":
        return fake_llm.generate_answer(prompt, rng)
    body = "return {}[3]" if rng.random() < 0.25 else f"return {rng.randrange(2, 900)}"
    if "SEARCH/REPLACE" in prompt:
        return fake_llm.format_diff("def guess():", f"def guess():\n    {body}")
    return fake_llm.format_code_block(f"def guess():\n    {body}")
