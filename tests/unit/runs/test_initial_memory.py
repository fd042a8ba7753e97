"""Loading the memory that `memory_from` names."""

import shutil

from tests.conftest import REAL_RUN
from ttme.config.resolution import resolve_settings
from ttme.runs.initial_memory import load_initial_memory


def load_memory_from(path):
    values = {"framework": "tttdiscover", "task": "demo", "arm": "ttme", "memory_from": str(path)}
    return load_initial_memory(resolve_settings([("test", values)]))


def test_store_file_and_run_directory_load_the_same_memory(tmp_path):
    run_directory = shutil.copytree(REAL_RUN, tmp_path / "run")
    expected = load_memory_from(run_directory)
    assert expected.guidelines and expected.strategies and expected.notes
    assert load_memory_from(run_directory / "run.sqlite") == expected
