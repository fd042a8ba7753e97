"""A run's event loop. It runs in a separate thread, so that the main thread can always handle signals."""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from typing import Any


class EventLoopThread:
    """Runs coroutines for the main thread, and raises a background task's exception there immediately."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._background_tasks: set[asyncio.Task[Any]] = set()
        self._failure: Future[Any] = Future()
        threading.Thread(target=self._run_loop, daemon=True).start()

    def _run_loop(self) -> None:
        """Restart the loop when a task's SystemExit or KeyboardInterrupt stops it, so that its awaiters receive it."""
        while True:
            with suppress(SystemExit, KeyboardInterrupt):
                self._loop.run_forever()

    def run[T](self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Block until `coroutine` returns, or until any background task fails."""
        result = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        while not wait([result, self._failure], 0.2, FIRST_COMPLETED).done:
            pass  # a signal that went to another thread is handled only between waits
        return (self._failure if self._failure.done() else result).result()

    def spawn_task[T](self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = self._loop.create_task(coroutine)
        self._background_tasks.add(task)
        task.add_done_callback(self._handle_task_done)
        return task

    async def wait_for_tasks(self) -> None:
        while self._background_tasks:
            await asyncio.wait(self._background_tasks)

    def cancel_tasks(self, *cleanups: Coroutine[Any, Any, None]) -> None:
        """Cancel all running tasks, then await `cleanups`. Return after at most 2.5 seconds."""

        async def shut_down_tasks() -> None:
            if tasks := asyncio.all_tasks() - {asyncio.current_task()}:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks, timeout=1)
            await asyncio.gather(*cleanups, return_exceptions=True)

        wait([asyncio.run_coroutine_threadsafe(shut_down_tasks(), self._loop)], 2.5)

    def _handle_task_done(self, task: asyncio.Task[Any]) -> None:
        self._background_tasks.discard(task)
        if not task.cancelled() and (error := task.exception()) and not self._failure.done():
            self._failure.set_exception(error)
