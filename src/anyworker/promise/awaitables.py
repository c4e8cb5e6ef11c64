"""Adoption of an awaitable that is not a Promise, such as the coroutine of an async callback."""

from __future__ import annotations

import os
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Any

from anyworker.errors import Cancelled

if TYPE_CHECKING:
    import asyncio

# Strong references, since a loop references its tasks weakly. Interpreter exit waits for these.
running_adapters: set[AwaitableAdapter] = set()


@cache
def get_background_loop() -> asyncio.AbstractEventLoop:
    import asyncio

    loop = asyncio.new_event_loop()
    threading.Thread(target=_run_forever, args=(loop,), name="anyworker-coroutines", daemon=True).start()
    return loop


def _run_forever(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        with suppress(SystemExit, KeyboardInterrupt):  # Raised by a callback, whose promise rejects with it.
            loop.run_forever()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=get_background_loop.cache_clear)


class AwaitableAdapter:
    """Runs `awaitable` on an event loop, and passes its outcome to `resolve` or `reject`."""

    def __init__(
        self,
        awaitable: Awaitable[Any],
        resolve: Callable[[Any], object],
        reject: Callable[[BaseException], object],
    ) -> None:
        import asyncio

        self._awaitable = awaitable
        self._resolve, self._reject = resolve, reject
        self._task: asyncio.Future[Any] | None = None
        self._ensure_future = asyncio.ensure_future
        running_loop = asyncio._get_running_loop()
        self.loop = (
            awaitable.get_loop() if asyncio.isfuture(awaitable) else running_loop or get_background_loop()
        )
        self._is_on_loop = self.loop is running_loop

    def start(self) -> None:
        running_adapters.add(self)
        if self._is_on_loop:
            self._create_task()
        else:
            self.loop.call_soon_threadsafe(self._create_task)

    def cancel(self) -> None:
        if not self.loop.is_closed():
            self.loop.call_soon_threadsafe(self._cancel_task)

    def _create_task(self) -> None:
        self._task = self._ensure_future(self._awaitable, loop=self.loop)
        self._task.add_done_callback(self._forward_outcome)

    def _forward_outcome(self, task: asyncio.Future[Any]) -> None:
        if task.cancelled():
            self._reject(Cancelled("The asyncio task of this promise was cancelled"))
        elif (error := task.exception()) is not None:
            self._reject(error)
        else:
            self._resolve(task.result())
        running_adapters.discard(self)

    def _cancel_task(self) -> None:
        if self._task and self._task is not self._awaitable:  # A caller's future may have other consumers.
            self._task.cancel()
