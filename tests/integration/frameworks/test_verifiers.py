"""Compares TTME's exact scores with upstream's verifiers on generated constructions."""

import importlib.util
import os
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.conftest import require_checkout
from tests.support.runner import ForkedProcess
from ttme.frameworks.imports import use_checkout
from ttme.tasks.catalog import PAPER_TASKS

HEIGHTS = st.lists(st.floats(0, 1000), min_size=1, max_size=60).filter(lambda heights: sum(heights) > 0.02)
SIGNED_HEIGHTS = st.lists(st.floats(-100, 100), min_size=1, max_size=60).filter(lambda heights: abs(sum(heights)) > 0.1)
BALANCED_HEIGHTS = st.lists(st.integers(0, 1024), min_size=1, max_size=30).flatmap(
    lambda half: st.permutations([value / 1024 for height in half for value in (height, 1024 - height)])
)
MATRICES = st.integers(0, 10**6).map(lambda seed: np.random.default_rng(seed).choice([-1, 1], (29, 29)).tolist())


def assert_scores_match(task, constructions, compute_upstream_score):
    @settings(derandomize=True, deadline=None, database=None)
    @given(constructions)
    def check_construction(construction):
        expected = compute_upstream_score(construction)
        assert PAPER_TASKS[task].compute_exact_score(construction) == pytest.approx(expected, rel=1e-9)

    check_construction()


def check_tttdiscover_verifiers(checkout):
    use_checkout(checkout)
    from examples.ac_inequalities import env
    from examples.erdos_min_overlap.env import verify_c5_solution

    def compute_erdos_score(heights):
        return verify_c5_solution(heights, PAPER_TASKS["erdos"].compute_exact_score(heights), len(heights))

    assert_scores_match("ac1", HEIGHTS, env.evaluate_sequence_ac1)
    assert_scores_match("ac2", HEIGHTS, env.evaluate_sequence_ac2)
    assert_scores_match("erdos", BALANCED_HEIGHTS, compute_erdos_score)


def check_thetaevolve_verifiers(checkout):
    use_checkout(checkout / "openevolve_adapted")
    sys.dont_write_bytecode = True
    for task, directory_prefix, constructions in (
        ("ac2", "second", HEIGHTS),
        ("ac3", "third", SIGNED_HEIGHTS),
        ("hadamard", "hadamard", MATRICES),
    ):
        (example,) = (checkout / "openevolve_adapted" / "examples").glob(f"{directory_prefix}*")
        os.environ["OPENEVOLVE_CONFIG_PATH"] = str(next(example.glob("configs/*_XL.yaml")))
        spec = importlib.util.spec_from_file_location("verify", example / "evaluators" / "verify.py")
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        assert_scores_match(task, constructions, module.compute_objective_value)


@pytest.mark.parametrize("framework", ["tttdiscover", "thetaevolve"])
def test_exact_scores_match_upstream_verifiers(framework):
    check_verifiers = check_tttdiscover_verifiers if framework == "tttdiscover" else check_thetaevolve_verifiers
    ForkedProcess(check_verifiers, require_checkout(framework, "ac2").path).wait_for_exit()
