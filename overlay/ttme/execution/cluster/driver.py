"""Runs the Ray driver in a subprocess, because Ray terminates a driver that loses its connection to the head node."""

import asyncio
import itertools
import os
import re
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe

import msgpack

from ttme.exceptions import TtmeError, UsageError
from ttme.execution.pool import serialization

HEARTBEAT_SECONDS = 0.5
_STARTUP_TIMEOUT_SECONDS = 60.0  # for Ray's start-up, which does not count toward `outage_seconds`
_DRIVER_CODE = "from ttme.execution.cluster.executor import run_driver; run_driver()"


class RayDriver:
    """The connection to the driver subprocess, which is restarted after an outage.

    It sends [id, request], or [id, None] to cancel, and receives [id, outcome], ["cpus", count] or ["refused", error].
    """

    def __init__(self, address: str, outage_seconds: float) -> None:
        # For the address "local", and in some configurations "auto", Ray would start a new head node.
        if not (match := re.fullmatch(r"\[?([^/\s]+?)\]?:(\d{1,5})", address)) or int(match[2]) > 65535:
            raise UsageError(
                f"--ray takes the HOST:PORT of a running Ray head, not {address!r}. On one machine, leave --ray out."
            )
        self.cpu_count = 0
        self._address = address
        self._head_address = (match[1], int(match[2]))
        self._outage_seconds = outage_seconds
        self._deadline = time.monotonic() + outage_seconds
        self._failure_reason = "its head does not answer"
        self._has_responded = False
        self._request_ids = itertools.count()
        self._pending_requests: dict[int, Future[bytes]] = {}
        self._connection: Connection | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._close_event = threading.Event()
        self._sender = ThreadPoolExecutor(1)
        self._monitor_thread = threading.Thread(target=self._maintain_connection, name="ttme-ray", daemon=True)
        self._monitor_thread.start()

    def check_connection(self) -> None:
        if self._close_event.is_set():
            raise TtmeError("The executor is closed.")
        if time.monotonic() > self._deadline:
            raise TtmeError(
                f"Ray at {self._address} cannot run programs: {self._failure_reason}. "
                "Check `ray status`, then run the same command again."
            )

    async def send_request(self, request: bytes) -> bytes:
        """Return the serialized outcome of `request`. Raise JobInterruptedError if the driver exits first."""
        request_id = next(self._request_ids)
        connection = self._connection
        self._pending_requests[request_id] = Future()
        outcome = asyncio.wrap_future(self._pending_requests[request_id])
        self._sender.submit(_send_message, connection, request_id, request)
        try:
            while not outcome.done():
                self.check_connection()
                if connection is None or connection is not self._connection:
                    raise serialization.JobInterruptedError("The connection to Ray was lost.")
                await asyncio.wait([outcome], timeout=HEARTBEAT_SECONDS)
            return outcome.result()
        finally:
            del self._pending_requests[request_id]
            if outcome.cancel():
                self._sender.submit(_send_message, connection, request_id, None)

    async def close(self) -> None:
        """Kill the driver process, which makes Ray stop its tasks."""
        self._close_event.set()
        while self._monitor_thread.is_alive():
            if self._process:
                self._process.kill()
            await asyncio.sleep(0.01)

    def _maintain_connection(self) -> None:
        while not self._close_event.is_set():
            try:
                socket.create_connection(self._head_address, timeout=2).close()
            except OSError:
                self._failure_reason = "its head does not answer"
            else:
                with suppress(EOFError, OSError):
                    self._run_driver()
                if not self._has_responded:  # a wrong token or version, so a retry would also fail
                    self._deadline = 0.0
                    return
            self._close_event.wait(HEARTBEAT_SECONDS)

    def _run_driver(self) -> None:
        if not self._has_responded:
            self._deadline = time.monotonic() + _STARTUP_TIMEOUT_SECONDS + self._outage_seconds
            self._failure_reason = "no connection was made. TTME must run on one of the cluster's machines"
        connection, child_connection = Pipe()
        with child_connection:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _DRIVER_CODE, self._address, str(child_connection.fileno())],
                env={**os.environ, "RAY_USAGE_STATS_ENABLED": "0"},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[child_connection.fileno()],
                start_new_session=True,
            )
        self._connection = connection
        try:
            while True:
                self._handle_message(*msgpack.unpackb(connection.recv_bytes()))
        finally:
            self.cpu_count = 0
            self._connection = None
            self._process.kill()
            self._process.wait()

    def _handle_message(self, key: int | str, payload: int | str | bytes) -> None:
        if isinstance(payload, int):
            if payload or not self._has_responded:
                self._deadline = time.monotonic() + HEARTBEAT_SECONDS + self._outage_seconds
            self.cpu_count = payload
            self._has_responded = True
            # While the cluster has CPUs, the deadline expires only if the heartbeats stop.
            self._failure_reason = "its head does not answer" if payload else "no node has a CPU"
        elif isinstance(payload, str):
            self._failure_reason = f"could not connect ({payload})"
        else:
            with suppress(KeyError, InvalidStateError):  # it was cancelled
                self._pending_requests[int(key)].set_result(payload)


def _send_message(connection: Connection | None, request_id: int, request: bytes | None) -> None:
    if connection:
        with suppress(OSError):
            connection.send_bytes(msgpack.packb([request_id, request]))
