"""The output of --dry-run and `ttme doctor` for an RL arm."""

import json

import pytest
from transformers import Qwen3Config

from tests.support.chat_formats import write_tokenizer
from tests.support.runner import run_ttme

QWEN3_8B = Qwen3Config(
    hidden_size=4096, intermediate_size=12_288, num_hidden_layers=36, num_key_value_heads=8, vocab_size=151_936
)

pytestmark = pytest.mark.usefixtures("remove_credentials")


@pytest.fixture
def paper_options(tmp_path):
    QWEN3_8B.save_pretrained(model := write_tokenizer(tmp_path / "model", "qwen3"))
    return ["--task", "erdos", "--arm", "ttt", "--model", model]


def test_dry_run_estimates_local_training_for_the_gpus_option(paper_options, tmp_path):
    argv = ["run", "tttdiscover", *paper_options, "--dry-run", "--out", tmp_path / "run"]
    stdout = run_ttme(*argv).out
    assert "local, on the CPU" in stdout and "on this machine's CPU" in stdout and "needs a GPU, or" in stdout
    plan = json.loads(run_ttme(*argv, "--gpus", 1, "--json").out)
    training = plan["training"]
    assert training["backends"] == ["local, on one GPU, shared with vLLM"] and training["tokens"] == 25_600 * 9600
    assert 30e9 < training["memory_bytes"] < 60e9 and 0 < training["seconds"] < plan["seconds"]
    assert plan["disk_bytes"] > 7 * 4 * 92e6


def test_dry_run_and_doctor_report_tinker_billing_and_missing_key(paper_options, tmp_path):
    options = [*paper_options, "--set=training.backend=tinker"]
    dry_run_stdout = run_ttme("run", "tttdiscover", *options, "--dry-run", "--out", tmp_path / "run").out
    for stdout in (dry_run_stdout, run_ttme("doctor", *options, expected_code=1).out):
        assert "which is paid" in stdout and "needs a key for Tinker" in stdout and "250 million tokens" in stdout
    assert "GPU" not in dry_run_stdout
