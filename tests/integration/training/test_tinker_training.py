"""The tinker back end: whole runs on a fake SDK, and the real SDK on failing loopback servers."""

import asyncio
import json
import os
import re
import shutil
import signal
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest
from aiohttp import web

from tests.conftest import require_checkout
from tests.integration.training.conftest import get_updates
from tests.support import fake_tinker
from tests.support.runner import build_run_argv, query_rows, read_full_state, run_ttme, start_ttme, wait_until
from tests.support.server import LoopbackServer, ScriptedServer
from ttme import compare
from ttme.exceptions import TtmeError
from ttme.inference.hub import fetch_model
from ttme.store import Store
from ttme.training import server_monitor
from ttme.training.credentials import TinkerConnection
from ttme.training.server_monitor import ServerMonitor

KEY = "tml-secret"


class HealthServer(LoopbackServer):
    """Answers the health route, unless `is_paused`, and every other route with `status`."""

    status = 404
    is_paused = False
    has_config_route = False  # which the SDK fetches as it starts

    def get_routes(self):
        config_routes = [web.post("/api/v1/client/{kind}", self._get_config)] * self.has_config_route
        return [
            web.get("/api/v1/healthz", self._get_health),
            *config_routes,
            web.route("*", "/{x:.*}", self._reject_request),
        ]

    async def _get_config(self, request):
        return web.json_response({})

    async def _get_health(self, request):
        await asyncio.sleep(3600 * self.is_paused)
        return web.Response()

    async def _reject_request(self, request):
        return web.json_response({"detail": f"refused {request.headers.get('X-API-Key')}"}, status=self.status)


@pytest.fixture
def health_server():
    require_checkout("tttdiscover")
    with HealthServer() as server:
        yield server


def use_fake_tinker(model, log, kill_step=None, **options):
    server = ScriptedServer(fetch_model(str(model), None))

    def generate_reply(prompt, parameters):
        if kill_step and len(fake_tinker.read_events(log, "step")) == kill_step:
            os.kill(os.getpid(), signal.SIGKILL)
        return server.generate_reply(prompt, parameters.seed, parameters.max_tokens, parameters.stop)

    fake_tinker.install_fake_sdk(generate_reply, log, **{"model_names": [str(model)]} | options)


@pytest.fixture
def run_on_tinker(model_directories, health_server, tmp_path):
    def run_command(name="run", expected_code=0, fake_options=None, model=model_directories["qwen3"], **settings):
        argv = build_run_argv("tttdiscover", "demo", tmp_path / name, model, None, **{"arm": "ttt"} | settings)
        initializer = partial(use_fake_tinker, model, tmp_path / f"{name}.log", **fake_options or {})
        environment = {"TINKER_API_KEY": KEY, "TINKER_BASE_URL": health_server.url}
        process = run_ttme(*argv, env=environment, initializer=initializer, expected_code=expected_code)
        return process, partial(fake_tinker.read_events, tmp_path / f"{name}.log")

    return run_command


