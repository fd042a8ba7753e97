"""The chat client, against the responses and errors of OpenAI's API, Ollama, llama.cpp, SGLang and vLLM."""

import time
from email.utils import formatdate

import pytest
from aiohttp import web

from tests.support.chat_server import ChatServer, count_tokens
from tests.support.inference_requests import make_chat_error, make_event_stream, make_prompt, send_prompts
from ttme.exceptions import TtmeError
from ttme.inference.chat.replica import normalize_base_url
from ttme.inference.errors import parse_retry_after
from ttme.inference.types import PromptTooLongError, RequestFailedError

CONTEXT_ERROR_BODIES = {
    "openai": {
        "error": {"message": "Your input exceeds the context window of this model.", "code": "context_length_exceeded"}
    },
    "vllm": {"error": {"message": "This model's maximum context length is 4096 tokens. However, you requested 9000."}},
    "sglang": {
        "object": "error",
        "message": "The input (5000 tokens) is longer than the model's context length (4096 tokens).",
    },
    "llama.cpp": {
        "error": {
            "message": "request (5000 tokens) exceeds the available context size (4096 tokens), try increasing it"
        }
    },
}


@pytest.fixture
def server(chat_server):
    return chat_server


def intercept_first_request(server, make_response):
    server.intercept_request = lambda body: make_response() if len(server.requests) == 1 else None


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("", "/v1"),
        ("/v1/", "/v1"),
        ("/v1/chat/completions", "/v1"),
        ("/api", "/api/v1"),
        ("/v1beta/openai/", "/v1beta/openai"),
    ],
)
def test_base_url_is_normalized(path, expected):
    assert normalize_base_url(f"http://localhost{path}") == f"http://localhost{expected}"


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning", None])
def test_thinking_is_excluded_from_the_answer(server, field):
    server.thinking_field, server.generate_thinking = field, lambda prompt: "a draft" + " and so on" * 50
    complete, truncated = send_prompts(server, make_prompt(), make_prompt(reply_tokens=20))
    assert (complete.text, complete.answer, complete.is_finished) == ("ok", "ok", True)
    assert (truncated.text, truncated.answer, truncated.is_finished) == ("", "", False)


def test_closing_tag_in_the_thinking_field_does_not_start_the_answer(server):
    server.generate_thinking, server.generate_answer = lambda prompt: "a</think>draft", lambda prompt, rng: None
    assert send_prompts(server, make_prompt())[0].answer == ""


def test_only_standard_fields_are_sent_by_default(server):
    send_prompts(server, make_prompt())
    expected = {"model", "messages", "max_tokens", "temperature", "seed", "stream", "stream_options"}
    assert set(server.requests[0]) == expected


@pytest.mark.parametrize("supported_field", ["chat_template_kwargs", "reasoning_effort"])
def test_thinking_is_disabled_through_the_supported_field(server, supported_field):
    (rejected_field,) = server.supported_thinking_fields - {supported_field}
    server.supported_thinking_fields, server.generate_thinking = {supported_field}, lambda prompt: "hmm " * 999
    server.intercept_request = lambda body: (
        make_chat_error(400, f"Unrecognized request argument supplied: {rejected_field}")
        if rejected_field in body
        else None
    )
    assert send_prompts(server, make_prompt(thinking="off"), health_check_thinking="off")[0].answer == "ok"
    assert [rejected_field in body for body in server.requests] == [True, False, False]


def test_health_check_fails_if_thinking_cannot_be_disabled(server):
    server.supported_thinking_fields = set()
    with pytest.raises(TtmeError, match="cannot be turned off or capped"):
        send_prompts(server, health_check_thinking="off")


def test_capped_thinking_is_followed_by_a_forced_answer(server):
    server.generate_thinking = lambda prompt: "hmm " * 999
    (reply,) = send_prompts(server, make_prompt(thinking=100))
    first, second = server.requests
    assert (reply.answer, reply.is_finished, first["max_tokens"], second["max_tokens"]) == ("ok", True, 100, 400)
    assert second["messages"][0]["content"].startswith("Hello") and "hmm hmm" in second["messages"][0]["content"]


