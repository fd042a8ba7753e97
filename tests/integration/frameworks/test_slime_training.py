"""ThetaEvolve's RL arms: upstream's real training loop, with fakes for Megatron and SGLang."""

import json
import os
import re
import shlex
import shutil
from pathlib import Path

import pytest

from tests.conftest import require_checkout
from tests.support import fake_tinker
from tests.support.ray_cluster import isolate_test
from tests.support.runner import build_run_argv, query_rows, run_ttme
from tests.support.server import ScriptedServer
from ttme.utils.files import get_cache_directory


@pytest.mark.parametrize(
    ("framework", "task", "expected_pattern"),
    [
        ("tttdiscover", "erdos", "a GPU, or Tinker's paid service with TINKER_API_KEY"),
        ("thetaevolve", "ac3", "megatron.*8 GPUs"),
    ],
)
def test_rl_arm_reports_missing_requirements(framework, task, expected_pattern, tmp_path):
    cleared = ("TINKER_API_KEY", "TINKER_CREDENTIAL_CMD", "TINKER_BASE_URL", "CUDA_VISIBLE_DEVICES")
    environment = dict.fromkeys(cleared, "") | {"HF_HUB_OFFLINE": "1", "HOME": tmp_path}
    argv = ["run", framework, "--task", task, "--arm", "ttt", "--out", tmp_path / "run"]
    assert re.search(expected_pattern, run_ttme(*argv, env=environment, expected_code=1).err, re.DOTALL)
    assert not (tmp_path / "run").exists()


def test_slime_command_has_upstream_settings_and_only_known_flags(model_directories):
    checkout, model = require_checkout("thetaevolve", "ac3").path, model_directories["deepseek"]
    dry_run = run_ttme("run", "thetaevolve", "--task", "ac3", "--arm", "ttt", "--model", model, "--dry-run", "--json")
    command = json.loads(dry_run.out)["command"].splitlines()[1]
    for expected in ("--num-rollout 65", "--lr 1e-6", "--advantage-estimator grpo", "--seed 3407", "--num-layers 36"):
        assert expected in command
    assert not re.search(r"[$#]|kill|wandb", command.replace(str(model), ""))
    sources = [
        checkout / "slime/utils/arguments.py",
        *checkout.glob("scripts_evolve/Deep*/general.sh"),
        checkout / "scripts/models/qwen3-8B.sh",
    ]
    known_flags = set(re.findall(r"--[\w-]+", "".join(path.read_text() for path in sources)))
    flags = {argument for argument in shlex.split(command) if argument.startswith("--")}
    assert flags - known_flags == {"--override-opt_param-scheduler"}
    assert "args.override_opt_param_scheduler" in (checkout / "slime/backends/megatron_utils/model.py").read_text()
    assert re.findall(r"--sglang-server-concurrency (\d+)", command) == ["64"]


@pytest.fixture
def slime_environment(tmp_path):
    """Create fake training packages, an nvidia-smi that lists 8 GPUs, and converted weights. Return the variables."""
    require_checkout("thetaevolve", "ac3")
    for package in ("megatron", "sglang", "transformer_engine"):
        (tmp_path / "site" / package).mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("fake_slime.py"), tmp_path / "site" / "sitecustomize.py")
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\nseq 8\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    (tmp_path / "run/upstream/converted").mkdir(parents=True)
    (tmp_path / "run/upstream/converted/latest_checkpointed_iteration.txt").touch()
    (tmp_path / "run/.lock").touch()
    return {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "TTME_HOME": get_cache_directory(),
        "FAKE_SLIME_LOG": tmp_path / "log",
        # The run sets PYTHONPYCACHEPREFIX. Unless bytecode is written there, each Ray process recompiles its libraries.
        "PYTHONDONTWRITEBYTECODE": "",
    }


@isolate_test
def test_slime_train_loop_runs_and_resumes_the_search(slime_environment, model_directories, tmp_path):
    model = shutil.copytree(model_directories["deepseek"], tmp_path / "Qwen3-8B")
    run_directory = tmp_path / "run"
    with ScriptedServer(model) as server:
        for step_count in (2, 3):
            settings = {"arm": "ttt+ttme", "steps": step_count, "megatron": str(tmp_path / "site")}
            argv = build_run_argv("thetaevolve", "ac3", run_directory, model, None, **settings)
            process = run_ttme(*argv, env=slime_environment | {"FAKE_SLIME_PORT": server.port})
    assert "(3 of 3 finished)" in process.err
    batches = fake_tinker.read_events(tmp_path / "log", "train")
    batch_shapes = [(batch["step"], len(batch["rewards"]), batch["is_aligned"]) for batch in batches]
    assert batch_shapes == [(step, 8, True) for step in range(3)]
    rewards = [reward for batch in batches for reward in batch["rewards"]]
    candidates = query_rows(run_directory, "SELECT score FROM candidates ORDER BY step, position")
    for reward, row in zip(rewards, candidates, strict=True):
        assert reward < 0 if row["score"] is None else reward == pytest.approx(1 / row["score"])
    updates = query_rows(run_directory, "SELECT step, reference_passes FROM training")
    assert updates == [{"step": step, "reference_passes": 1} for step in range(3)]
    assert query_rows(run_directory, "SELECT step FROM guideline_updates") == [{"step": 1}]
