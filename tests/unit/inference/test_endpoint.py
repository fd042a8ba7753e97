import asyncio
import json
from dataclasses import replace
from pathlib import Path

import pytest
from aiohttp import web

from tests.support.inference_requests import send_token_requests
from tests.support.server import FAILURE_MODES, ScriptedServer
from ttme.exceptions import TtmeError
from ttme.inference.types import Completion, Request
from ttme.inference.vllm import ExpectedModel, VllmEndpoint, VllmReplica

RECORDINGS_DIRECTORY = Path(__file__).parents[4] / "shared" / "wire"


@pytest.fixture(autouse=True)
def fixed_reply(server):
    server.generate_raw_reply = lambda prompt, rng: "ok"


@pytest.mark.parametrize("suffix", ["", "/", "/v1", "/v1/"])
def test_base_url_accepts_a_v1_suffix(server, suffix):
    assert send_token_requests([server.url + suffix], 0) == [
        Completion([*server.tokenizer.encode("ok").ids, 256], "stop", 0)
    ]


@pytest.mark.parametrize("failure_mode", FAILURE_MODES)
def test_transient_error_is_retried_with_the_same_request(server, failure_mode):
    expected, failure_modes = send_token_requests([server.url], 0), iter([failure_mode, failure_mode])
    server.get_failure_mode = lambda: next(failure_modes, None)
    (completion,) = send_token_requests([server.url], 0, idle_timeout=0.5 if failure_mode == "silent" else 30)
    assert [replace(completion, lost_tokens=0)] == expected
    if failure_mode in ("error event", "aborted", "unfinished", "silent"):
        assert completion.lost_tokens == 2
    assert len(server.requests) >= 4 and all(request == server.requests[0] for request in server.requests)


def test_idle_timeout_is_extended_while_the_server_has_a_queue(server):
    server.get_delay_seconds = lambda: 1
    server.queued_count = 1
    assert send_token_requests([server.url], 0, idle_timeout=0.2)[0].lost_tokens == 0
    assert len(server.requests) == 1


def test_idle_timeout_is_extended_before_the_first_token(server):
    server.queue_seconds = 1
    assert send_token_requests([server.url], 0, idle_timeout=0.2)[0].finish == "stop"
    assert len(server.requests) == 1


def test_affinity_selects_a_replica_and_fails_over(server, model_directories):
    with ScriptedServer(model_directories["qwen3"]) as second_server:
        second_server.generate_raw_reply = server.generate_raw_reply
        send_token_requests([server.url, second_server.url], 0, 1, 1, 1)
    assert (len(server.requests), len(second_server.requests)) == (1, 3)
    assert len(send_token_requests([server.url, second_server.url], 1, 1)) == 2


def test_outage_timeout_raises_with_the_cause(server):
    server.get_failure_mode = lambda: "503"
    with pytest.raises(TtmeError, match=r"failing for over 0\.3 s: HTTP 503"):
        send_token_requests([server.url], 0, outage_seconds=0.3)


def test_api_key_is_read_from_the_environment_and_redacted(server, monkeypatch):
    server.api_key = "right-key"
    monkeypatch.setenv("TTME_API_KEY", "wrong-key")
    with pytest.raises(TtmeError, match=r"401.*TTME_API_KEY") as exc_info:
        send_token_requests([server.url], 0)
    assert "wrong-key" not in str(exc_info.value)
    monkeypatch.setenv("TTME_API_KEY", "right-key\r\n")
    assert send_token_requests([server.url], 0)[0].finish == "stop"


def test_replica_check_rejects_a_short_context_or_another_model(server):
    server.context = 2048
    with pytest.raises(TtmeError, match="--max-model-len 4096"):
        send_token_requests([server.url])
    server.model_root = "org/distilled-model"
    with pytest.raises(TtmeError, match="serves org/distilled-model, not org/model"):
        send_token_requests([server.url], context_window=2048)


@pytest.mark.skipif(not RECORDINGS_DIRECTORY.is_dir(), reason="../shared/wire, the recorded vLLM traffic, is missing")
def test_recorded_vllm_stream_is_parsed(model_directories):
    recorded = json.loads((RECORDINGS_DIRECTORY / "completion_stream_n2.json").read_text())["response"]
    first_choice = "\n\n".join(event for event in recorded.split("\n\n") if '"index":1' not in event)

    class ReplayServer(ScriptedServer):
        async def _handle_completion(self, request):
            return web.Response(text=first_choice, content_type="text/event-stream")

    async def generate_completion(url):
        endpoint = VllmEndpoint([VllmReplica(url, ExpectedModel("", 0), 30)], outage_seconds=1)
        try:
            return await endpoint.generate_completion(Request([1], 2, 1.0, 0, []))
        finally:
            await endpoint.close()

    with ReplayServer(model_directories["qwen3"]) as replay_server:
        assert asyncio.run(generate_completion(replay_server.url)) == Completion([23513, 314], "length", 0)


@pytest.mark.parametrize(("version", "is_accepted"), [("0.22.1", True), ("0.36.0", False), (None, False)])
def test_rope_override_requires_a_version_that_reads_attn_factor(model_directories, version, is_accepted):
    class VersionedServer(ScriptedServer):
        def get_routes(self):
            return super().get_routes() + [web.get("/version", self._handle_version)] * bool(version)

        async def _handle_version(self, request):
            return web.json_response({"version": version})

    async def check_replicas(url):
        endpoint = VllmEndpoint([VllmReplica(url, ExpectedModel("", 0, rope_override="{}"), 30)], outage_seconds=1)
        try:
            return await asyncio.gather(endpoint.check_replicas(), return_exceptions=True)
        finally:
            await endpoint.close()

    with VersionedServer(model_directories["qwen3"]) as versioned_server:
        (error,) = asyncio.run(check_replicas(versioned_server.url))
    assert error is None if is_accepted else "--hf-overrides '{}', and pass --set endpoint_has_overrides" in str(error)
