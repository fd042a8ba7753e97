"""Sends requests through the inference clients, and builds responses for `ChatServer.intercept_request`."""

import asyncio
import json

from aiohttp import web

from ttme.inference.chat.client import ChatClient
from ttme.inference.chat.health_check import check_server_health
from ttme.inference.chat.replica import ChatReplica
from ttme.inference.endpoint import Endpoint
from ttme.inference.types import Prompt, Request
from ttme.inference.vllm import ExpectedModel, VllmEndpoint, VllmReplica
from ttme.runner.idea_labels import _NullCallCache


def make_prompt(text="Hello", reply_tokens=500, **options):
    return Prompt([{"role": "user", "content": text}], reply_tokens, **options)


def send_prompts(
    server, *prompts, concurrency=None, outage_seconds=10, idle_timeout=30, health_check_thinking=None, **client_options
):
    """Send `prompts` concurrently on the chat API. If `health_check_thinking` is "on" or "off", check health first."""
    client_options = {"model": "served", "context_window": 32768, "temperature": 1.0} | client_options

    async def generate_replies():
        replicas = [ChatReplica(server.url, idle_timeout)]
        endpoint = Endpoint(replicas, outage_seconds=outage_seconds, concurrency=concurrency)
        client = ChatClient(endpoint, **client_options)
        try:
            if health_check_thinking is not None:
                await check_server_health(client, should_disable_thinking=health_check_thinking == "off")
            return await asyncio.gather(*(client.generate_reply(prompt, _NullCallCache(0, "")) for prompt in prompts))
        finally:
            await endpoint.close()

    return asyncio.run(generate_replies())


def send_token_requests(urls, *affinities, context_window=4096, outage_seconds=30, idle_timeout=30):
    """Check the vLLM replicas at `urls`, then send one request per item of `affinities`, sequentially."""

    async def generate_completions():
        replicas = [VllmReplica(url, ExpectedModel("org/model", context_window), idle_timeout) for url in urls]
        endpoint = VllmEndpoint(replicas, outage_seconds=outage_seconds)
        requests = [Request([1, 2], 500, 1.0, 7, [256], affinity=affinity) for affinity in affinities]
        try:
            await endpoint.check_replicas()
            return [await endpoint.generate_completion(request) for request in requests]
        finally:
            await endpoint.close()

    return asyncio.run(generate_completions())


def make_chat_error(status, message, headers=None, **fields):
    return web.json_response({"error": {"message": message, **fields}}, status=status, headers=headers)


def make_event_stream(*chunks):
    return web.Response(text="".join(f"data: {chunk}\n\n" for chunk in chunks), content_type="text/event-stream")


def make_reply(content, finish_reason="stop", **fields):
    choice = {"delta": {"content": content}, "finish_reason": finish_reason}
    return make_event_stream(json.dumps({"choices": [choice], **fields}))
