"""examples/slurm.sbatch, with shell scripts in place of Slurm, Ray and TTME."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support.runner import wait_until

SCRIPT = Path(__file__).parents[2] / "examples" / "slurm.sbatch"
RAY = 'test "$1" = status || exec sleep 60'


@pytest.fixture
def submit_job(tmp_path):
    def submit_job(**tools):
        (tmp_path / ".venv/bin").mkdir(parents=True)
        (tmp_path / ".venv/bin/activate").touch()
        for name, body in ({"ray": RAY, "srun": "exec sleep 60", "scontrol": 'echo "$@" >> log'} | tools).items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
            (tmp_path / name).chmod(0o755)
        env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7", "HOME": str(tmp_path)}
        return subprocess.Popen(["bash", SCRIPT, "small"], cwd=tmp_path, env=env)

    return submit_job


def test_time_limit_signal_stops_the_study_and_requeues_the_job(submit_job, tmp_path):
    job = submit_job(ttme="trap 'echo stopped >> log; exit 1' TERM; sleep 0.2; touch log; while :; do sleep 0.1; done")
    wait_until((tmp_path / "log").exists)
    job.send_signal(signal.SIGUSR1)
    job.wait(60)
    assert (tmp_path / "log").read_text() == "stopped\nrequeue 7\n"


def test_ray_bootstrap_config_exists_before_ray_starts(submit_job):
    assert submit_job(ray=f"test -f ~/ray_bootstrap_config.yaml || exit 1; {RAY}", ttme="exit 0").wait(60) == 0


@pytest.mark.parametrize(("tools", "code"), [({"ttme": "exit 0"}, 0), ({"ttme": "exit 2"}, 2), ({"ray": "exit 1"}, 1)])
def test_job_exits_with_the_study_or_the_ray_head(tools, code, submit_job, tmp_path):
    assert submit_job(**{"ttme": "exit 9"} | tools).wait(60) == code
    assert not (tmp_path / "log").exists()
