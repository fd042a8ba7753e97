"""Simulates one step on a GPU whose KV cache cannot hold all replies, with vLLM's preemption policy."""

import asyncio
import random
from collections import deque
from dataclasses import dataclass, field
from unittest.mock import patch

import orjson

from benchmarks.schedules import ensure_model_directory
from benchmarks.simulation import SEQUENCE_TOKENS_PER_SECOND, TOKENS_PER_SECOND, WORKLOADS
from tests.support.server import ScriptedServer
from ttme.inference.types import Request
from ttme.inference.vllm import ExpectedModel, VllmEndpoint, VllmReplica

CACHE_TOKENS = 400_000  # approximate capacity of an 80 GB GPU that serves an 8B model
GPU_TOKENS_PER_SECOND = TOKENS_PER_SECOND / 8
IDLE_TIMEOUT_SECONDS = 300  # the setting's default
SPEEDUP = 100
TICK_SECONDS = 5


@dataclass
class Sequence:
    length: int
    generated_count: int = 0
    token_count_queue: asyncio.Queue = field(default_factory=asyncio.Queue)
    is_cancelled: bool = False


class SmallCacheServer(ScriptedServer):
    """When the cache is full, the newest running sequence is preempted to the front of the queue."""

    def __init__(self, model_directory, workload):
        super().__init__(model_directory)
        self.workload, self.generated_tokens = workload, 0
        self._running, self._queue, self._engine_task = [], deque(), None

    queued_count = property(lambda self: len(self._queue))

    def _count_cached_tokens(self):
        """Prompt tokens are ignored, because siblings share their prompt."""
        return sum(sequence.generated_count for sequence in self._running)

    async def _run_engine(self):
        while True:
            await asyncio.sleep(TICK_SECONDS / SPEEDUP)
            self._running = [
                sequence
                for sequence in self._running
                if sequence.generated_count < sequence.length and not sequence.is_cancelled
            ]
            self._queue = deque(sequence for sequence in self._queue if not sequence.is_cancelled)
            while self._count_cached_tokens() > CACHE_TOKENS:
                self._queue.appendleft(self._running.pop())
            while self._queue and self._count_cached_tokens() + self._queue[0].generated_count <= CACHE_TOKENS:
                self._running.append(self._queue.popleft())
            for sequence in self._running:
                count = int(TICK_SECONDS * min(SEQUENCE_TOKENS_PER_SECOND, GPU_TOKENS_PER_SECOND / len(self._running)))
                count = min(count, sequence.length - sequence.generated_count)
                sequence.generated_count += count
                self.generated_tokens += count
                sequence.token_count_queue.put_nowait(count)

    async def _stream_reply(self, request, response, body, tokens, finish_reason, failure_mode):
        self._engine_task = self._engine_task or asyncio.create_task(self._run_engine())
        workload = self.workload
        sampled_length = workload.median_tokens * random.Random(body["seed"]).lognormvariate(0, workload.sigma)
        self._queue.append(sequence := Sequence(round(min(sampled_length, workload.max_tokens))))
        await response.prepare(request)
        try:
            sent_count = 0
            while sent_count < sequence.length:
                sent_count += (count := await sequence.token_count_queue.get())
                choice = {"token_ids": [0] * count, "finish_reason": "stop" if sent_count == sequence.length else None}
                await response.write(b"data: " + orjson.dumps({"choices": [choice]}) + b"\n\n")
        finally:
            sequence.is_cancelled = True


def measure_lost_percent(model_directory):
    workload = WORKLOADS["tttdiscover"]

    async def run_step():
        replica = VllmReplica(server.url, ExpectedModel(str(model_directory), 32_768), IDLE_TIMEOUT_SECONDS / SPEEDUP)
        endpoint = VllmEndpoint([replica], outage_seconds=900)
        requests = [
            Request([1], workload.max_tokens, 1.0, seed, [0])
            for seed in range(workload.parent_count * workload.candidate_count)
        ]
        replies = await asyncio.gather(*map(endpoint.generate_completion, requests))
        await endpoint.close()
        return sum(len(reply.tokens) for reply in replies)

    with SmallCacheServer(model_directory, workload) as server:
        received_tokens = asyncio.run(run_step())
    return 100 * (1 - received_tokens / server.generated_tokens)


def compare_lost_tokens(work_directory):
    async def may_be_queued_before_first_token(self, has_tokens):
        return not has_tokens

    model_directory = ensure_model_directory(work_directory)
    with patch.object(VllmReplica, "_may_be_queued", may_be_queued_before_first_token):
        baseline_percent = measure_lost_percent(model_directory)
    ttme_percent = measure_lost_percent(model_directory)
    yield "Tokens lost to a full cache (simulated)", baseline_percent, ttme_percent, "%", None, "<= 0"
