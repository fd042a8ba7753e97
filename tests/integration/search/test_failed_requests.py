"""Runs on a chat server that fails some requests or changes its model."""

import pytest
from aiohttp import web

from tests.conftest import require_checkout
from tests.support import fake_llm
from tests.support.chat_server import ChatServer
from tests.support.inference_requests import make_chat_error, make_reply
from tests.support.method_files import MINIMAL_METHOD
from tests.support.runner import query_rows, run_ttme
from ttme import load
from ttme.search.replay import derive_seed

API_KEY = "k3y-in-the-path"


def test_failed_request_fails_one_candidate_and_is_not_distilled(framework, build_chat_run, chat_server):
    seeds = [derive_seed(0, f"0/generate/0-{position}/1") % 2**31 for position in range(8)]

    def fail_selected_requests(body):
        operation = fake_llm.detect_operation(body["messages"][-1]["content"])
        if body["seed"] == seeds[0] or operation == "extract":
            return make_chat_error(400, "The prompt was filtered.", code="content_filter")
        # Candidate 0-1 and its retries, which have other seeds, get no finish reason.
        if body in chat_server.generation_requests and operation == "generate" and body["seed"] not in seeds[2:]:
            return make_reply("again", None)
        return None

    chat_server.intercept_request = fail_selected_requests
    argv, run_directory = build_chat_run(framework, steps=1, seed=0, memory__interval=1)
    run_ttme(*argv)
    errors = [row["error"] or "" for row in query_rows(run_directory, "SELECT error FROM candidates ORDER BY position")]
    assert "content filter refused it" in errors[0] and "no finish reason 4 times" in errors[1]
    assert ["request failed" in error for error in errors] == [True] * 2 + [False] * 6
    summary = load(run_directory).summary
    assert summary.tokens.lost == 3 and summary.guidelines and summary.memory_calls["extract"].failed
    assert query_rows(run_directory, "SELECT reply_tokens FROM calls WHERE candidate = '0-1'") == [{"reply_tokens": 1}]
    distill_calls = query_rows(run_directory, "SELECT prompt FROM calls WHERE operation = 'distill'")
    assert "request failed" not in distill_calls[0]["prompt"]


@pytest.mark.parametrize("is_server_fixed", [True, False])
def test_run_stops_when_all_requests_fail_and_resume_continues(framework, is_server_fixed, build_chat_run, chat_server):
    chat_server.intercept_request = lambda body: (
        make_chat_error(400, "Rejected.", code="invalid_prompt") if body in chat_server.generation_requests else None
    )
    argv, run_directory = build_chat_run(framework, steps=1, parents=1, arm="none")
    stderr = run_ttme(*argv, expected_code=1).err
    assert "Every request of step 0 failed: the server's content filter" in stderr
    if is_server_fixed:
        chat_server.intercept_request = lambda body: None
    run_ttme(*argv)
    assert bool(load(run_directory).summary.candidates.valid) == is_server_fixed


@pytest.mark.parametrize("is_model_restored", [True, False])
def test_model_change_stops_run_and_is_reported_if_used(framework, is_model_restored, build_chat_run, chat_server):
    chat_server.intercept_request = lambda body: (
        make_reply("hello", model="other") if len(chat_server.generation_requests) > 2 else None
    )
    argv, run_directory = build_chat_run(framework, steps=1, parents=1, arm="none", concurrency=1)
    assert "is now other, and the run began with served" in run_ttme(*argv, expected_code=1).err
    if is_model_restored:
        chat_server.intercept_request = lambda body: None
    run_ttme(*argv)
    for command in ("show", "compare"):
        output = " ".join(run_ttme(command, run_directory).out.split())
        assert ("served gave 2, other gave 2" in output) != is_model_restored


def test_extra_body_is_validated_and_sent(build_chat_run, chat_server):
    argv, _ = build_chat_run(steps=1, parents=1, candidates=1, arm="none")
    assert "TTME sets seed itself" in run_ttme(*argv, "--set", 'chat.extra_body={"seed": 1}', expected_code=2).err
    run_ttme(*argv, "--set", 'chat.extra_body={"thinking": {"type": "disabled"}}')
    assert chat_server.generation_requests
    assert all(body["thinking"] == {"type": "disabled"} for body in chat_server.requests)


class KeyInPathServer(ChatServer):
    """A gateway that takes the API key as a segment of the URL path."""

    def get_routes(self):
        return [web.post(f"/{API_KEY}/v1/chat/completions", self._handle_chat)]


def test_study_redacts_keys_in_endpoint_url_and_method_source(tmp_path):
    require_checkout("tttdiscover")
    (tmp_path / "client.py").write_text(f"API_KEY = '{API_KEY}'")
    (tmp_path / "mine.py").write_text(f"import client\n{MINIMAL_METHOD}")
    (tmp_path / "study.toml").write_text('framework = "tttdiscover"\ntasks = ["demo"]\narms = ["mine.py"]\nseeds = [0]')
    with KeyInPathServer() as gateway:
        gateway.intercept_request = lambda body: (
            make_chat_error(402, "Payment required") if len(gateway.generation_requests) > 2 else None
        )
        argv = ["study", tmp_path / "study.toml", "--out", tmp_path / "out", "--api", "chat", "--set=model=served"]
        argv += ["--endpoint", f"{gateway.url}/{API_KEY}/v1"]
        assert API_KEY not in run_ttme(*argv, "--dry-run", "--json").out
        assert API_KEY not in run_ttme(*argv, expected_code=1).err
    contents = b"".join(path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file())
    assert b"run the same command" in contents and b"API_KEY" in contents and API_KEY.encode() not in contents
