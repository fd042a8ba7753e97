"""Errors that are specific to one request fail only that request, and report their cause."""

import asyncio
from types import SimpleNamespace

import pytest
from aiohttp import web

from tests.support.chat_server import ChatServer
from tests.support.inference_requests import make_chat_error, make_prompt, make_reply, send_prompts, send_token_requests
from ttme.exceptions import TtmeError
from ttme.inference import idle_timeout
from ttme.inference.chat.token_counts import Usage
from ttme.inference.errors import TransientServerError
from ttme.inference.thinking import TAG_PAIRS, detect_template_tags
from ttme.inference.types import PromptTooLongError, RequestFailedError

URL_KEY = "k3y-in-the-path"


def intercept_generation_requests(chat_server, make_response):
    chat_server.intercept_request = lambda body: (
        make_response(body) if body in chat_server.generation_requests else None
    )


@pytest.mark.parametrize("tags", TAG_PAIRS, ids=lambda tags: tags.opening_tag)
def test_inline_thinking_is_excluded_from_the_answer(chat_server, tags):
    replies = {
        "complete": f"{tags.opening_tag}\ndraft{tags.closing_tag}final",
        "opened by the template": f"draft{tags.closing_tag}final",
        "unclosed": f"{tags.opening_tag}\ndraft",
    }
    chat_server.intercept_request = lambda body: make_reply(replies[body["messages"][0]["content"]])
    answers = [reply.answer.strip() for reply in send_prompts(chat_server, *map(make_prompt, replies))]
    assert answers == ["final", "final", ""]
    assert detect_template_tags(f"{{{{ '{tags.opening_tag}' }}}}", []) is tags


def test_missing_finish_reason_is_retried_with_new_seeds_then_fails(chat_server):
    chat_server.intercept_request = lambda body: (
        make_reply("again " * 9, None) if body["seed"] == chat_server.requests[0]["seed"] else None
    )
    assert send_prompts(chat_server, make_prompt())[0].answer == "ok" and len(chat_server.requests) == 3
    chat_server.requests.clear()
    intercept_generation_requests(chat_server, lambda body: make_reply("again " * 9, None))
    with pytest.raises(RequestFailedError, match="no finish reason 4 times"):
        send_prompts(chat_server, make_prompt())
    assert len({body["seed"] for body in chat_server.generation_requests}) == 3


@pytest.mark.parametrize(
    ("make_response", "cause"),
    [
        (
            lambda _: make_chat_error(400, "The prompt was filtered.", code="content_filter"),
            "content filter refused it",
        ),
        (
            lambda _: make_chat_error(400, "Your seed prompt was rejected.", code="invalid_prompt"),
            "content filter refused it",
        ),
        (lambda _: make_chat_error(403, "Your input was flagged for violence"), "content filter refused it"),
        (lambda _: make_reply("def solve(", "content_filter"), r"content filter ended the reply \(content_filter"),
        (lambda _: make_chat_error(400, "Invalid surrogate in string"), "refused it: HTTP 400 Invalid surrogate"),
        (
            lambda _: make_chat_error(500, "Failed to parse the tool call"),
            "failed it 10 times: HTTP 500 Failed to parse",
        ),
    ],
)
def test_prompt_specific_error_fails_only_that_request(chat_server, make_response, cause):
    intercept_generation_requests(chat_server, make_response)
    with pytest.raises(RequestFailedError, match=cause):
        send_prompts(chat_server, make_prompt(), health_check_thinking="on")


def test_error_on_every_request_is_an_outage(chat_server):
    chat_server.intercept_request = lambda body: make_chat_error(500, "The runner has crashed")
    with pytest.raises(TtmeError, match=r"failing for over 0\.3 s"):
        send_prompts(chat_server, make_prompt(), outage_seconds=0.3)


def test_prompt_specific_vllm_error_fails_only_that_request(server):
    server.get_failure_mode = lambda: "500" if len(server.requests[-1]["prompt"]) > 1 else None
    with pytest.raises(RequestFailedError, match="failed it 10 times: HTTP 500"):
        send_token_requests([server.url], 0)


