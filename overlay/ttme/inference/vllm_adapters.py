"""vLLM as the sampler of an RL arm: LoRA adapters, log-probabilities and sleep mode."""

import asyncio
import secrets
import shlex
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ttme.exceptions import TtmeError
from ttme.inference.errors import TransientServerError
from ttme.inference.types import Completion, Request
from ttme.inference.vllm import VllmEndpoint, VllmReplica

ADAPTER_ENVIRONMENT = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
CONTROL_TIMEOUT_SECONDS = 600


def get_adapter_flags(rank: int, target_modules: Sequence[str]) -> list[str]:
    """Return vLLM's LoRA flags. Version 0.36 skips an adapter's output layer unless --lora-target-modules names it."""
    flags = ["--lora-target-modules", *target_modules, "--enable-lora", "--max-lora-rank", str(rank)]
    return [*flags, "--logprobs-mode", "processed_logprobs"]


def format_adapter_flags(rank: int, target_modules: Sequence[str]) -> str:
    variables = " ".join(f"{name}={value}" for name, value in ADAPTER_ENVIRONMENT.items())
    return f"{variables} and {shlex.join(get_adapter_flags(rank, target_modules))}"


class AdapterReplica(VllmReplica):
    """One server. It samples from the adapter `adapter_name`, or from the base model while that is None."""

    adapter_name: str | None = None

    async def _build_body(self, request: Request) -> dict[str, Any]:
        body = await super()._build_body(request)
        return body | {"model": self.adapter_name or body["model"], "logprobs": 0}

    async def post_command(self, route: str, body: dict[str, Any] | None = None) -> str | None:
        """Return the server's error, or None on success. vLLM returns HTTP 500 for an adapter that it cannot load."""
        async with self._send_request("POST", route, body, timeout_seconds=CONTROL_TIMEOUT_SECONDS) as response:
            error = await self._describe_response(response)
            if response.status in (429, 502, 503, 504):
                raise TransientServerError(error)
            return None if response.status == 200 else error

    async def unload_adapter(self) -> None:
        if name := self.adapter_name:
            self.adapter_name = None
            await self.post_command("/v1/unload_lora_adapter", {"lora_name": name})

    async def close(self) -> None:
        with suppress(TransientServerError):
            await self.unload_adapter()
        await super().close()


class AdapterEndpoint(VllmEndpoint):
    """Replicas that all sample from the same adapter. `required_flags` is for error messages."""

    def __init__(self, replicas: Sequence[AdapterReplica], required_flags: str, **options: Any) -> None:
        super().__init__(replicas, **options)
        self._adapter_replicas = replicas
        self._required_flags = required_flags

    async def switch_adapter(self, directory: Path) -> None:
        """Load the adapter in `directory` in place of the current one."""
        name = f"ttme-{secrets.token_hex(8)}"  # vLLM's prefix cache is keyed by this name

        async def switch_replica(replica: AdapterReplica) -> None:
            await replica.unload_adapter()
            body = {"lora_name": name, "lora_path": str(directory), "load_inplace": True}
            if error := await replica.post_command("/v1/load_lora_adapter", body):
                raise TtmeError(
                    f"{replica.url} cannot load the adapter {directory}: {error}. The server must be able to read "
                    f"that path, and be started with {self._required_flags}"
                )
            replica.adapter_name = name

        await self._call_each_replica(switch_replica)

    async def suspend_servers(self) -> None:
        """Move vLLM's weights to host memory and free its cache."""
        await self._post_to_each_replica("/sleep?level=1")

    async def wake_servers(self) -> None:
        await self._post_to_each_replica("/wake_up")

    async def sample_each_replica(self, request: Request) -> list[tuple[str, Completion]]:
        completions = await self._call_each_replica(lambda replica: replica.generate_completion(request, []))
        return [(replica.url, completion) for replica, completion in zip(self.replicas, completions, strict=True)]

    async def _post_to_each_replica(self, route: str) -> None:
        async def post_to_replica(replica: AdapterReplica) -> None:
            if error := await replica.post_command(route):
                raise TtmeError(f"{replica.url} refused POST {route}: {error}. See the server's log.")

        await self._call_each_replica(post_to_replica)

    async def _call_each_replica[T](self, call: Callable[[AdapterReplica], Awaitable[T]]) -> list[T]:
        """Retry transient errors on the same replica, where `send_to_each_replica` would fail over to another."""

        async def call_with_retries(replica: AdapterReplica) -> T:
            return await self.send_request(lambda _: call(replica), self.replicas.index(replica))

        return await asyncio.gather(*map(call_with_retries, self._adapter_replicas))
