"""A scripted loopback server that reproduces vLLM's wire protocol and failure modes."""

import asyncio
import random
import threading
from contextlib import suppress

import orjson
from aiohttp import web
from tokenizers import Tokenizer

from tests.support import fake_llm

SAMPLING_FIELDS = {"temperature", "top_p", "top_k", "min_p", "repetition_penalty", "max_tokens", "seed"}
FAILURE_MODES = ("429", "500", "503", "error body", "error event", "broken", "unfinished", "aborted", "reset", "silent")


def make_error_response(status, message):
    return web.json_response({"error": {"message": message, "type": "Error", "code": status}}, status=status)


class LoopbackServer:
    """A context manager that serves a subclass's `get_routes()` from a background thread."""

    def __init__(self, *, api_key=None, port=0):
        self.api_key, self.port = api_key, port
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def __enter__(self):
        asyncio.run_coroutine_threadsafe(self._start_server(), self._loop).result()
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()

    async def _start_server(self):
        app = web.Application(client_max_size=2**26, middlewares=[self._check_authorization])
        app.add_routes(self.get_routes())
        self._runner = web.AppRunner(app, shutdown_timeout=0.01, handler_cancellation=True, access_log=None)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port, backlog=4096).start()
        self.port = self._runner.addresses[0][1]

    @web.middleware
    async def _check_authorization(self, request, handler):
        authorization = request.headers.get("Authorization")
        if self.api_key and request.path.startswith("/v1") and authorization != f"Bearer {self.api_key}":
            return make_error_response(401, f"Unauthorized: {authorization}")
        return await handler(request)


