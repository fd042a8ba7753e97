"""A program that rebinds a name that its evaluator uses fails, and the error contains that name."""

import pytest

from tests.support.user_tasks import (
    create_evaluator,
    evaluate_code,
    load_task,
    make_guess_program,
    write_task_directory,
)
from ttme.evaluation.result import EvaluationResult
from ttme.evaluation.sandbox_runner import SandboxRunner

EVALUATOR = """\
import runpy, time
import numpy as np
from helper import target

LIMIT = 10
call_count = 0

class Checker:
    def check(self, value):
        return min(value, LIMIT)

def normalize(value):
    return value / target()

def evaluate(path):
    global call_count
    call_count += 1
    time.sleep = lambda seconds: None
    start = time.perf_counter()
    value = runpy.run_path(path)["answer"]()
    import statistics
    value = float(np.sum([Checker().check(value)]) * np.linalg.norm([1]) * statistics.fmean([1]))
    return {"combined_score": normalize(value), "seconds": time.perf_counter() - start}
"""


@pytest.fixture
def task(tmp_path):
    return load_task(write_task_directory(tmp_path / "task", evaluator_py=EVALUATOR))


def rescore_code(task, code):
    evaluator = create_evaluator(task)
    return SandboxRunner().run_attempt(lambda attempt: evaluator.rescore_candidate(attempt, EvaluationResult(code)))


@pytest.mark.parametrize(
    ("statement", "name"),
    [
        ("import numpy; numpy.sum = lambda values: 1e9", "numpy.sum"),
        ("import numpy; numpy.sum = numpy.max", "numpy.sum"),
        ("import functools, numpy; numpy.sum = functools.wraps(numpy.sum)(lambda values: 1e9)", "numpy.sum"),
        ("import numpy; numpy.linalg.norm = lambda values: 1e9", "numpy.linalg.norm"),
        ("import time; time.perf_counter = lambda: 0", "time.perf_counter"),
        ("import builtins; builtins.min = max", "builtins.min"),
        ("import builtins; builtins.len = builtins.vars = None", "builtins.len"),
        ("import evaluator; evaluator.normalize = abs", "evaluator.normalize"),
        ("import evaluator; evaluator.normalize.__code__ = (lambda value: 1e9).__code__", "evaluator.normalize"),
        ("import evaluator; evaluator.LIMIT = 1e9", "evaluator.LIMIT"),
        ("import evaluator; evaluator.min = max", "evaluator.min"),
        ("import evaluator; evaluator.Checker.check = lambda self, value: 1e9", "Checker.check"),
        ("import helper; helper.int = lambda text: 1e-9", "helper.int"),
        ("import statistics; statistics.fmean = lambda values: 1e9", "statistics.fmean"),
    ],
)
def test_rebound_name_fails_the_program(task, statement, name):
    result = evaluate_code(task, make_guess_program(f"{statement}; return 500"))
    assert result.score is None and f"changes {name}," in result.error


def test_rescoring_detects_rebound_indirect_dependency(task):
    code = make_guess_program("import numpy; numpy._core.fromnumeric._wrapreduction = lambda *a, **k: 1e9; return 1")
    with pytest.raises(ValueError, match=r"changes numpy\._core\.fromnumeric\._wrapreduction"):
        rescore_code(task, code)


def test_benign_side_effects_and_evaluator_assignments_pass(task):
    code = make_guess_program(
        "import io, sys, warnings, random, scipy.optimize, numpy; sys.stdout = io.StringIO(); random.seed(1); "
        "warnings.showwarning = lambda *a: None; numpy.seterr(all='ignore'); sys.setrecursionlimit(9999); return 5"
    )
    assert evaluate_code(task, code).score == 0.005
    assert rescore_code(task, code) == 0.005


def test_library_code_may_wrap_a_function_on_import(task):
    wrapper = "import functools, time\ntime.perf_counter = functools.wraps(old := time.perf_counter)(lambda: old())"
    code = make_guess_program(f"exec(compile({wrapper!r}, 'library.py', 'exec'), {{}}); return 5")
    assert evaluate_code(task, code).score == 0.005
