"""The idle timeout of a streamed reply, which is extended while the request may be queued.

A server with a full KV cache moves running requests back to its queue. Retrying those would lose the longest replies.
"""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from ttme.inference.errors import TransientServerError

MAX_IDLE_INTERVALS = 24
POLLS_PER_INTERVAL = 30

_QUEUE_LENGTH_PATTERN = re.compile(
    r"^(?:vllm:num_requests_waiting|sglang:num_queue_reqs)(?:\{.*\})? (\d+(?:\.\d+)?)", re.MULTILINE
)


def has_queued_requests(metrics: str) -> bool | None:
    """Parse a server's /metrics. Return None if it reports no queue length."""
    lengths = _QUEUE_LENGTH_PATTERN.findall(metrics)
    return any(map(float, lengths)) if lengths else None


async def await_stream[T](
    stream: Coroutine[Any, Any, T],
    count_tokens: Callable[[], int],
    may_be_queued: Callable[[], Awaitable[bool]],
    idle_timeout: float,
) -> T:
    """Return the result of `stream`. Raise TransientServerError after `idle_timeout` seconds without a token.

    While `may_be_queued` is true, wait for up to MAX_IDLE_INTERVALS times that.
    """
    task = asyncio.create_task(stream)
    token_count, last_token_time, idle_intervals = 0, time.monotonic(), 1
    try:
        while not (await asyncio.wait([task], timeout=idle_timeout / POLLS_PER_INTERVAL))[0]:
            if count_tokens() != token_count:
                token_count, last_token_time, idle_intervals = count_tokens(), time.monotonic(), 1
            elif time.monotonic() - last_token_time >= idle_timeout * idle_intervals:
                is_queued = idle_intervals < MAX_IDLE_INTERVALS and await may_be_queued()
                if not is_queued and not task.done() and count_tokens() == token_count:
                    raise TransientServerError(f"no token for {idle_timeout * idle_intervals:g} s")
                idle_intervals += 1
        return task.result()
    finally:
        task.cancel()
