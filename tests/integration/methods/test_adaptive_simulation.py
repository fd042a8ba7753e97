"""The arm ttme-adaptive against `none` and `ttme`, with guidelines whose effects are known."""

import pytest

from tests.support.guideline_simulation import METHODS, PAPER_SHAPE, SCENARIOS, simulate_search


@pytest.fixture(scope="module", params=SCENARIOS)
def simulation(request):
    return request.param, [simulate_search(method, SCENARIOS[request.param], PAPER_SHAPE, 0) for method in METHODS]


def test_improved_share_meets_target(simulation):
    scenario, results = simulation
    none, ttme, adaptive = (result.improved_share for result in results)
    if scenario == "harmful":
        assert adaptive >= 0.85 * none > 2 * ttme
    elif scenario == "helpful":
        assert adaptive - none >= 0.85 * (ttme - none) > 0.1
    else:
        assert adaptive >= max(2 * none, 3 * ttme)


def test_intervals_cover_true_effects(simulation):
    result = simulation[1][-1]
    effects = [effect for effect in result.memory.effects if effect.kind == "guideline"]
    assert len(effects) == 72  # 3 after each of 24 intervals, including the retired ones
    covered = [e for e in effects if e.improved.lower <= result.true_effects[e.text.split()[0]] <= e.improved.upper]
    assert len(covered) >= 0.85 * len(effects)