class ScriptedServer(LoopbackServer):
    """Serves vLLM's completions route and SGLang's generate route. Tests configure it through its attributes.

    `generate_answer(prompt, rng)` returns the text after the thinking. `generate_raw_reply(prompt, rng)` returns the
    whole reply, or None to use `generate_answer`. `get_failure_mode()` returns one of FAILURE_MODES, or None.
    """

    queued_count = 0  # reported by /metrics as vllm:num_requests_waiting

    def __init__(self, model_directory, *, context=200_000, api_key=None, model_root=None, port=0):
        super().__init__(api_key=api_key, port=port)
        self.tokenizer = self._original_tokenizer = Tokenizer.from_file(str(model_directory / "tokenizer.json"))
        self.context, self.model_root = context, model_root or str(model_directory)
        self.generate_answer = fake_llm.generate_answer
        self.generate_raw_reply = lambda prompt, rng: None
        self.get_failure_mode = lambda: None
        self.get_delay_seconds = lambda: 0  # after the first token
        self.queue_seconds = 0  # before the first token
        self.requests = []

    def get_routes(self):
        return [
            web.get("/v1/models", self._handle_models),
            web.get("/health", self._handle_health),
            web.get("/metrics", self._handle_metrics),
            web.post("/tokenize", self._handle_tokenize),
            web.post("/v1/completions", self._handle_completion),
            web.post("/generate", self._handle_sglang_generate),
        ]

    def decode_tokens(self, tokens):
        return self.tokenizer.decode(tokens, skip_special_tokens=False)

    async def _handle_health(self, request):
        return web.Response()

    async def _handle_metrics(self, request):
        return web.Response(
            text=f'vllm:num_requests_waiting{{engine="0",model_name="served"}} {self.queued_count:.1f}\n'
        )

    async def _handle_tokenize(self, request):
        return web.json_response({"tokens": self._original_tokenizer.encode((await request.json())["prompt"]).ids})

    async def _handle_models(self, request):
        model_card = {"id": "served", "object": "model", "root": self.model_root, "max_model_len": self.context}
        return web.json_response({"object": "list", "data": [model_card]})

    def generate_reply(self, prompt_tokens, seed, max_tokens, stop_tokens):
        """Return the reply's tokens, truncated to `max_tokens`, and its finish reason."""
        prompt, rng = self.decode_tokens(prompt_tokens), random.Random(seed)
        if (text := self.generate_raw_reply(prompt, random.Random(seed))) is None:
            text = self.generate_answer(prompt, rng)
            if prompt.rstrip().endswith("</think>"):
                pass
            elif "<|start|>" not in prompt:
                text = "<think>\n" * (not prompt.endswith("<think>\n")) + f"Hmm.</think>\n{text}"
            elif not prompt.endswith("<|message|>"):
                text = f"<|channel|>analysis<|message|>Hmm.<|end|><|start|>assistant<|channel|>final<|message|>{text}"
        tokens = self.tokenizer.encode(text).ids + stop_tokens[:1]
        return tokens[:max_tokens], "stop" if len(tokens) <= max_tokens else "length"

    async def simulate_latency(self, body, tokens):
        await asyncio.sleep(self.get_delay_seconds())

    async def _handle_completion(self, request):
        body = orjson.loads(await request.read())
        if body["model"] != "served":
            return make_error_response(404, f"The model `{body['model']}` does not exist.")
        if len(body["prompt"]) >= self.context or "stop" in body or not body.keys() >= SAMPLING_FIELDS:
            return make_error_response(
                400, "prompt too long, integer stops, or a sampling field left to the model's default"
            )
        self.requests.append(body)
        if (failure_mode := self.get_failure_mode()) and failure_mode.isdigit():
            return make_error_response(int(failure_mode), "scripted fault")
        if failure_mode == "error body":
            return web.json_response({"error": {"message": "scripted fault"}})
        max_tokens = min(body["max_tokens"], self.context - len(body["prompt"]))  # vLLM clamps silently
        tokens, finish_reason = self.generate_reply(body["prompt"], body["seed"], max_tokens, body["stop_token_ids"])
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        with suppress(ConnectionError):
            await self._stream_reply(request, response, body, tokens, finish_reason, failure_mode)
        return response

    async def _stream_reply(self, request, response, body, tokens, finish_reason, failure_mode):
        async def send_chunk(**chunk):
            await response.write(b"data: " + orjson.dumps(chunk) + b"\n\n")

        def make_choice(token_ids, reason):
            returned_ids = token_ids if body.get("return_token_ids") else None
            return {"index": 0, "text": "x" * bool(token_ids), "finish_reason": reason, "token_ids": returned_ids}

        if failure_mode == "reset":
            return request.transport.abort()
        await response.prepare(request)
        await asyncio.sleep(self.queue_seconds)
        await send_chunk(choices=[make_choice(tokens[:1], None) | {"prompt_token_ids": body["prompt"]}])
        await self.simulate_latency(body, tokens)
        match failure_mode:
            case "broken":
                await response.write(b'data: {"choices": [{"ind')
                request.transport.abort()
            case "error event":
                await send_chunk(error={"message": "scripted fault", "code": 500})
            case "aborted":
                await send_chunk(choices=[make_choice([], "abort")])
            case "silent":
                await asyncio.sleep(3600)
            case None:
                await send_chunk(choices=[make_choice(tokens[1:], finish_reason)])
                await send_chunk(choices=[], usage={"prompt_tokens_details": {"cached_tokens": 0}})
                await response.write(b"data: [DONE]\n\n")
        return None

    async def _handle_sglang_generate(self, request):
        body = await request.json()
        self.requests.append(body)
        parameters = body["sampling_params"]
        seed = f"{len(self.requests)}"
        tokens, finish_reason = self.generate_reply(
            body["input_ids"], seed, parameters["max_new_tokens"], parameters["stop_token_ids"]
        )
        meta_info = {
            "finish_reason": {"type": finish_reason},
            "output_token_logprobs": [[-0.5, t, None] for t in tokens],
        }
        return web.json_response({"text": "", "meta_info": meta_info | {"cached_tokens": 0}})
