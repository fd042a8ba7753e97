"""Asynchronous access to the store: one worker thread commits all pending actions in a single transaction."""

import asyncio
import sqlite3
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from ttme.exceptions import TtmeError
from ttme.store.events import RunEvent
from ttme.store.store import STORE_FILE, Store

MAX_DEFERRAL_SECONDS = 0.25


class AsyncStore:
    """Runs store actions for the event loop without blocking it."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._executor = ThreadPoolExecutor(1)
        self._pending_actions: deque[tuple[Callable[[Store], Any], Future[Any] | None]] = deque()
        self._commit_request = threading.Event()
        self._deferred_error: Exception | None = None

    async def run_transaction[T](self, action: Callable[[Store], T]) -> T:
        """Run `action` atomically, and return its result after the commit. Cancellation does not roll it back."""
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()
        self._pending_actions.append((action, future))
        self._commit_request.set()
        self._executor.submit(self._commit_batch)
        return await asyncio.wrap_future(future)

    def defer_transaction(self, action: Callable[[Store], None]) -> None:
        """Commit `action` with the next transaction, or after MAX_DEFERRAL_SECONDS, which saves most fsync calls.

        Actions keep their order. If this one fails, every later call raises its error and writes nothing.
        """
        if self._deferred_error:
            raise self._deferred_error
        self._pending_actions.append((action, None))
        self._executor.submit(self._commit_batch)

    async def put_event(self, event: RunEvent) -> None:
        await self.run_transaction(lambda store: store.events.put_event(event))

    async def put_documents(self, **documents: Any) -> None:
        await self.run_transaction(lambda store: store.metadata.put_documents(**documents))

    def close(self) -> None:
        self._commit_request.set()
        self._executor.shutdown()
        self._store.close()

    def _commit_batch(self) -> None:
        if not self._pending_actions:
            return
        self._commit_request.wait(MAX_DEFERRAL_SECONDS)
        self._commit_request.clear()
        batch = [self._pending_actions.popleft() for _ in range(len(self._pending_actions))]
        try:
            if self._deferred_error:
                raise self._deferred_error
            with self._store.begin_transaction():
                results = [action(self._store) for action, _ in batch]
        except Exception as error:
            if isinstance(error, sqlite3.OperationalError):
                error = TtmeError(f"Cannot write {self._store.directory / STORE_FILE}: {error}. Check the disk.")
            if not all(future for _, future in batch):
                self._deferred_error = error
            for _, future in batch:
                if future:
                    future.set_exception(error)
        else:
            for (_, future), result in zip(batch, results, strict=True):
                if future:
                    future.set_result(result)
