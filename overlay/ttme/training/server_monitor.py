"""Reports an unreachable or paused Tinker-API server. The SDK retries silently, and only logs its pauses."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any

import aiohttp
import tinker

from ttme.exceptions import TtmeError
from ttme.inference.errors import redact_error
from ttme.training.credentials import KEY_VARIABLE, TinkerConnection
from ttme.utils.log import logger

POLL_INTERVAL_SECONDS = 5.0
WARNING_DELAY_SECONDS = 15.0
CONNECTION_REFUSED_TIMEOUT_SECONDS = 30.0  # a server that refuses connections has exited, and has lost the adapter
WARNING_INTERVAL_SECONDS = 60.0


class _WarningHandler(logging.Handler):
    def __init__(self, log_warning: Callable[[str], None]) -> None:
        super().__init__(logging.WARNING)
        self._log_warning = log_warning

    def emit(self, record: logging.LogRecord) -> None:
        self._log_warning(record.getMessage())


class ServerMonitor:
    """Polls the server's health route, and fails the calls in `await_result` when the server is unreachable."""

    def __init__(self, connection: TinkerConnection, outage_seconds: float, idle_timeout: float) -> None:
        self._connection = connection
        self._key = connection.get_key()
        self._outage_seconds = outage_seconds
        self._idle_timeout = idle_timeout
        self._handler = _WarningHandler(self._log_warning)
        self._pending_count = 0
        self._last_activity_time = self._last_warning_time = -WARNING_INTERVAL_SECONDS
        self._polling_task: asyncio.Task[None] | None = None

    async def start_polling(self) -> None:
        """Raise TtmeError immediately if the server does not respond."""
        self._session = aiohttp.ClientSession(trust_env=self._connection.is_paid_service)
        if error := await self._check_health(timeout_seconds=20):
            await self._session.close()
            raise TtmeError(
                f"No Tinker-API server answers at {self._connection.url}: {self._redact_error(error)}. "
                "Start it, correct training.url, or pass --set training.backend=local."
            )
        logging.getLogger("tinker").addHandler(self._handler)
        self._polling_task = asyncio.create_task(self._poll_health())

    async def stop_polling(self) -> None:
        if self._polling_task:
            logging.getLogger("tinker").removeHandler(self._handler)
            self._polling_task.cancel()
            await self._session.close()

    async def await_result[T](self, call: Awaitable[T]) -> T:
        """Return the result of an SDK call. Raise TtmeError, caused by the SDK's error, if it or the server fails."""
        assert self._polling_task
        task = asyncio.ensure_future(call)
        if not self._pending_count:
            self._last_activity_time = time.monotonic()
        self._pending_count += 1
        try:
            await asyncio.wait([task, self._polling_task], return_when=asyncio.FIRST_COMPLETED)
            if not task.done():
                self._polling_task.result()
            return task.result()
        except TtmeError:
            raise
        except Exception as raised:  # the SDK also raises built-in exceptions, some while it handles its own
            error = raised.__context__ if isinstance(raised.__context__, tinker.APIStatusError) else raised
            is_unauthorized = self._connection.api_key and getattr(error, "status_code", None) in (401, 403)
            hint = f" Set {KEY_VARIABLE} to the server's key." if is_unauthorized else ""
            raise TtmeError(f"{self._connection.url}: {self._redact_error(error)}.{hint}") from error
        finally:
            self._pending_count -= 1
            self._last_activity_time = time.monotonic()
            task.cancel()

    async def post_request(self, route: str, body: dict[str, Any]) -> dict[str, Any]:
        """Call a route that the SDK has no method for. A 408 means that the result is not ready."""
        url = f"{self._connection.base_url}/api/v1/{route}"
        options: dict[str, Any] = {"headers": {"X-API-Key": self._key}, "timeout": None, "allow_redirects": False}
        while True:
            async with self._session.post(url, json=body, **options) as response:
                if (status := response.status) == 200:
                    return await response.json()
                if status != 408:
                    raise ValueError(f"{route} failed with HTTP {status} {await response.text(errors='replace')}")

    async def _check_health(self, timeout_seconds: float) -> Exception | None:
        url = f"{self._connection.base_url}/api/v1/healthz"
        try:
            async with asyncio.timeout(timeout_seconds), self._session.get(url, allow_redirects=False) as response:
                return ConnectionError(f"HTTP {response.status}") if response.status >= 500 else None
        except (aiohttp.ClientError, TimeoutError) as error:
            return error

    async def _poll_health(self) -> None:
        last_healthy_time = time.monotonic()
        while True:
            await asyncio.sleep(POLL_INTERVAL_SECONDS)
            error = await self._check_health(timeout_seconds=POLL_INTERVAL_SECONDS)
            now = time.monotonic()
            if not error:
                last_healthy_time = now
                if self._pending_count and (idle_seconds := now - self._last_activity_time) > self._idle_timeout:
                    self._log_throttled_warning(f"it is up, but has returned no result for {idle_seconds:.0f} s")
                continue
            outage_seconds = now - last_healthy_time
            problem = f"it has not answered for {outage_seconds:.0f} s ({self._redact_error(error)})"
            is_refused = isinstance(getattr(error, "os_error", None), ConnectionRefusedError)
            has_exited = is_refused and outage_seconds > CONNECTION_REFUSED_TIMEOUT_SECONDS
            if has_exited or outage_seconds > self._outage_seconds:
                raise TtmeError(f"The training server {self._connection.url} is unreachable: {problem}.")
            if outage_seconds > WARNING_DELAY_SECONDS:
                self._log_throttled_warning(f"{problem}. Waiting up to outage_seconds={self._outage_seconds:g}")

    def _log_throttled_warning(self, message: str) -> None:
        if time.monotonic() - self._last_warning_time > WARNING_INTERVAL_SECONDS:
            self._last_warning_time = time.monotonic()
            self._log_warning(message)

    def _redact_error(self, cause: object) -> str:
        return redact_error(cause, self._key, self._connection.base_url)

    def _log_warning(self, message: str) -> None:
        logger.warning(f"the training server {self._connection.url}: {self._redact_error(message)}.")
