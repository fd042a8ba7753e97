"""The queue for a core: urgent jobs first, otherwise in order of arrival."""

import asyncio
import bisect
import itertools
from collections.abc import Callable
from contextlib import suppress


class WaitQueue:
    """The jobs that wait for a core."""

    def __init__(self, get_poll_seconds: Callable[[], float | None]) -> None:
        self._get_poll_seconds = get_poll_seconds  # returns None if only `notify_waiter` can free a resource
        self._sequence_numbers = itertools.count()
        self._waiters: list[tuple[bool, int, asyncio.Event]] = []

    def __len__(self) -> int:
        return len(self._waiters)

    async def acquire_resource[T](self, try_acquire: Callable[[], T | None], is_urgent: bool) -> T:
        """Return the first non-None result of `try_acquire`. Only the first waiter calls it, at each wakeup or poll."""
        wakeup = asyncio.Event()
        waiter = (not is_urgent, next(self._sequence_numbers), wakeup)
        bisect.insort(self._waiters, waiter)
        try:
            while True:
                is_first = self._waiters[0] is waiter
                if is_first and (resource := try_acquire()) is not None:
                    return resource
                wakeup.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._get_poll_seconds() if is_first else None):
                        await wakeup.wait()
        finally:
            self._waiters.remove(waiter)
            self.notify_waiter()

    def notify_waiter(self) -> None:
        if self._waiters:
            self._waiters[0][2].set()
