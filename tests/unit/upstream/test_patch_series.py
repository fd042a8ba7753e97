from ttme.upstream.lock import read_lock
from ttme.upstream.patches import list_rule_violations, read_series


def test_bundled_patches_follow_the_rules_and_match_the_lock():
    assert list(read_lock()) == ["tttdiscover", "thetaevolve"]
    for upstream in read_lock().values():
        series = read_series(upstream)
        assert list_rule_violations(series) == []
        assert {insertion.path for patch in series for insertion in patch.insertions} == set(upstream.blobs)
