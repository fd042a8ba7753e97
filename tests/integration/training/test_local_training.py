"""Real updates through upstream's loop, on the embedded model."""

import json
import os
import shutil
import signal
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.integration.training.conftest import get_updates
from tests.support.runner import query_rows, read_full_state, run_ttme
from tests.support.tiny_models import PROGRAM_START
from ttme import compare
from ttme.utils.files import get_cache_directory

NO_CREDENTIALS = dict.fromkeys(("TINKER_API_KEY", "TINKER_CREDENTIAL_CMD", "TINKER_BASE_URL"), "")


def get_mean_score(run_directory, first_step):
    return query_rows(
        run_directory, "SELECT total(score) / count(*) AS mean FROM candidates WHERE step >= ?", first_step
    )[0]["mean"]


def test_ttt_learns_and_every_command_reports_its_updates(build_command, digit_model, tmp_path):
    sizes = {"steps": 5, "parents": 1, "candidates": 16, "temperature": 0.9, "training__learning_rate": 0.01}
    argv = [argument for argument in build_command("study/ttt", **sizes) if "training.backend" not in str(argument)]
    finished = run_ttme(*argv, env=NO_CREDENTIALS | {"HOME": tmp_path, "TTME_HOME": get_cache_directory()})
    frozen_argv = build_command("study/none", arm="none", **sizes)
    run_ttme(*(argument for argument in frozen_argv if "training." not in str(argument)))
    run_directory = tmp_path / "study/ttt"
    assert get_mean_score(run_directory, 3) > get_mean_score(tmp_path / "study/none", 3) + 2

    first_step = "SELECT code FROM candidates WHERE step = 0 ORDER BY position"
    assert query_rows(run_directory, first_step) == query_rows(tmp_path / "study/none", first_step)
    updates = get_updates(run_directory)
    assert [update["step"] for update in updates] == list(range(5))
    assert all(update["logprob_gap"] < 1e-4 and update["seconds"] > 0 for update in updates)
    upstream_metrics = map(json.loads, (run_directory / "upstream/metrics.jsonl").read_text().splitlines())
    upstream_kl = [metrics["kl_policy_base"] for metrics in upstream_metrics]
    assert [update["kl"] for update in updates] == pytest.approx(upstream_kl, abs=1e-5)
    assert abs(upstream_kl[0]) < 1e-5 < 0.01 < upstream_kl[-1]

    assert "Training back end: local, on " in finished.err
    assert f"update 0  loss {updates[0]['loss']:.4g}  KL {updates[0]['kl']:.4g}  gradient norm " in finished.err
    assert "5 updates on" in finished.out and f"{updates[-1]['grad_norm']:.4g}" in finished.out
    run_ttme("report", tmp_path / "study", "--out", tmp_path / "report.html")
    assert f'data-label="Gradient norm">{updates[0]["grad_norm"]:.4g}<' in (tmp_path / "report.html").read_text()
    (experiment,) = compare(tmp_path / "study").experiments
    cost = experiment.cost["ttt"]
    assert experiment.uncontrolled == []
    assert cost["total"].flops == pytest.approx(cost["generate"].flops + cost["train"].flops)
    assert cost["train"].seconds == pytest.approx(sum(update["seconds"] for update in updates))

    assert [path.name for path in (run_directory / "checkpoints").iterdir()] == ["000005"]
    tokenizer = AutoTokenizer.from_pretrained(digit_model)
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(digit_model), run_directory / "adapter")
    prompt = query_rows(run_directory, "SELECT prompt FROM calls WHERE step = 4")[0]["prompt"]
    with torch.no_grad():
        logits = model(**tokenizer(prompt + PROGRAM_START, return_tensors="pt")).logits[0, -1]
    probabilities = (logits[tokenizer.encode("123456789")] / sizes["temperature"]).softmax(-1)  # as the run samples
    assert np.arange(1, 10) @ probabilities.numpy() > 6.5  # a uniform choice gives 5


def kill_after_call(method_name, call_number):
    """Send SIGKILL when a method of the checkpoint directory returns for that time."""
    from ttme.training.checkpoints import CheckpointDirectory

    method, calls = getattr(CheckpointDirectory, method_name), []

    def call_then_kill(*arguments):
        result = method(*arguments)
        calls.append(result)
        if len(calls) == call_number:
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    setattr(CheckpointDirectory, method_name, call_then_kill)


def test_killed_and_moved_run_resumes_to_the_same_weights(build_command, tmp_path):
    settings = {"arm": "ttt+ttme", "steps": 4, "context": 16_384, "memory__reply_tokens": 128, "parents": 1}
    run_ttme(*build_command("clean", **settings))
    # In turn: before the first checkpoint is complete, before upstream indexes one, and before the old one is deleted.
    for method_name, call_number in [("save_adapter", 1), ("save_checkpoint", 2), ("export_adapter", 3)]:
        initializer = partial(kill_after_call, method_name, call_number)
        run_ttme(*build_command("killed", **settings), initializer=initializer, expected_code=-signal.SIGKILL)
    moved = (tmp_path / "killed").rename(tmp_path / "moved")
    with (moved / "upstream/checkpoints.jsonl").open("a") as index:
        index.write('{"name": "0000')
    assert "update 2" not in run_ttme(*build_command("moved", **settings)).err

    assert read_full_state(moved) == read_full_state(tmp_path / "clean")
    weights = [load_file(tmp_path / name / "adapter/adapter_model.safetensors") for name in ("clean", "moved")]
    torch.testing.assert_close(*weights, atol=2e-4, rtol=0)
    norms = [[update["grad_norm"] for update in get_updates(tmp_path / name)] for name in ("clean", "moved")]
    assert len(norms[0]) == 4 and norms[1] == pytest.approx(norms[0], rel=1e-2)
    assert [path.name for path in (moved / "checkpoints").iterdir()] == ["000004"]


def test_step_whose_prompts_are_all_too_long_makes_no_update(build_command, tmp_path):
    (tmp_path / "digit.py").write_text((tmp_path / "digit.py").read_text() + "DESCRIPTION = 'x' * 600")
    run_ttme(*build_command(context=512, steps=2))
    assert get_updates(tmp_path / "run") == []


def test_model_that_does_not_fit_is_refused_before_it_is_loaded(build_command, digit_model, tmp_path):
    large_model = shutil.copytree(digit_model, tmp_path / "large")
    config = json.loads((large_model / "config.json").read_text()) | {"hidden_size": 65_536, "num_hidden_layers": 10**5}
    (large_model / "config.json").write_text(json.dumps(config))
    error_text = run_ttme(*build_command(model=large_model), expected_code=1).err
    assert "TB of memory to train at context=2048" in error_text and not (tmp_path / "run").exists()


def test_training_needs_neither_wandb_nor_ray(build_command, tmp_path):
    code = "import sys; sys.modules.update(wandb=None, ray=None); from ttme.cli.main import main; main()"
    subprocess.run([sys.executable, "-c", code, *map(str, build_command(steps=1, parents=1))], check=True)
    assert len(get_updates(tmp_path / "run")) == 1
