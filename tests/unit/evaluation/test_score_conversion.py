"""Conversion of an evaluator's metrics to a score. An invalid score never falls back to another metric."""

import json
import math
from decimal import Decimal
from fractions import Fraction

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ttme.evaluation.evaluator_output import EvaluatorOutput, ScoreRule
from ttme.evaluation.result import EvaluationResult
from ttme.execution.harness.metrics import convert_metrics, meets_threshold

# Each wrapper preserves the value of a float32.
WRAPPERS = [
    *(float, np.float32, np.float64, np.longdouble, Fraction, Decimal, complex, np.complex64, np.array),
    *(lambda x: (x,), lambda x: [[x]], lambda x: np.array([x]), lambda x: np.full((1, 1), x, np.float32)),
]
INVALID_SCORES = [
    None,
    "0.9",
    b"1",
    (),
    (1, 2),
    np.ones(2),
    1j,
    {"a": 1},
    {1},
    math.nan,
    math.inf,
    10**400,
    np.ma.masked,
]
ARBITRARY_VALUES = st.recursive(
    st.one_of(
        st.none(), st.booleans(), st.integers(), st.floats(), st.text(), st.binary(), st.fractions(), st.decimals()
    ),
    lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.integers() | st.text(), inner),
    max_leaves=6,
)
FINITE_FLOATS = st.floats(allow_nan=False, allow_infinity=False, width=32)


def convert_to_result(metrics):
    stage = {"metrics": convert_metrics(metrics, ["combined_score"]), "artifacts": {}, "caught": None}
    output = EvaluatorOutput.model_validate(json.loads(json.dumps({"stages": [stage]})))
    return output.to_result(EvaluationResult(""), "", ScoreRule(None, ()), is_seed=False)


@given(FINITE_FLOATS, st.sampled_from(WRAPPERS), FINITE_FLOATS, FINITE_FLOATS)
def test_real_scalar_of_any_type_gives_same_score_and_threshold_result(number, wrap, other_metric, threshold):
    metrics = {"combined_score": wrap(number), "evaluations": other_metric}
    assert convert_to_result(metrics).score == number
    assert meets_threshold(convert_metrics(metrics, ["combined_score"]), threshold) == (number >= threshold)


@given(st.sampled_from(INVALID_SCORES), FINITE_FLOATS)
def test_invalid_score_fails_with_its_value_in_the_error(value, other_metric):
    result = convert_to_result({"combined_score": value, "evaluations": other_metric})
    assert result.score is None and "combined_score = " in result.error


@given(st.dictionaries(st.sampled_from(["combined_score", "error", "valid", "a", 3]), ARBITRARY_VALUES))
def test_arbitrary_metrics_give_finite_score_or_error(metrics):
    result = convert_to_result(metrics)
    assert bool(result.error) if result.score is None else math.isfinite(result.score)