def test_ttt_runs_upstreams_rl_at_its_settings(run_on_tinker, tmp_path):
    _, get_events = run_on_tinker(parents=1)
    directory = tmp_path / "run"
    assert [event["rank"] for event in get_events("create")] == [32]
    assert [event["learning_rate"] for event in get_events("step")] == [4e-5] * 4
    assert {(event["loss"], *event["logprobs"]) for event in get_events("train")} == {
        ("importance_sampling", -0.5, 0.0)
    }
    assert [event["version"] for event in get_events("sample")] == [n // 4 for n in range(16)]
    assert [(row["lora"], row["reference_passes"]) for row in query_rows(directory, "SELECT * FROM training")] == [
        (1, 1)
    ] * 4
    assert [(update["kl"], update["grad_norm"]) for update in get_updates(directory)] == [
        (pytest.approx(0.1), None)
    ] * 4
    assert [event["path"].split("/", 3)[3] for event in get_events("delete")] == [
        f"{kind}/00000{step}" for step in (2, 4) for kind in ("weights", "sampler_weights")
    ]
    assert not any(KEY.encode() in path.read_bytes() for path in directory.rglob("*") if path.is_file())


def test_combined_arm_samples_memory_from_updated_weights_and_resumes(run_on_tinker, model_directories, tmp_path):
    _, get_events = run_on_tinker("clean", arm="ttt+ttme", parents=1)
    decode = ScriptedServer(model_directories["qwen3"]).tokenizer.decode
    assert [e["version"] for e in get_events("sample") if "<guidelines>" in decode(e["prompt"])] == [2, 4]

    run_on_tinker("killed", arm="ttt+ttme", parents=1, expected_code=-signal.SIGKILL, fake_options={"kill_step": 3})
    _, get_resumed_events = run_on_tinker("killed", arm="ttt+ttme", parents=1)
    assert read_full_state(tmp_path / "killed") == read_full_state(tmp_path / "clean")
    batches = {event["version"]: event["digest"] for event in get_events("train")}
    assert [(e["version"], e["digest"]) for e in get_resumed_events("train")] == [
        (n, batches[n]) for n in (0, 1, 2, 2, 3)
    ]


def omit_first_logprob(length):
    return [-0.6] * (length - 1)


def test_custom_server_gets_no_tinker_key_and_forced_tokens_no_advantage(run_on_tinker, health_server, tmp_path):
    settings = {"steps": 1, "thinking": 3, "training__url": health_server.url}
    _, get_events = run_on_tinker(fake_options={"prompt_logprobs": omit_first_logprob}, **settings)
    assert [event["api_key"] for event in get_events("connect")] == ["tml-none"]
    assert len(query_rows(tmp_path / "run", "SELECT key FROM calls WHERE key LIKE '%/2'")) == 8
    assert [event["unsampled_advantages"] for event in get_events("train")] == [[0]]
    assert health_server.url.encode() not in (tmp_path / "run/run.sqlite").read_bytes()


def return_no_logprobs(length):
    return None


@pytest.mark.parametrize(
    ("fake_options", "expected"),
    [
        ({"prompt_logprobs": return_no_logprobs}, "returned 0 prompt log-probabilities .* KL penalty"),
        ({"model_names": ["other/model"]}, "cannot train .* Pass one of these as --model: other/model"),
        ({"context": 4096}, "--set context=4096"),
    ],
)
def test_unsuitable_server_is_refused_before_any_sampling(fake_options, expected, run_on_tinker, tmp_path):
    process, _ = run_on_tinker(expected_code=1, fake_options=fake_options)
    assert re.search(expected, process.err) and not query_rows(tmp_path / "run", "SELECT key FROM calls")


def test_killed_run_of_store_format_3_opens_unchanged_and_resumes(run_on_tinker, tmp_path):
    """The fixture was written at 824d41c, on a fake SDK whose checkpoint paths were version numbers."""
    directory = shutil.copytree(Path(__file__).parents[2] / "store/format_3/killed_ttt", tmp_path / "run")
    before = (directory / "run.sqlite").read_bytes()
    training = json.loads(run_ttme("show", directory, "--json").out)["training"]
    assert training["backend"] == "tinker" and [update["loss"] for update in training["updates"]] == [None] * 3
    run_ttme("report", directory, "--out", tmp_path / "report.html")
    assert compare(directory).experiments[0].cost["ttt"]["train"].flops > 0
    assert (directory / "run.sqlite").read_bytes() == before

    settings = {"context": 4096, "reply_tokens": 1000, "temperature": 0.8}
    _, get_events = run_on_tinker(model="HuggingFaceTB/SmolLM2-135M-Instruct", **settings)
    assert [event["version"] for event in get_events("sample")] == [3] * 8
    assert [update["loss"] is None for update in get_updates(directory)] == [True, True, False, False]

    with closing(Store.from_directory(other := shutil.copytree(directory, tmp_path / "other"))) as store:
        stored = store.metadata.settings
        store.metadata.put_documents(settings=stored | {"training": stored["training"] | {"backend": "local"}})
    (experiment,) = compare(directory, other).experiments
    assert [difference.what for difference in experiment.uncontrolled] == ["training.backend"]


def build_real_sdk_command(model_directories, tmp_path, url):
    return build_run_argv(
        "tttdiscover", "demo", tmp_path / "run", model_directories["qwen3"], None, arm="ttt", training__url=url
    )


def test_billing_pause_is_reported_without_the_key(model_directories, tmp_path):
    require_checkout("tttdiscover")
    server = HealthServer()
    server.status, server.has_config_route = 402, True
    with server:
        process = start_ttme(
            *build_real_sdk_command(model_directories, tmp_path, server.url), env={"TTME_TRAINING_API_KEY": KEY}
        )
        wait_until(lambda: "paused due to billing" in process.err or not process.process.is_alive())
        process.process.terminate()
    assert re.search(r"warning: .* paused due to billing.*refused \[key\]", process.wait_for_exit(expected_code=1).err)


def test_refused_key_and_absent_server_are_named(model_directories, tmp_path):
    require_checkout("tttdiscover")
    with HealthServer() as server:
        server.status = 401
        argv = build_real_sdk_command(model_directories, tmp_path, server.url)
        assert "Set TTME_TRAINING_API_KEY" in run_ttme(*argv, expected_code=1).err
        server.status = 402
        assert "Error code: 402" in run_ttme(*argv, expected_code=1).err
    assert f"No Tinker-API server answers at {server.url}" in run_ttme(*argv, expected_code=1).err


@pytest.mark.parametrize(("failure", "outage_seconds"), [("exit", 3600), ("pause", 1)])
def test_server_outage_during_a_call_is_reported(failure, outage_seconds, monkeypatch):
    for name, seconds in {"POLL_INTERVAL": 0.1, "WARNING_DELAY": 0, "CONNECTION_REFUSED_TIMEOUT": 1}.items():
        monkeypatch.setattr(server_monitor, f"{name}_SECONDS", seconds)
    messages = []
    monkeypatch.setattr(server_monitor.logger, "warning", messages.append)

    async def wait_on_lost_server():
        server = HealthServer().__enter__()
        monitor = ServerMonitor(TinkerConnection.from_url(server.url), outage_seconds, 3600)
        await monitor.start_polling()
        server.is_paused = True
        if failure == "exit":
            server.__exit__()
        try:
            await monitor.await_result(asyncio.Future())
        finally:
            await monitor.stop_polling()

    with pytest.raises(TtmeError, match="is unreachable"):
        asyncio.run(wait_on_lost_server())
    assert len(messages) == 1 and "has not answered" in messages[0]
