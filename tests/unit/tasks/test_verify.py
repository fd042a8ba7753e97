import json

import pytest


@pytest.fixture
def run_verify(run_cli, tmp_path):
    def verify_content(task, content, *options):
        (path := tmp_path / "best.json").write_text(content)
        return run_cli("verify", task, path, *options)

    return verify_content


def test_score_is_computed_and_claimed_score_is_ignored(run_verify):
    code, out, _ = run_verify("erdos", '{"h": [0.5, 0.5], "score": 0.38}')
    assert (code, out) == (0, "erdos: valid, score 0.5 (lower is better), n = 2\n")


def test_invalid_construction_exits_1_with_reason(run_verify):
    code, out, _ = run_verify("ac1", "[1, NaN]", "--json")
    result = json.loads(out)
    assert (code, result["task"], result["valid"], result["score"]) == (1, "ac1", False, None)
    assert "item [1] is nan" in result["reason"]


def test_ambiguous_entry_exits_2(run_verify):
    code, out, error = run_verify("ac1", '{"a": [1], "b": [2]}')
    assert (code, out) == (2, "")
    assert "--entry: 'a', 'b'" in error
