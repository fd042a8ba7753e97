"""Parsing and sweeping the `method.KEY` settings."""

import pytest

from ttme import UsageError
from ttme.config.resolution import parse_assignments, resolve_settings
from ttme.config.study_file import read_study


def resolve_assignments(*assignments):
    return resolve_settings([("", {"framework": "tttdiscover", "arm": "mine.py"}), parse_assignments(assignments)])


def test_values_have_their_toml_types():
    settings = resolve_assignments("method.k=3", "method.on=true", "method.task=be brief", "method.rates=[0.5, 1]")
    assert settings.to_record()["method"] == {"k": 3, "on": True, "task": "be brief", "rates": [0.5, 1]}


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("method=mine.py", "set its options as method.KEY"),
        ("method.a.b=1", "option name 'a.b'"),
        ("method.=1", "option name ''"),
        ("method.k=nan", "k should be a string, a finite number"),
        ("method.k=2027-01-09", "k should be a string, a finite number"),
        ("method.k={a = 1}", "k should be a string, a finite number"),
    ],
)
def test_invalid_option_is_rejected(assignment, message):
    with pytest.raises(UsageError, match=message):
        resolve_assignments(assignment)


def test_sweep_applies_only_to_method_files(tmp_path):
    (path := tmp_path / "study.toml").write_text(
        'framework = "tttdiscover"\ntasks = ["demo"]\narms = ["none", "mine.py"]\nseeds = [0]\n'
        '[settings]\nmethod.style = "brief"\n[sweep]\nmethod.k = [1, 2]\n'
    )
    assert {name: settings.method for name, settings in read_study(path, []).runs.items()} == {
        "demo-none-0": {},
        "demo-mine-k=1-0": {"k": 1, "style": "brief"},
        "demo-mine-k=2-0": {"k": 2, "style": "brief"},
    }
