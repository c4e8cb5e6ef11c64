"""Dispatch of callbacks to an event loop, in batches of one `call_soon` each."""

from __future__ import annotations

import contextvars
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Hashable
from functools import partial
from typing import TYPE_CHECKING, Any

from anyworker.errors import WorkflowError
from anyworker.promise.executors import (
    Callback,
    InlineExecutor,
    KeyedExecutor,
    callback_executor,
    internal_executor,
    run_logged,
)
from anyworker.runtime import IN_BROWSER

if TYPE_CHECKING:
    import asyncio

BATCH_SIZE = 2048


def get_running_loop() -> asyncio.AbstractEventLoop | None:
    """Does not import asyncio, which is slow: no loop can be running before it is imported."""
    getter = getattr(sys.modules.get("asyncio"), "_get_running_loop", None)
    return None if getter is None else getter()


class LoopDispatcher:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        import asyncio

        # Stored here, so that `await` executes no import statement.
        self.get_running_loop = asyncio._get_running_loop
        self.cancelled_error_type = asyncio.CancelledError
        self.queue: deque[tuple[Hashable, Callback]] = deque()
        self.blocked: threading.Event | None = None  # Set while `.result()` blocks the loop's thread.
        self._loop = weakref.ref(loop)
        self._scheduled = False

    def post(self, key: Hashable, callback: Callback) -> None:
        self.queue.append((key, callback))
        if blocked := self.blocked:
            blocked.set()
        if not self._scheduled:
            self._schedule()

    def _schedule(self) -> None:
        self._scheduled = True
        batch = _Batch(self)
        if loop := self._loop():
            try:
                loop.call_soon_threadsafe(batch)
            except RuntimeError:
                pass  # The loop is closed, so the finalizer of `batch` runs the callbacks.

    def run_batch(self) -> None:
        self._scheduled = False
        queue = self.queue
        try:
            for _ in range(BATCH_SIZE):
                if not queue:
                    return
                callback = queue.popleft()[1]
                if IN_BROWSER and queue and not self._scheduled:
                    self._schedule()  # This callback may suspend through JSPI, and the others must still run.
                run_logged(callback)
        finally:
            if queue and not self._scheduled:
                self._schedule()

    def call_and_dispatch(self, callback: Callback) -> None:
        """For an event handler of a browser: runs what `callback` posts at once, without a `call_soon`."""
        if self._scheduled:  # A batch is already due, and the order must be kept.
            callback()
            return
        self._scheduled = True
        try:
            callback()
        finally:
            self.run_batch()

    def move_to_threads(self) -> None:
        self._scheduled = False
        while self.queue:
            callback_executor.post(*self.queue.popleft())


class _Batch:
    """A closing loop discards its scheduled calls. The finalizer then moves the callbacks to threads."""

    __slots__ = ("dispatcher",)

    def __init__(self, dispatcher: LoopDispatcher) -> None:
        self.dispatcher: LoopDispatcher | None = dispatcher

    def __call__(self) -> None:
        dispatcher, self.dispatcher = self.dispatcher, None
        if dispatcher:
            dispatcher.run_batch()

    def __del__(self) -> None:
        if self.dispatcher:
            self.dispatcher.move_to_threads()


_dispatchers: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, LoopDispatcher] = (
    weakref.WeakKeyDictionary()
)


def get_loop_dispatcher(loop: asyncio.AbstractEventLoop) -> LoopDispatcher:
    return _dispatchers.get(loop) or _dispatchers.setdefault(loop, LoopDispatcher(loop))


# A private loop runs a workflow's own code, which must take the same course at each replay. So its promises
# use no other thread, and it may wait for nothing from outside. These are the ones that are running now.
private_loops: set[asyncio.AbstractEventLoop] = set()


class _PrivateDispatcher(LoopDispatcher):
    def post(self, key: Hashable, callback: Callback) -> None:
        if loop := self._loop():
            loop.call_soon(callback)


def register_private_loop(loop: asyncio.AbstractEventLoop) -> None:
    _dispatchers[loop] = _PrivateDispatcher(loop)


def get_private_loop() -> asyncio.AbstractEventLoop | None:
    return loop if private_loops and (loop := get_running_loop()) in private_loops else None


def refuse_on_private_loop(action: str) -> None:
    if get_private_loop():
        raise WorkflowError(
            f"A workflow's own code cannot {action}, as that could differ in a replay. "
            "Do it in a function, and pass that to `run_step`."
        )


def get_internal_executor() -> LoopDispatcher | KeyedExecutor | InlineExecutor:
    return _dispatchers[loop] if (loop := get_private_loop()) else internal_executor


def get_current_dispatcher() -> LoopDispatcher | KeyedExecutor:
    """The dispatcher of the running loop, or `callback_executor` if there is none."""
    loop = get_running_loop()
    return get_loop_dispatcher(loop) if loop else callback_executor


def call_and_dispatch(callback: Callback) -> None:
    if loop := get_running_loop():
        get_loop_dispatcher(loop).call_and_dispatch(callback)
    else:
        callback()


class Waiter:
    """The future-like object that `await promise` yields to its task.

    It implements the part of `Future` that `Task` uses. A real future would need a second loop iteration
    to wake the task, and in a browser an iteration costs as much as a whole job.
    """

    __slots__ = ("_asyncio_future_blocking", "_cancelled", "_done", "_loop", "_wake", "dispatcher")

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._asyncio_future_blocking = True
        self._loop = loop
        self.dispatcher = get_loop_dispatcher(loop)
        self._done = False
        self._cancelled: asyncio.CancelledError | None = None
        self._wake: Callback = bool

    def __call__(self, _promise: object) -> None:
        self.dispatcher.post(self, self._finish)

    def _finish(self) -> None:
        if self._done or self.dispatcher.get_running_loop() is not self._loop:
            return
        self._done = True
        wake, self._wake = self._wake, bool
        if self.dispatcher.blocked:
            self._loop.call_soon(wake)  # One task must not run inside another.
        else:
            wake()

    def add_done_callback(self, wake: Callable[[Any], object], *, context: contextvars.Context) -> None:
        self._wake = partial(context.run, wake, self)

    def get_loop(self) -> asyncio.AbstractEventLoop:
        return self._loop

    def done(self) -> bool:
        return self._done

    def cancelled(self) -> bool:
        return self._cancelled is not None

    def cancel(self, msg: object = None) -> bool:
        if self._done:
            return False
        self._done = True
        self._cancelled = self.dispatcher.cancelled_error_type(*(() if msg is None else (msg,)))
        self._loop.call_soon(self._wake)
        self._wake = bool
        return True

    def result(self) -> None:
        if self._cancelled is not None:
            raise self._cancelled
