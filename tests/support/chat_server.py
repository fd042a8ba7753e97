"""A scripted loopback server for the chat API. Its attributes reproduce the differences between real servers."""

import asyncio
import random
from contextlib import suppress

import orjson
from aiohttp import web

from tests.support import fake_llm
from tests.support.server import LoopbackServer, make_error_response


def count_tokens(text):
    """Return the server's token count for `text`: one token per 3 characters."""
    return len(text) // 3


class ChatServer(LoopbackServer):
    """`generate_answer(prompt, rng)` returns the content, and `generate_thinking(prompt)` the thinking before it.

    `intercept_request(body)` returns a response to send instead, or None.
    """

    def __init__(self, *, context_tokens=200_000, api_key=None):
        super().__init__(api_key=api_key)
        self.context_tokens = context_tokens
        self.model_card = {"id": "served"}
        self.reply_model = "served"
        self.generate_answer = fake_llm.generate_answer
        self.generate_thinking = lambda prompt: "Hmm."
        self.thinking_field = "reasoning_content"  # None leaves the thinking in the content
        self.supported_thinking_fields = {"chat_template_kwargs", "reasoning_effort"}
        self.should_truncate_prompt = False
        self.should_report_usage = True
        self.intercept_request = lambda body: None
        self.get_delay_seconds = lambda: 0
        self.get_chunk_delay_seconds = lambda: 0  # after each chunk of a reply
        self.metrics = ""
        self.requests = []
        self.headers = []
        self.in_flight = 0
        self.max_in_flight = 0

    @property
    def generation_requests(self):
        """The request bodies, excluding health checks."""
        return [body for body in self.requests if "17 times 3" not in body["messages"][0]["content"]]

    def get_routes(self):
        return [
            web.get("/v1/models", self._handle_models),
            web.get("/metrics", self._handle_metrics),
            web.post("/v1/chat/completions", self._handle_chat),
        ]

    async def _handle_metrics(self, request):
        return web.Response(text=self.metrics)

    async def _handle_models(self, request):
        return web.json_response({"object": "list", "data": [self.model_card]})

    def _is_thinking_enabled(self, body):
        is_disabled_by = {
            "chat_template_kwargs": body.get("chat_template_kwargs", {}).get("enable_thinking") is False,
            "reasoning_effort": body.get("reasoning_effort") == "none",
        }
        return not any(is_disabled_by[field] for field in self.supported_thinking_fields)

    async def _handle_chat(self, request):
        body = await request.json()
        self.requests.append(body)
        self.headers.append(request.headers)
        if (response := self.intercept_request(body)) is not None:
            return response
        if body["model"] != "served":
            return make_error_response(404, f"The model `{body['model']}` does not exist.")
        prompt = "\n".join(message["content"] for message in body["messages"])
        max_tokens = body.get("max_tokens") or body["max_completion_tokens"]
        if count_tokens(prompt) + max_tokens > self.context_tokens and not self.should_truncate_prompt:
            return make_error_response(
                400, f"This model's maximum context length is {self.context_tokens} tokens. However, you asked more."
            )
        self.in_flight += 1
        self.max_in_flight = max(self.max_in_flight, self.in_flight)
        try:
            await asyncio.sleep(self.get_delay_seconds())
        finally:
            self.in_flight -= 1
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        with suppress(ConnectionError):
            await response.prepare(request)
            for chunk in self._generate_chunks(body, prompt, max_tokens):
                await response.write(b"data: " + orjson.dumps({"model": self.reply_model} | chunk) + b"\n\n")
                await asyncio.sleep(self.get_chunk_delay_seconds())
            await response.write(b"data: [DONE]\n\n")
        return response

    def _generate_chunks(self, body, prompt, max_tokens):
        thinking = self.generate_thinking(prompt) if self._is_thinking_enabled(body) else ""
        content = self.generate_answer(prompt, random.Random(body.get("seed")))
        if thinking and not self.thinking_field:
            thinking, content = "", f"<think>{thinking}</think>{content}"
        token_count = count_tokens(thinking + (content or ""))
        if thinking:
            yield {"choices": [{"delta": {self.thinking_field: thinking[: 3 * max_tokens + 2]}}]}
        yield {"choices": [{"delta": {"content": content and content[: max(3 * max_tokens + 2 - len(thinking), 0)]}}]}
        yield {"choices": [{"delta": {}, "finish_reason": "stop" if token_count <= max_tokens else "length"}]}
        if self.should_report_usage and "stream_options" in body:
            usage = {
                "prompt_tokens": min(count_tokens(prompt), self.context_tokens),
                "completion_tokens": min(token_count, max_tokens) or 1,
            }
            yield {"choices": [], "usage": usage}
