"""Routes requests to the replicas of one model, with retries, failover and outage detection."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol

from tenacity import AsyncRetrying, retry_if_exception_type, wait_random_exponential

from ttme.exceptions import TtmeError
from ttme.inference.errors import ServerOverloadedError, ServerUnreachableError, TransientServerError
from ttme.inference.types import RequestFailedError
from ttme.utils.log import logger

MIN_BACKOFF_SECONDS = 0.05
MAX_BACKOFF_SECONDS = 15.0
REPLICA_COOLDOWN_SECONDS = 10.0
MAX_ATTEMPTS = 60  # per request, while other requests succeed
ATTEMPTS_BEFORE_HEALTH_CHECK = 3
MAX_ISOLATED_FAILURES = 8  # per request, each followed by a successful health check
HEALTH_CHECK_TIMEOUT_SECONDS = 120
MAX_CONNECT_ATTEMPTS = 5  # before any request has succeeded


class Replica(Protocol):
    """One server. Its methods raise TransientServerError for a retryable failure."""

    url: str
    last_token_time: float  # when it last sent a token, on the monotonic clock

    async def close(self) -> None: ...


class Endpoint[S: Replica]:
    """Sends each request to a replica and retries transient errors. `concurrency` limits the requests in flight."""

    def __init__(self, replicas: Sequence[S], *, outage_seconds: float, concurrency: int | None = None) -> None:
        self.replicas = list(replicas)
        self._outage_seconds = outage_seconds
        self._request_semaphore = asyncio.Semaphore(concurrency or 2**31)
        self._cooldown_deadlines = dict.fromkeys(self.replicas, 0.0)
        self._retry_deadlines = dict.fromkeys(self.replicas, 0.0)  # from Retry-After headers
        self._last_success_time = 0.0
        self._outage_start_time = 0.0
        self._last_warning_time = -60.0

    async def close(self) -> None:
        await asyncio.gather(*(replica.close() for replica in self.replicas))

    async def send_to_each_replica[T](self, send: Callable[[S], Awaitable[T]]) -> list[T]:
        """Call `send` once per replica. The call for an unavailable replica fails over to another."""
        return await asyncio.gather(*(self.send_request(send, index) for index in range(len(self.replicas))))

    async def send_request[T](
        self,
        send: Callable[[S], Awaitable[T]],
        affinity: int = 0,
        check_health: Callable[[S], Awaitable[object]] | None = None,
    ) -> T:
        """Raise RequestFailedError if `send` keeps failing on a server where `check_health` succeeds."""
        attempt_count = non_outage_failures = isolated_failures = 0

        async def run_attempt() -> T:
            nonlocal attempt_count, non_outage_failures, isolated_failures
            replica = self._select_replica(affinity)
            while (delay := self._retry_deadlines[replica] - time.monotonic()) > 0:
                await asyncio.sleep(delay)
            try:
                result = await send(replica)
            except TransientServerError as error:
                attempt_count += 1
                non_outage_failures += not self._is_in_outage()
                self._record_failure(replica, error)
                is_server_error = isinstance(error, ServerUnreachableError | ServerOverloadedError)
                if check_health and attempt_count >= ATTEMPTS_BEFORE_HEALTH_CHECK and not is_server_error:
                    isolated_failures += await self._is_healthy(replica, check_health)
                if isolated_failures >= MAX_ISOLATED_FAILURES:
                    raise RequestFailedError(f"the server failed it {attempt_count} times: {error}") from None
                self._check_retry_limits(replica, error, attempt_count, non_outage_failures)
                raise
            self._last_success_time = time.monotonic()
            return result

        max_backoff = min(MAX_BACKOFF_SECONDS, self._outage_seconds)
        backoff = wait_random_exponential(0.1, min=MIN_BACKOFF_SECONDS, max=max_backoff)
        async with self._request_semaphore:
            return await AsyncRetrying(retry=retry_if_exception_type(TransientServerError), wait=backoff)(run_attempt)

    async def _is_healthy(self, replica: S, check_health: Callable[[S], Awaitable[object]]) -> bool:
        try:
            await asyncio.wait_for(check_health(replica), HEALTH_CHECK_TIMEOUT_SECONDS)
        except (TransientServerError, RequestFailedError, TimeoutError):
            return False
        self._last_success_time = time.monotonic()
        return True

    def _select_replica(self, affinity: int) -> S:
        """Return the same replica for the same `affinity`, unless it is in cooldown after a failure."""
        index = affinity % len(self.replicas)
        now = time.monotonic()
        rotated = self.replicas[index:] + self.replicas[:index]
        return min(rotated, key=lambda replica: max(self._cooldown_deadlines[replica], now))

    def _is_in_outage(self) -> bool:
        last_token_times = (replica.last_token_time for replica in self.replicas)
        return self._outage_start_time > max(self._last_success_time, *last_token_times)

    def _record_failure(self, replica: S, error: TransientServerError) -> None:
        now = time.monotonic()
        self._retry_deadlines[replica] = max(self._retry_deadlines[replica], now + error.retry_after_seconds)
        self._cooldown_deadlines[replica] = max(self._retry_deadlines[replica], now + REPLICA_COOLDOWN_SECONDS)
        if not self._is_in_outage():
            self._outage_start_time = now

    def _check_retry_limits(
        self, replica: S, error: TransientServerError, attempt_count: int, non_outage_failures: int
    ) -> None:
        now = time.monotonic()
        if isinstance(error, ServerUnreachableError) and not self._last_success_time:
            if attempt_count >= max(MAX_CONNECT_ATTEMPTS, len(self.replicas)):
                raise TtmeError(f"No server answers at {replica.url}: {error}. Start it, or correct --endpoint.")
            return
        if non_outage_failures > MAX_ATTEMPTS:
            raise TtmeError(f"{replica.url} failed one request {MAX_ATTEMPTS} times: {error}. See the server's log.")
        if (delay := error.retry_after_seconds) > self._outage_seconds:
            limit = f"outage_seconds={self._outage_seconds:g}"
            raise TtmeError(f"{replica.url} requests a retry delay of {delay:,.0f} s, more than {limit}: {error}.")
        if self._is_in_outage() and now - self._outage_start_time > self._outage_seconds:
            raise TtmeError(f"{replica.url} has been failing for over {self._outage_seconds:g} s: {error}.")
        if now - self._last_warning_time > 60:
            self._last_warning_time = now
            logger.info(f"{replica.url}: {error}. Retrying.")
