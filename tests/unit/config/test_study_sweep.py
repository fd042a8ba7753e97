"""Expansion and validation of a study file's [sweep] table."""

import pytest

from ttme.config.study_file import read_study
from ttme.exceptions import UsageError

STUDY_TOML = """
framework = "tttdiscover"
tasks = ["demo"]
arms = ["ttme", "none"]
seeds = [0, 1]
[settings]
steps = 1
parents = 1
candidates = 2
context = 150000
[sweep]
"""


@pytest.mark.parametrize(
    ("sweep", "expected"),
    [
        ("memory.direct_share = [0, 0.5]\ntemperature = [0.5, 1]", 2 * (4 + 2)),
        ("memory.interval = 2", "should be a list"),
        ("memory.intervall = [2]", "Did you mean memory.interval"),
        ("memory.interval = [1, 1]", "two runs would be called"),
        ("candidates = [2, 4]", r"also set by \[settings\]"),
        ("cores = [1, 2]", "changes only a run's length or speed"),
        ("training.learning_rate = [0.1]", "affects none"),
        (f"temperature = {[n / 1000 for n in range(1000)]}", "limit of 1000"),
    ],
)
def test_sweep_expands_to_runs_or_is_rejected(tmp_path, sweep, expected):
    (study_path := tmp_path / "study.toml").write_text(STUDY_TOML + sweep)
    if isinstance(expected, int):
        assert len(read_study(study_path, []).runs) == expected
    else:
        with pytest.raises(UsageError, match=expected):
            read_study(study_path, [])
