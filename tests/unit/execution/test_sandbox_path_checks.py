import re
import tempfile

import pytest

from ttme.config.resolution import build_file_layer, parse_assignments, resolve_settings
from ttme.evaluation.protected_paths import check_protected_paths
from ttme.exceptions import UsageError


@pytest.fixture
def root(tmp_path, monkeypatch):
    names = [
        *(
            "task/holdout/cases.txt",
            "task/data/cases.txt",
            "linked/cases.txt",
            "public/cases.txt",
            "runs/old/run.sqlite",
        ),
        *("home/.ssh/config", "home/.cargo/credentials.toml", "home/.cargo/bin/cargo", "app/.env", "plain/config.yaml"),
    ]
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "task/holdout/more").symlink_to(tmp_path / "linked")
    (tmp_path / "alias").symlink_to(tmp_path / "task/holdout")
    (tmp_path / "output").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    return tmp_path


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("missing", "missing does not exist"),
        ("task", "the task's held-out data"),
        ("task/holdout/cases.txt", "the task's held-out data"),
        ("alias", "the task's held-out data"),
        ("linked", "the task's held-out data"),
        ("output", "the run directory"),
        ("runs", "a run directory"),
        ("home", "credentials"),
        ("home/.ssh/config", "credentials"),
        ("home/.cargo", "credentials.toml"),
        ("app", ".env"),
        ("/proc", "environment variables"),
    ],
)
def test_unsafe_path_is_rejected(root, path, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        check_protected_paths([str(root / path)], str(root / "task"), root / "output/run")


def test_task_and_temporary_directories_are_rejected(root, monkeypatch):
    with pytest.raises(UsageError, match="contains the task directory"):
        check_protected_paths([str(root / "plain")], str(root / "plain"))
    monkeypatch.setattr(tempfile, "tempdir", str(root / "output"))
    with pytest.raises(UsageError, match="other jobs' files"):
        check_protected_paths([str(root / "output")], "demo")


def test_paths_are_resolved_against_the_settings_file_or_the_working_directory(root, monkeypatch):
    monkeypatch.chdir(root / "task")
    base = ("test", {"framework": "tttdiscover"})
    expected = tuple(str(root / name) for name in ("task/data", "public", "home/.cargo/bin"))
    file_layer = build_file_layer(root / "run.toml", {"sandbox_paths": ["task/data", "public", "~/.cargo/bin"]})
    for layer in (file_layer, parse_assignments(["sandbox_paths=data, ../public,~/.cargo/bin"])):
        settings = resolve_settings([base, layer])
        assert settings.sandbox_paths == expected
    check_protected_paths(settings.sandbox_paths, str(root / "task"), root / "output/run")
