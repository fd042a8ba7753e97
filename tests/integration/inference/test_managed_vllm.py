import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import require_checkout
from tests.support.runner import build_run_argv, have_exited, query_rows, run_ttme, start_ttme, wait_until


@pytest.fixture
def fake_gpu_env(tmp_path):
    """Environment variables that put a fake nvidia-smi, which reports two GPUs, and a fake vllm on PATH."""
    require_checkout("tttdiscover")
    root = Path(__file__).parents[3]
    scripts = {
        "nvidia-smi": "printf 'GPU, 81559\\nGPU, 81559\\n'",
        "vllm": f'cd "{root}" && exec "{sys.executable}" -m tests.support.fake_vllm "$@"',
    }
    for name, body in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    return {"PATH": f"{tmp_path}:{os.environ['PATH']}", "FAKE_VLLM_LOG": tmp_path / "servers.jsonl"}


def read_started_servers(directory):
    log_path = directory / "servers.jsonl"
    return [json.loads(line) for line in log_path.read_text().splitlines()] if log_path.exists() else []


def test_one_server_per_gpu_starts_on_loopback_and_stops(fake_gpu_env, model_directories, tmp_path):
    settings = {"steps": 1, "candidates": 1, "arm": "none", "vllm_flags": "--dtype 'a b'"}
    argv = build_run_argv("tttdiscover", "demo", tmp_path / "run", model_directories["qwen3"], None, **settings)
    run_ttme(*argv, env=fake_gpu_env | {"CUDA_VISIBLE_DEVICES": "3,5"})
    assert sorted(server["gpus"] for server in read_started_servers(tmp_path)) == ["3", "5"]
    for server in read_started_servers(tmp_path):
        assert server["options"][:2] == ["--tensor-parallel-size", "1"]
        assert server["options"][-6:-2] == ["--dtype", "a b", "--host", "127.0.0.1"]
        assert have_exited(server["pids"])
    assert len(query_rows(tmp_path / "run", "SELECT id FROM candidates")) == 2


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_servers_exit_when_the_run_is_killed(fake_gpu_env, model_directories, tmp_path, signal_number):
    argv = build_run_argv("tttdiscover", "demo", tmp_path / "run", model_directories["qwen3"], None)
    run = start_ttme(*argv, env=fake_gpu_env | {"FAKE_VLLM_DELAY": 100})
    wait_until(lambda: len(read_started_servers(tmp_path)) == 2)
    pids = [pid for server in read_started_servers(tmp_path) for pid in server["pids"]]
    os.kill(run.process.pid, signal_number)
    run.wait_for_exit(None)
    assert wait_until(lambda: have_exited(pids))


def test_startup_failure_reports_the_server_log(fake_gpu_env, model_directories, tmp_path):
    argv = build_run_argv("tttdiscover", "demo", tmp_path / "run", model_directories["qwen3"], None)
    assert "CUDA out of memory" in run_ttme(*argv, env=fake_gpu_env | {"FAKE_VLLM_FAILS": 1}, expected_code=1).err


def test_study_shares_its_servers_between_runs(fake_gpu_env, model_directories, tmp_path):
    study = tmp_path / "study.toml"
    study.write_text(
        'framework = "tttdiscover"\ntasks = ["demo"]\narms = ["none"]\nseeds = [0, 1]\n'
        f'[settings]\nmodel = "{model_directories["qwen3"]}"\nsteps = 1\nparents = 1\ncandidates = 1\n'
    )
    run_ttme("study", study, "--out", tmp_path / "out", env=fake_gpu_env)
    assert [have_exited(server["pids"]) for server in read_started_servers(tmp_path)] == [True] * 2
    assert len(list((tmp_path / "out").glob("*/run.sqlite"))) == 2


@pytest.mark.parametrize(
    ("has_weights", "message"), [(False, "lacks model.safetensors"), (True, "TIKTOKEN_RS_CACHE_DIR")]
)
def test_offline_study_checks_every_model_before_the_first_run(
    has_weights, message, fake_gpu_env, model_directories, tmp_path
):
    cache_directory = tmp_path / "hub" / "models--zeta--last"
    snapshot = shutil.copytree(model_directories["qwen3"], cache_directory / "snapshots" / ("0" * 40))
    (cache_directory / "refs").mkdir()
    (cache_directory / "refs" / "main").write_text("0" * 40)
    (snapshot / "config.json").write_text('{"model_type": "gpt_oss"}')
    if has_weights:
        (snapshot / "model.safetensors").touch()
    study = tmp_path / "study.toml"
    study.write_text(
        'framework = "tttdiscover"\ntasks = ["demo"]\narms = ["none"]\nseeds = [0]\n'
        f'models = ["{model_directories["qwen3"]}", "zeta/last"]\n'
    )
    offline_env = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "hub"), "PATH": fake_gpu_env["PATH"]}
    argv = [sys.executable, "-m", "ttme", "study", study, "--out", tmp_path / "out"]
    result = subprocess.run(argv, env=os.environ | offline_env, capture_output=True, text=True)
    assert message in result.stderr and not (tmp_path / "out").exists()
