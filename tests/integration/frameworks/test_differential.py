"""Runs the same programs in TTME's sandboxes and upstream's runners. TTME_SLOW=1 adds the seeds that take minutes."""

import asyncio
import json
import os
from functools import cache

import pytest

import ttme
from tests.conftest import require_checkout, require_paper_environment
from tests.integration.frameworks import upstream_runners
from tests.integration.frameworks.program_styles import INVALID_PROGRAMS, VALID_PROGRAMS
from tests.integration.frameworks.upstream_runners import TIMEOUT_SECONDS, call_in_subprocess
from tests.support.runner import run_ttme
from ttme.exceptions import TtmeError
from ttme.execution.paper_environment import PAPER_PYTHON
from ttme.execution.pool.local import LocalExecutor
from ttme.execution.sandbox.selection import select_sandbox
from ttme.execution.types import Limits
from ttme.frameworks.programs import make_job, read_return_value
from ttme.tasks.catalog import PAPER_TASKS

PROGRAMS = VALID_PROGRAMS | INVALID_PROGRAMS
SLOW_MARK = pytest.mark.skipif("TTME_SLOW" not in os.environ, reason="opt-in: see CONTRIBUTING.md for TTME_SLOW")


def require_sandbox(name):
    try:
        return select_sandbox(name)
    except TtmeError as error:
        pytest.skip(str(error).partition(". ")[0])


def get_paper_python():
    return str(require_paper_environment() / "bin" / "python")


@pytest.fixture(params=["bubblewrap", "landlock"])
def sandbox(request):
    return require_sandbox(request.param)


@pytest.fixture
def default_sandbox():
    """The sandbox that a run selects on this machine."""
    return require_sandbox("auto")


@pytest.fixture(scope="module")
def run_sandboxed():
    """Return a function that runs a job. The tests share one executor for each sandbox and interpreter."""
    executors = []

    @cache
    def get_executor(sandbox, python):
        executors.append(LocalExecutor(Limits(), sandbox, python=python))
        return executors[-1]

    yield lambda job, sandbox, python=None: asyncio.run(get_executor(sandbox, python).run_job(job))
    for executor in executors:
        asyncio.run(executor.close())


@pytest.fixture
def run_upstream(build_once):
    """Return a function that gives a program's value under an upstream runner, computed once for all sandboxes."""

    def get_value(runner, framework, style, code, *arguments):
        checkout, python = require_checkout(framework).path, get_paper_python()

        def save_value(directory):
            directory.mkdir()
            (path := directory / "candidate.py").write_text(code)
            value = call_in_subprocess(runner, checkout, path, *arguments, python)
            (directory / "value.json").write_text(json.dumps(value))

        directory = build_once(f"differential-{framework}-{style.replace(' ', '-')}", save_value)
        return json.loads((directory / "value.json").read_text())

    return get_value


def assert_same_result(style, expected, job_result, read_value):
    assert (expected is not None) == (style in VALID_PROGRAMS)
    assert (read_value(job_result) if job_result.is_successful else None) == expected, job_result.stderr[-2000:]


@pytest.mark.parametrize("style", PROGRAMS)
def test_program_result_matches_tttdiscover_runner(style, sandbox, run_upstream, run_sandboxed):
    code = PROGRAMS[style]
    expected = run_upstream(upstream_runners.run_tttdiscover_program, "tttdiscover", style, code, "run")
    job_result = run_sandboxed(make_job(code, 0, TIMEOUT_SECONDS, entry_point="run"), sandbox, PAPER_PYTHON)
    assert_same_result(style, expected, job_result, read_return_value)


@pytest.mark.parametrize("style", sorted(PROGRAMS.keys() - {"cvxpy"}))  # ThetaEvolve's prompts offer no solver
def test_script_output_matches_thetaevolve_runner(style, default_sandbox, run_upstream, run_sandboxed):
    script = PROGRAMS[style] + "\nif __name__ == '__main__':\n    print(__import__('json').dumps(run()))\n"
    expected = run_upstream(upstream_runners.run_thetaevolve_script, "thetaevolve", style, script)
    job_result = run_sandboxed(make_job(script, 0, TIMEOUT_SECONDS), default_sandbox)
    assert_same_result(style, expected, job_result, lambda result: json.loads(result.stdout.splitlines()[-1]))


@pytest.mark.parametrize(
    ("task", "height_count"),
    [
        ("erdos", 0),
        ("ac1", 300),
        *(pytest.param("ac1", count, marks=SLOW_MARK) for count in (4000, 6500, 8000)),  # these need up to 11 GiB
        pytest.param("ac2", 1000, marks=SLOW_MARK),
    ],
)
def test_tttdiscover_seed_score_matches_upstream(task, height_count, default_sandbox, run_sandboxed, tmp_path):
    checkout = require_checkout("tttdiscover", task).path
    code, entry_point = call_in_subprocess(upstream_runners.build_tttdiscover_seed, checkout, task, height_count)
    (path := tmp_path / "seed.py").write_text(code)
    expected = call_in_subprocess(
        upstream_runners.run_tttdiscover_program, checkout, path, entry_point, get_paper_python()
    )
    job = make_job(code, 0, TIMEOUT_SECONDS, entry_point=entry_point)
    job_result = run_sandboxed(job, default_sandbox, PAPER_PYTHON)
    assert job_result.is_successful and not job_result.reruns, job_result.stderr
    value = read_return_value(job_result)
    construction = value[0].tolist() if task == "erdos" else value
    compute_score = PAPER_TASKS[task].compute_exact_score
    tolerance = 0 if task == "erdos" else 0.25  # AC2's seed uses an unseeded generator, and AC1's reads the clock
    assert compute_score(construction) == pytest.approx(compute_score(expected), rel=tolerance)


@pytest.mark.parametrize("task", ["ac3", "hadamard", pytest.param("ac2", marks=SLOW_MARK)])
def test_thetaevolve_seed_score_matches_upstream(task, default_sandbox, build_short_run, tmp_path):
    checkout = require_checkout("thetaevolve", task).path
    metrics = call_in_subprocess(upstream_runners.evaluate_thetaevolve_seed, checkout, task, tmp_path)
    argv, run_directory = build_short_run("thetaevolve", task, steps=1, parents=1, candidates=1, arm="none")
    run_ttme(*argv)
    tolerance = 0.05 if task == "ac2" else 1e-9  # AC2's seed uses an unseeded generator
    assert metrics["validity"] == 1
    assert ttme.load(run_directory).summary.seed_score == pytest.approx(metrics["objective_value"], rel=tolerance)
