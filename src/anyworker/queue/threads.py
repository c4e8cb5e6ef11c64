"""The threads that run plain handlers. They are reused, so thread-local connections last between jobs."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import copy_context
from queue import SimpleQueue
from time import perf_counter
from typing import Any

SHORT_CALL_SECONDS = 0.0001
BATCH_SECONDS = 0.002


class ThreadCall:
    __slots__ = (
        "args",
        "context",
        "error",
        "function",
        "has_returned",
        "is_done",
        "kwargs",
        "on_return",
        "value",
        "waiter",
    )

    def __init__(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.function, self.args, self.kwargs, self.context = function, args, kwargs, copy_context()
        self.value: Any = None
        self.error: BaseException | None = None
        self.has_returned = False
        self.is_done = False  # Set on the loop, after `has_returned`.
        self.on_return: Callable[[], object] | None = None
        self.waiter: asyncio.Future[None] | None = None

    def call_on_return(self, callback: Callable[[], object]) -> None:
        """`callback` needs no event loop. It runs on any thread, and may run twice."""
        self.on_return = callback
        if self.has_returned:
            callback()


class HandlerThreads:
    """For use on one event loop. They are daemons, so that a released job does not delay the program's exit.

    Waking a thread costs more than a short handler does. So calls of functions that were short last time form
    a batch, which one thread runs and reports at once. After `BATCH_SECONDS`, each call that is still queued
    gets a thread of its own.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._queued: deque[ThreadCall] = deque()
        self._finished: deque[ThreadCall] = deque()
        self._wakeups: SimpleQueue[bool] = SimpleQueue()  # False ends a thread.
        self._is_short: dict[int, bool] = {}  # By the id of the function.
        self._batch_timer: asyncio.TimerHandle | None = None
        self._batch_waiter: asyncio.Future[None] | None = None
        self._thread_count = self._unfinished_count = 0
        self._is_delivery_scheduled = False

    def submit(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> ThreadCall:
        if self._unfinished_count == self._thread_count:
            threading.Thread(target=self._run_thread, name="anyworker-handler", daemon=True).start()
            self._thread_count += 1
        self._unfinished_count += 1
        self._queued.append(call := ThreadCall(function, args, kwargs))
        if not self._is_short.get(id(function)):
            self._wakeups.put(True)
        elif self._batch_timer is None:
            self._batch_timer = self._loop.call_later(BATCH_SECONDS, self._deliver_finished)
            self._wakeups.put(True)
        return call

    def wait(self, call: ThreadCall) -> asyncio.Future[None]:
        """For a call that is not done. Cancelling the future does not affect the call."""
        call.waiter = waiter = self._loop.create_future()
        return waiter

    async def wait_for_batch(self) -> None:
        """Resumes after the waiters of the batch's finished calls."""
        if self._batch_timer:
            self._batch_waiter = self._loop.create_future()
            await self._batch_waiter

    def close(self) -> None:
        self._deliver_finished()
        for _ in range(self._thread_count):
            self._wakeups.put(False)

    def _run_thread(self) -> None:
        while self._wakeups.get():
            while self._run_next_call():
                pass
            self._schedule_delivery()

    def _run_next_call(self) -> bool:
        try:
            call = self._queued.popleft()
        except IndexError:
            return False
        if self._batch_timer is None:
            self._schedule_delivery()
        started_at = perf_counter()
        try:
            call.value = call.context.run(call.function, *call.args, **call.kwargs)
        except BaseException as error:
            call.error = error
        self._is_short[id(call.function)] = perf_counter() - started_at < SHORT_CALL_SECONDS
        call.has_returned = True
        if call.on_return:
            call.on_return()
        self._finished.append(call)
        return True

    def _schedule_delivery(self) -> None:
        if self._finished and not self._is_delivery_scheduled:
            self._is_delivery_scheduled = True
            with suppress(RuntimeError):  # The loop is closed.
                self._loop.call_soon_threadsafe(self._deliver_finished)

    def _deliver_finished(self) -> None:
        """It also ends the batch."""
        self._is_delivery_scheduled = False
        if self._batch_timer:
            self._batch_timer.cancel()
            self._batch_timer = None
            for _ in range(len(self._queued)):
                self._wakeups.put(True)
        while self._finished:
            call = self._finished.popleft()
            call.is_done = True
            self._unfinished_count -= 1
            _resume(call.waiter)
        _resume(self._batch_waiter)


def _resume(waiter: asyncio.Future[None] | None) -> None:
    if waiter and not waiter.done():
        waiter.set_result(None)