def test_token_rate_limit_reduces_max_tokens(chat_server):
    message = "Request too large for m on tokens per min (TPM): Limit 30000, Requested 32245."
    chat_server.intercept_request = lambda body: make_chat_error(429, message) if body["max_tokens"] > 29_990 else None
    assert send_prompts(chat_server, make_prompt(reply_tokens=None))[0].answer == "ok"
    assert len(chat_server.requests) == 2


@pytest.mark.parametrize(
    ("usage", "expected"),
    [
        ({"prompt_tokens": 9, "completion_tokens": 3, "total_tokens": 105}, Usage(9, 96)),
        ({"prompt_tokens": "9", "completion_tokens": "3", "total_tokens": "105"}, Usage(9, 96)),
        (
            {"prompt_tokens": 9.0, "completion_tokens": 3, "prompt_tokens_details": {"cached_tokens": "4"}},
            Usage(9, 3, 4),
        ),
        ({"prompt_tokens": "many", "completion_tokens": -1, "prompt_tokens_details": []}, Usage()),
    ],
)
def test_usage_includes_hidden_thinking_and_accepts_strings(chat_server, usage, expected):
    chat_server.intercept_request = lambda body: make_reply("ok", usage=usage)
    assert Usage.from_json(usage) == expected and send_prompts(chat_server, make_prompt())[0].answer == "ok"


def test_reply_that_overflows_the_server_context_is_rejected(chat_server):
    chat_server.model_card["context_length"] = 4096
    intercept_generation_requests(
        chat_server, lambda body: make_reply("junk", usage={"prompt_tokens": 4067, "completion_tokens": 485})
    )
    with pytest.raises(RequestFailedError, match=r"4,067 prompt tokens and 485 reply.*4,096.*OLLAMA_CONTEXT_LENGTH"):
        send_prompts(chat_server, make_prompt(), health_check_thinking="on")
    with pytest.raises(PromptTooLongError):
        send_prompts(chat_server, make_prompt(is_truncatable=True), health_check_thinking="on")


@pytest.mark.parametrize(("thinks_in_health_check", "reply_tokens"), [(True, 16), (False, 400)])
def test_hidden_thinking_is_detected_and_extra_body_disables_it(chat_server, thinks_in_health_check, reply_tokens):
    def reply_with_hidden_thinking(body):
        is_thinking = "thinking" not in body and (thinks_in_health_check or body in chat_server.generation_requests)
        return make_reply("51", usage={"prompt_tokens": 9, "completion_tokens": reply_tokens if is_thinking else 2})

    chat_server.intercept_request = reply_with_hidden_thinking
    with pytest.raises(TtmeError, match=r"generates thinking although the request disables it.*chat\.extra_body"):
        send_prompts(chat_server, make_prompt(thinking="off"), health_check_thinking="off")
    options = {"health_check_thinking": "off", "extra_body": {"thinking": {"type": "disabled"}}}
    assert send_prompts(chat_server, make_prompt(thinking="off"), **options)[0].answer


def test_stalled_stream_raises_after_one_idle_timeout(monkeypatch):
    clock = [0.0]

    async def advance_clock(tasks, timeout):
        clock[0] += timeout
        return set(), tasks

    async def is_queued():
        return False

    monkeypatch.setattr(idle_timeout.asyncio, "wait", advance_clock)
    monkeypatch.setattr(idle_timeout, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    with pytest.raises(TransientServerError, match="no token for 300 s"):
        asyncio.run(idle_timeout.await_stream(asyncio.sleep(9), lambda: min(clock[0], 10), is_queued, 300))
    assert clock[0] - 10 == 300


def test_key_in_the_url_path_is_redacted_from_errors():
    class Gateway(ChatServer):
        url = property(lambda self: f"http://127.0.0.1:{self.port}/{URL_KEY}/v1")

        def get_routes(self):
            return [web.route("*", "/{path:.*}", self._echo_path)]

        async def _echo_path(self, request):
            return make_chat_error(404, f"Cannot {request.method} {request.path}")

    with Gateway() as gateway:
        for send_request in (
            lambda: send_prompts(gateway, make_prompt()),
            lambda: send_token_requests([gateway.url], 0),
        ):
            with pytest.raises(TtmeError, match=r"Cannot \w+ /\*\*\*/v1") as exc_info:
                send_request()
            assert URL_KEY not in str(exc_info.value)
