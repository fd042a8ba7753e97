"""Local training that samples from a vLLM server: a fake one in CI, and a real one by opt-in."""

import asyncio
import json
import os
import re
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from unittest.mock import AsyncMock

import pytest

from benchmarks.real_server import CPU_ENVIRONMENT
from tests.integration.training.conftest import get_updates
from tests.support.adapter_server import AdapterServer
from tests.support.runner import query_rows, run_ttme
from tests.support.tiny_models import write_digit_model
from ttme.config.resolution import resolve_settings
from ttme.inference import managed_vllm, placement
from ttme.inference.placement import Gpu
from ttme.inference.vllm_middleware.ttme_authentication import ApiKeyMiddleware
from ttme.search import training_requirements


def get_events(server, *kinds):
    return [event for event in server.events if event[0] in kinds and "probe" not in event[-1]]


def test_each_replica_samples_each_step_from_the_latest_checkpoint(build_command, digit_model, tmp_path):
    with AdapterServer(digit_model) as first, AdapterServer(digit_model) as second:
        for steps in (2, 3):
            run_ttme(*build_command(url=f"{first.url},{second.url}", steps=steps, temperature=0.8))
    assert all(update["logprob_gap"] < 1e-4 for update in get_updates(tmp_path / "run"))
    for server in (first, second):
        adapters = [name for _, name in get_events(server, "sample")]
        assert adapters == ["000000"] * 6 + ["000001"] * 4 + ["000000"] * 2 + ["000002"] * 4  # 2 probes at each start
        assert len(get_events(server, "load")) == len(get_events(server, "unload")) == 6
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["000003"]


@pytest.mark.parametrize(
    ("failure", "expected"),
    [
        ({"can_load_adapters": False}, "cannot load the adapter .* VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"),
        ({"skipped_module": "lm_head"}, "does not apply an adapter's output layer.* --lora-target-modules .* lm_head"),
        ({"skipped_module": "mlp"}, "does not apply an adapter's MLP layers"),
        ({"should_report_raw_logprobs": True}, "before temperature.* --logprobs-mode processed_logprobs"),
    ],
)
def test_unsuitable_server_is_refused_before_any_candidate(failure, expected, build_command, digit_model, tmp_path):
    server = AdapterServer(digit_model)
    vars(server).update(failure)
    with server:
        error_text = run_ttme(*build_command(url=server.url, temperature=0.8), expected_code=1).err
    assert re.search(expected, error_text) and not query_rows(tmp_path / "run", "SELECT key FROM calls")


def test_dropped_adapter_stops_the_run_and_resume_samples_again(build_command, digit_model, tmp_path):
    with AdapterServer(digit_model) as server:
        server.should_ignore_checkpoints = True
        assert "The sampler is not using the adapter" in run_ttme(*build_command(url=server.url), expected_code=1).err
        assert json.loads(run_ttme("show", tmp_path / "run", "--json").out)["steps_done"] == 1
        server.should_ignore_checkpoints = False
        run_ttme(*build_command(url=server.url))
    assert [update["logprob_gap"] < 1e-4 for update in get_updates(tmp_path / "run")] == [True] * 3


def simulate_shared_gpu(url, log_path):
    """Place the trainer on the sampler's device, which here is the CPU, and log how vLLM would be started."""
    from ttme.search import trainers

    @contextmanager
    def start_vllm(*_, gpus, flags, environment):
        log_path.write_text(json.dumps([flags, environment]))
        yield (url,)

    gpu = Gpu("0", "simulated", 0)
    trainers.get_trainer_placement = lambda _: training_requirements.TrainerPlacement("cpu", gpu, [gpu])
    trainers._check_free_gpu_memory = lambda *_: None
    trainers.start_vllm = start_vllm
    managed_vllm.find_vllm = lambda: "vllm"


def test_vllm_sleeps_during_each_update_on_a_shared_gpu(build_command, digit_model, tmp_path):
    with AdapterServer(digit_model) as server:
        initializer = partial(simulate_shared_gpu, server.url, tmp_path / "start.json")
        run_ttme(*build_command(serving="managed", steps=2), initializer=initializer)
    flags, environment = json.loads((tmp_path / "start.json").read_text())
    assert {"--enable-lora", "--enable-sleep-mode", "lm_head"} <= set(flags) and "VLLM_SERVER_DEV_MODE" in environment
    sequence = [
        kind for kind, _ in groupby(event[0] for event in get_events(server, "sleep", "wake", "load", "sample"))
    ]
    assert sequence == ["load", "sample", "sleep", "wake"] + ["sample", "sleep", "wake", "load"] * 2


@pytest.mark.parametrize(
    ("gpu_count", "endpoint", "device", "sampler_ids"),
    [
        (1, None, "cuda:0", ["0"]),
        (3, None, "cuda:2", ["0", "1"]),
        (2, "localhost:1", "cuda:1", []),
        (0, "x", "cpu", []),
    ],
)
def test_trainer_shares_one_gpu_and_takes_the_last_of_several(gpu_count, endpoint, device, sampler_ids, monkeypatch):
    monkeypatch.setattr(
        placement, "list_gpus", lambda: [Gpu(str(index), "H100", 80 * 2**30) for index in range(gpu_count)]
    )
    values = {"framework": "tttdiscover", "task": "erdos", "arm": "ttt", "training.backend": "local"}
    trainer = training_requirements.get_trainer_placement(
        resolve_settings([("", values | {"endpoint": endpoint or ()})])
    )
    assert (trainer.device, [gpu.id for gpu in trainer.sampler_gpus]) == (device, sampler_ids)
    assert trainer.is_shared == (gpu_count == 1)


@pytest.mark.parametrize(
    ("path", "key", "is_allowed"),
    [("/health", "", True), ("/sleep", "right", True), ("/sleep", "wrong", False), ("/invocations", "", False)],
)
def test_managed_server_requires_its_key_on_every_route(path, key, is_allowed, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "right")
    app, send = AsyncMock(), AsyncMock()
    scope = {"type": "http", "path": path, "headers": [(b"authorization", f"Bearer {key}".encode())] * bool(key)}
    asyncio.run(ApiKeyMiddleware(app)(scope, None, send))
    assert app.called == is_allowed and (is_allowed or send.call_args_list[0].args[0]["status"] == 401)


@pytest.mark.skipif("TTME_VLLM_PYTHON" not in os.environ, reason="opt-in: see CONTRIBUTING.md for TTME_VLLM_PYTHON")
def test_real_vllm_that_the_run_starts_applies_the_whole_adapter(build_command, tmp_path):
    sizes = {"hidden_size": 128, "head_dim": 64, "num_attention_heads": 2, "vocab_size": 512}  # that its kernels take
    model = write_digit_model(tmp_path / "model", **sizes)
    (launcher := tmp_path / "vllm").write_text(  # `vllm serve` crashes in the CPU build
        f'#!/bin/sh\nshift\nexec {os.environ["TTME_VLLM_PYTHON"]} -m vllm.entrypoints.openai.api_server --model "$@"\n'
    )
    launcher.chmod(0o755)
    argv = build_command(model=model, serving="managed", temperature=0.8, vllm_flags="--dtype bfloat16 --enforce-eager")
    print(run_ttme(*argv, env=CPU_ENVIRONMENT | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}).out)
    updates = get_updates(tmp_path / "run")
    assert len(updates) == 3 and all(update["logprob_gap"] < 0.05 for update in updates)
