"""The mapping from a task's score to the fitness that ThetaEvolve's archive ranks by."""

from itertools import pairwise

import pytest

from ttme.frameworks.programs import compute_fitness

SCORES = [-1e300, -593, -9, -1e-200, 0, 1e-200, 1e-26, 1e-18, 3e-5, 3.0001e-5, 9, 50, 593, 593.000001, 1e300]


@pytest.mark.parametrize("maximize", [True, False])
@pytest.mark.parametrize("seed_score", [1.0, 1e-18, 593.0, 0.0, -3.0])
def test_fitness_is_strictly_monotonic_and_bounded(seed_score, maximize):
    fitnesses = [compute_fitness(score, seed_score, maximize) for score in (SCORES if maximize else reversed(SCORES))]
    assert all(0 < lower < higher < 10 for lower, higher in pairwise(fitnesses))
