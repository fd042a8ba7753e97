"""scripts/setup.sh, with shell scripts in place of uv and flock."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FAKE_UV = """#!/bin/sh
echo "$@" >> uv.log
if [ "$1" = venv ]; then mkdir -p .venv/bin; echo 'uv = 1' > .venv/pyvenv.cfg; cp "$0" .venv/bin/python; fi
case "$*" in *--torch-backend*) exit 1;; esac
"""
# On NFS, flock is a POSIX lock, which needs a descriptor that is open for writing.
NFS_FLOCK = f"#!{sys.executable}\nimport fcntl\nfcntl.lockf(9, fcntl.LOCK_EX)"


@pytest.fixture
def run_setup(tmp_path):
    (tmp_path / "bin").mkdir()
    for name, text in {"uv": FAKE_UV, "flock": NFS_FLOCK, "nvidia-smi": "#!/bin/sh\nexit 1"}.items():
        (tmp_path / "bin" / name).write_text(text)
        (tmp_path / "bin" / name).chmod(0o755)
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    for name in (".python-version", "pyproject.toml", "requirements.lock"):
        shutil.copy(ROOT / name, tmp_path)

    def run_command(extras):
        (tmp_path / "uv.log").write_text("")
        variables = os.environ | {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}
        subprocess.run([tmp_path / "scripts/setup.sh", extras], env=variables, check=True, capture_output=True)
        return (tmp_path / "uv.log").read_text().splitlines()

    return run_command


def test_extras_install_once_and_fall_back_to_the_default_pytorch(run_setup):
    create, with_cpu_build, with_default = run_setup("demo")
    assert create.startswith("venv") and with_cpu_build == f"{with_default} --torch-backend cpu"
    assert run_setup("demo") == run_setup("") == []
    assert run_setup("demo,ray")[-1].endswith("--editable .[demo,ray]")


def test_environment_not_made_by_uv_is_backed_up(run_setup, tmp_path):
    (tmp_path / ".venv").mkdir()
    (tmp_path / ".venv" / "pyvenv.cfg").write_text("version = 3.11.2")
    run_setup("")
    assert [path.read_text() for path in tmp_path.glob(".venv-*/pyvenv.cfg")] == ["version = 3.11.2"]