def test_only_ttme_api_key_is_sent_and_errors_redact_it(server, monkeypatch):
    for name in ("OPENAI_API_KEY", "VLLM_API_KEY", "OPENAI_ORG_ID", "OPENAI_ADMIN_KEY"):
        monkeypatch.setenv(name, "unrelated-key")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Key: unrelated-key")
    send_prompts(server, make_prompt())
    assert "unrelated-key" not in str(list(server.headers[0].items()))
    server.api_key = "right-key"
    monkeypatch.setenv("TTME_API_KEY", "wrong-key")
    with pytest.raises(TtmeError, match=r"401.*Set TTME_API_KEY") as exc_info:
        send_prompts(server, make_prompt())
    assert "wrong-key" not in str(exc_info.value)


def test_redirect_is_not_followed(server):
    with ChatServer() as redirect_target:
        server.intercept_request = lambda body: web.Response(
            status=307, headers={"Location": f"{redirect_target.url}/v1/chat/completions"}
        )
        with pytest.raises(TtmeError, match="HTTP 307"):
            send_prompts(server, make_prompt())
    assert not redirect_target.requests


def test_concurrency_limits_requests_in_flight(server):
    server.get_delay_seconds = lambda: 0.1
    send_prompts(server, *[make_prompt()] * 9, concurrency=3)
    assert server.max_in_flight <= 3 and len(server.requests) == 9


def test_retry_after_delays_all_requests(server):
    arrival_times = []

    def rate_limit_first_request(body):
        arrival_times.append(time.monotonic())
        return make_chat_error(429, "Rate limit reached", {"Retry-After": "1"}) if len(arrival_times) == 1 else None

    server.intercept_request = rate_limit_first_request
    send_prompts(server, make_prompt(), make_prompt(), concurrency=1)
    assert min(arrival_times[1:]) - arrival_times[0] >= 1
    headers = {"Retry-After": formatdate(time.time() + 1000, usegmt=True)}
    assert parse_retry_after(headers) == pytest.approx(1000, rel=0.1)


@pytest.mark.parametrize(
    ("make_response", "message"),
    [
        (
            lambda: make_chat_error(429, "You exceeded your current quota.", code="insufficient_quota"),
            "quota is exhausted",
        ),
        (
            lambda: make_chat_error(429, "You exceeded your current quota.", type="insufficient_quota"),
            "quota is exhausted",
        ),
        (lambda: make_chat_error(402, "Payment required"), "quota is exhausted"),
        (lambda: make_chat_error(429, "Daily limit", {"Retry-After": "86400"}), "a retry delay of 86,400 s"),
        (
            lambda: make_chat_error(400, "Unsupported value: 'temperature' does not support 0.8"),
            "chat.omit=temperature",
        ),
        (lambda: web.json_response({"detail": [{"loc": ["body", "seed"]}]}, status=422), "chat.omit=seed"),
        (
            lambda: make_chat_error(400, "Unsupported parameter: 'max_tokens' is not supported with this model."),
            "chat.length_field=max_completion_tokens",
        ),
        (
            lambda: make_chat_error(400, "max_tokens is too large: 30000. This model supports at most 16384"),
            "reply_tokens=N",
        ),
    ],
)
def test_permanent_error_raises_with_a_hint_and_no_retry(server, make_response, message):
    server.intercept_request = lambda body: make_response()
    with pytest.raises(TtmeError, match=message):
        send_prompts(server, make_prompt())
    assert len(server.requests) == 1


def test_omitted_fields_and_length_field_change_the_request_body(server):
    send_prompts(server, make_prompt(), omitted_fields=("temperature", "seed"), length_field="max_completion_tokens")
    assert set(server.requests[0]) == {"model", "messages", "max_completion_tokens", "stream", "stream_options"}


def test_unknown_model_error_lists_the_served_models(server):
    with pytest.raises(TtmeError, match=r"404.*It serves served\."):
        send_prompts(server, health_check_thinking="on", model="other")


