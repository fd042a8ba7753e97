import os

import pytest

from ttme.exceptions import TtmeError, UsageError
from ttme.execution.sandbox import landlock
from ttme.execution.sandbox.selection import select_sandbox


def write_failing_bwrap(directory, message):
    (directory / "bwrap").write_text(f"#!/bin/sh\necho 'bwrap: {message}' >&2; exit 1\n")
    (directory / "bwrap").chmod(0o755)


@pytest.fixture
def failing_bwrap(tmp_path, monkeypatch):
    write_failing_bwrap(tmp_path, "no permission to make a namespace")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")


@pytest.mark.parametrize("sandbox", ["bubblewrap"], indirect=True)
def test_auto_prefers_bubblewrap(sandbox):
    assert select_sandbox("auto") == "bubblewrap"


@pytest.mark.parametrize("sandbox", ["landlock"], indirect=True)
def test_auto_falls_back_to_landlock_if_bwrap_fails(sandbox, failing_bwrap):
    assert select_sandbox("auto") == "landlock"


def test_error_suggests_no_sandbox_flag_if_no_sandbox_works(failing_bwrap, monkeypatch):
    monkeypatch.setattr(landlock, "get_abi_version", lambda: 0)
    with pytest.raises(TtmeError, match=r"no permission.*kernel does not offer.*--no-sandbox"):
        select_sandbox("auto")
    assert select_sandbox("none") == "none"
    with pytest.raises(UsageError, match="docker"):
        select_sandbox("docker")


def test_error_explains_user_namespaces_if_bwrap_is_installed(tmp_path, monkeypatch):
    write_failing_bwrap(tmp_path, "setting up uid map: Permission denied")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(TtmeError, match=r"\)\. bubblewrap needs unprivileged user namespaces.*AppArmor"):
        select_sandbox("bubblewrap")
