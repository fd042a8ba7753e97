"""The tinker back end against a real SkyRL server, in a network namespace with loopback alone."""

import asyncio
import json
import os
import signal
import tarfile
import time

import numpy as np
import psutil
import pytest
from peft import set_peft_model_state_dict
from safetensors.torch import load

from tests.integration.training.conftest import get_updates
from tests.support.chat_formats import write_tokenizer
from tests.support.ray_cluster import isolate_test
from tests.support.runner import query_rows, run_ttme, start_ttme, wait_until
from tests.support.skyrl_server import ENVIRONMENT_VARIABLE, connect_trainer, start_skyrl
from tests.support.tiny_models import build_model, build_samples
from ttme.training.policy import LoraPolicy
from ttme.training.types import AdamParameters

pytestmark = pytest.mark.skipif(
    ENVIRONMENT_VARIABLE not in os.environ, reason=f"opt-in: see CONTRIBUTING.md for {ENVIRONMENT_VARIABLE}"
)

ADAM = AdamParameters(1e-3, 0.9, 0.95, 1e-8)


def load_published_adapter(work_directory, policy):
    (archive_path,) = work_directory.glob("skyrl-checkpoints/*/sampler_weights/initial.tar.gz")
    with tarfile.open(archive_path) as archive:
        (member,) = [member for member in archive if member.name.endswith("adapter_model.safetensors")]
        weights = load(archive.extractfile(member).read())
    weights = {f"base_model.model.{name.removeprefix('base_model.model.')}": value for name, value in weights.items()}
    weights = {name: value for name, value in weights.items() if "_proj." in name}
    assert len(weights) == len(policy.parameters)
    assert not set_peft_model_state_dict(policy.model, weights).unexpected_keys


@isolate_test
def test_updates_match_skyrl_before_and_after_a_checkpoint(tmp_path):
    model = build_model("llama", tie_word_embeddings=True)  # SkyRL trains no output layer, and nor do we if it is tied
    model.save_pretrained(directory := write_tokenizer(tmp_path / "model", "qwen3"))
    policy = LoraPolicy(model, context_window=64)
    batches = [build_samples([4, 11], [3, 9, 20, 14][: 4 - seed], seed=seed) for seed in range(3)]

    async def compare_update(trainer, batch):
        remote, local = await trainer.accumulate_gradients(batch), policy.accumulate_gradients(batch)
        assert await trainer.step_optimizer(ADAM) == pytest.approx(policy.step_optimizer(ADAM), rel=1e-3)
        return np.abs(np.concatenate(remote.logprobs) - np.concatenate(local.logprobs)).max()

    async def compare_back_ends(url):
        async with connect_trainer(url, directory) as trainer:
            await trainer.publish_weights("initial")
            load_published_adapter(tmp_path, policy)
            gaps = [await compare_update(trainer, batch) for batch in batches[:2]]
            rollouts = [sample.rollout for sample in batches[2]]
            base = np.concatenate(await trainer.compute_reference_logprobs(rollouts))
            path = await trainer.save_checkpoint("second")
        np.testing.assert_allclose(
            base, np.concatenate(policy.compute_logprobs(rollouts, use_adapter=False)), atol=1e-3
        )
        drift = np.abs(base - np.concatenate(policy.compute_logprobs(rollouts, use_adapter=True))).mean()
        async with connect_trainer(url, directory, path) as restored:
            return drift, gaps + [await compare_update(restored, batch) for batch in (batches[2], batches[0])]

    with start_skyrl(directory, tmp_path) as (url, _):
        drift, gaps = asyncio.run(compare_back_ends(url))
    print(f"drift from the base model {drift:.3g}; largest difference after 0 to 3 updates {gaps}")
    assert drift > 0.05 and max(gaps) < 1e-3


@isolate_test
def test_run_finishes_reports_a_dead_server_and_resumes_on_a_new_one(build_command, digit_model, tmp_path):
    index_path = tmp_path / "run/upstream/checkpoints.jsonl"
    with start_skyrl(digit_model, tmp_path) as (url, server):
        finished = run_ttme(*build_command(training__url=url, parents=1))
        assert f"tinker, on the server at {url}" in finished.err and len(get_updates(tmp_path / "run")) == 3
        extended = start_ttme(*build_command(training__url=url, parents=1, steps=8))
        wait_until(lambda: '"000004"' in index_path.read_text(), 400)
        for process in psutil.Process(server.pid).children(recursive=True):
            process.send_signal(signal.SIGKILL)
        killed_time = time.monotonic()
        assert "is unreachable" in extended.wait_for_exit(expected_code=1).err
        print(f"reported after {time.monotonic() - killed_time:.0f} s")
    with start_skyrl(digit_model, tmp_path) as (url, _):
        resumed = run_ttme(*build_command(training__url=url, parents=1, steps=6))
    updates = get_updates(tmp_path / "run")
    print(finished.err, extended.err, resumed.err, json.dumps(updates), sep="\n")
    assert "update 3" not in resumed.err and [update["step"] for update in updates] == list(range(6))
    assert updates[-1]["kl"] != 0 and all(
        update["grad_norm"] > 0 and update["logprob_gap"] < 1e-3 for update in updates
    )
    assert len(query_rows(tmp_path / "run", "SELECT id FROM candidates WHERE score IS NOT NULL")) == 24
    assert "not deleted" not in finished.err + resumed.err
    assert not list(tmp_path.glob("skyrl-checkpoints/**/00000?.tar.gz"))