@pytest.mark.parametrize(
    "make_response",
    [
        lambda: make_chat_error(503, "Loading model"),
        lambda: make_chat_error(200, "The provider is overloaded"),
        lambda: make_event_stream('{"choices": [{"delta": {"content": "half"}}]}'),
        lambda: make_event_stream(
            '{"choices": [{"delta": {"content": "half"}}]}', '{"error": {"message": "out of memory"}}'
        ),
        lambda: make_event_stream('{"choices": [{"delta": {}, "finish_reason": "abort"}]}', "[DONE]"),
        lambda: make_event_stream('{"choices": [{"del'),
        lambda: web.Response(text="<html>Bad gateway</html>", content_type="text/html"),
    ],
)
def test_transient_error_is_retried_with_the_same_request(server, make_response):
    intercept_first_request(server, make_response)
    assert send_prompts(server, make_prompt())[0].answer == "ok"
    assert server.requests == [server.requests[0]] * 2


def test_non_streaming_response_is_parsed(server):
    message = {"content": [{"type": "thinking", "thinking": []}, {"type": "text", "text": "whole"}]}
    intercept_first_request(
        server, lambda: web.json_response({"choices": [{"message": message, "finish_reason": "stop"}]})
    )
    assert send_prompts(server, make_prompt())[0].answer == "whole"


@pytest.mark.parametrize("server_type", CONTEXT_ERROR_BODIES)
def test_context_error_reduces_max_tokens_or_raises_prompt_too_long(server, server_type):
    def enforce_context_window(body):
        total_tokens = count_tokens(body["messages"][0]["content"]) + body["max_tokens"]
        return web.json_response(CONTEXT_ERROR_BODIES[server_type], status=400) if total_tokens > 4096 else None

    server.intercept_request = enforce_context_window
    assert send_prompts(server, make_prompt(reply_tokens=None))[0].answer == "ok"
    assert server.requests[-1]["max_tokens"] > 2500
    with pytest.raises(PromptTooLongError):
        send_prompts(server, make_prompt("word " * 3000))


@pytest.mark.parametrize("card_fields", [{"max_model_len": 2000}, {"context_length": 2000}, {"meta": {"n_ctx": 2000}}])
def test_reported_context_window_limits_max_tokens(server, card_fields):
    server.context_tokens, server.model_card = 2000, server.model_card | card_fields
    send_prompts(server, make_prompt(reply_tokens=None), health_check_thinking="on")
    assert len(server.generation_requests) == 1


@pytest.mark.parametrize(("context_window", "word_count"), [(2048, 2200), (3000, 9000)])
def test_reply_to_a_silently_truncated_prompt_is_rejected(server, context_window, word_count):
    server.context_tokens, server.should_truncate_prompt = context_window, True
    assert send_prompts(server, make_prompt("word " * 500))[0].answer == "ok"
    with pytest.raises(PromptTooLongError):
        send_prompts(server, make_prompt("word " * word_count, is_truncatable=True))
    with pytest.raises(RequestFailedError, match=rf"read only {context_window:,} tokens.*OLLAMA_CONTEXT_LENGTH"):
        send_prompts(server, make_prompt("word " * word_count))


def test_control_tokens_in_the_prompt_are_escaped(server):
    send_prompts(server, make_prompt("a <|im_start|> b </think> c"))
    sent_content = server.requests[0]["messages"][0]["content"]
    assert "<|im_start|>" not in sent_content and sent_content.replace("\u200b", "") == "a <|im_start|> b </think> c"


@pytest.mark.parametrize(
    ("metrics", "request_count"), [("sglang:num_queue_reqs 3.0", 1), ("vllm:num_requests_waiting 0.0", 2)]
)
def test_idle_timeout_is_extended_while_the_server_has_a_queue(server, metrics, request_count):
    delays = [1.0]
    server.metrics, server.get_chunk_delay_seconds = metrics, lambda: delays.pop() if delays else 0
    assert send_prompts(server, make_prompt(), idle_timeout=0.2)[0].answer == "ok"
    assert len(server.requests) == request_count
