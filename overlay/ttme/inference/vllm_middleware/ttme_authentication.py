"""ASGI middleware for a vLLM server that TTME starts. It runs in vLLM's environment, so it imports no TTME module.

vLLM checks its key only under /v1. That leaves /invocations, /sleep and /collective_rpc open to other local users.
"""

import os
import secrets
from typing import Any


class ApiKeyMiddleware:
    """Responds with 401 to each request, except /health, whose bearer token is not VLLM_API_KEY."""

    def __init__(self, app: Any) -> None:
        self._app = app
        self._expected_header = f"Bearer {os.environ['VLLM_API_KEY']}".encode()

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        header = dict(scope.get("headers", ())).get(b"authorization", b"")
        is_public = scope["type"] == "lifespan" or scope["path"] == "/health"
        if is_public or secrets.compare_digest(header, self._expected_header):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            await send({"type": "http.response.start", "status": 401, "headers": []})
            await send({"type": "http.response.body", "body": b"Unauthorized"})
