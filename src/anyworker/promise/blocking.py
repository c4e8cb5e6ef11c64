"""How `.result()` waits: on a lock, on a blocked event loop's thread, or through JSPI."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from anyworker.promise.dispatch import get_loop_dispatcher, get_running_loop, refuse_on_private_loop
from anyworker.promise.executors import run_logged
from anyworker.runtime import IN_BROWSER

if TYPE_CHECKING:
    import asyncio

SIGNAL_POLL_SECONDS = 0.05


class Waitable(Protocol):
    """The part of `Promise` that this module uses."""

    def done(self) -> bool: ...
    def _add_consumer(self, listener: Callable[[Any], object]) -> None: ...
    def _remove_consumer(self, listener: Callable[[Any], object]) -> bool: ...
    def _depends_on_loop(self, loop: asyncio.AbstractEventLoop) -> bool: ...


def require_blocking() -> None:
    if IN_BROWSER:
        from pyodide.ffi import can_run_sync

        if not can_run_sync():
            raise RuntimeError(
                "Cannot block here: that needs a browser with JSPI, and Python entered through "
                "runPythonAsync. Use `await`, `async with` or `async for` instead."
            )


def wait(promise: Waitable, timeout: float | None) -> bool:
    """Block until `promise` settles or `timeout` seconds elapse. Returns whether it is settled."""
    if promise.done() or (timeout is not None and timeout <= 0):
        return promise.done()
    refuse_on_private_loop("block in `.result()`")
    loop = get_running_loop()
    if loop is None:
        _wait_on_lock(promise, timeout)
    elif IN_BROWSER:
        _wait_with_jspi(promise, timeout, loop)
    else:
        _wait_on_loop_thread(promise, timeout, loop)
    return promise.done()


def _wait_on_lock(promise: Waitable, timeout: float | None) -> None:
    settled = threading.Lock()
    settled.acquire()

    def wake(_: object) -> None:
        settled.release()

    promise._add_consumer(wake)
    try:
        if sys.platform == "win32" and threading.current_thread() is threading.main_thread():
            _acquire_interruptibly(settled, timeout)
        else:
            settled.acquire(timeout=-1 if timeout is None else min(timeout, threading.TIMEOUT_MAX))
    finally:
        promise._remove_consumer(wake)


def _acquire_interruptibly(lock: threading.Lock, timeout: float | None) -> None:
    """On Windows a signal does not interrupt `acquire`, so its handler runs only between calls."""
    deadline = time.monotonic() + (threading.TIMEOUT_MAX if timeout is None else timeout)
    while (remaining_seconds := deadline - time.monotonic()) > 0:
        if lock.acquire(timeout=min(remaining_seconds, SIGNAL_POLL_SECONDS)):
            return


def _wait_with_jspi(promise: Waitable, timeout: float | None, loop: asyncio.AbstractEventLoop) -> None:
    import asyncio

    from pyodide.ffi import run_sync

    require_blocking()
    wakeup: asyncio.Future[None] = asyncio.Future(loop=loop)

    def wake(_: object) -> None:
        if not wakeup.done():
            wakeup.set_result(None)

    timer = None if timeout is None else loop.call_later(timeout, wake, None)
    promise._add_consumer(wake)
    try:
        run_sync(wakeup)
    finally:
        promise._remove_consumer(wake)
        if timer:
            timer.cancel()


def _wait_on_loop_thread(promise: Waitable, timeout: float | None, loop: asyncio.AbstractEventLoop) -> None:
    """As in a notebook cell. Runs the callbacks dispatched to `loop`, since `promise` may depend on them."""
    dispatcher = get_loop_dispatcher(loop)
    deadline = time.monotonic() + (threading.TIMEOUT_MAX / 2 if timeout is None else timeout)
    wakeup = threading.Event()

    def wake(_: object) -> None:
        wakeup.set()

    previous_wakeup, dispatcher.blocked = dispatcher.blocked, wakeup
    promise._add_consumer(wake)
    try:
        while not promise.done() and (remaining_seconds := deadline - time.monotonic()) > 0:
            if dispatcher.queue:
                run_logged(dispatcher.queue.popleft()[1])
            elif wakeup.wait(min(remaining_seconds, 0.1)):
                wakeup.clear()
            elif timeout is None and promise._depends_on_loop(loop):
                raise RuntimeError(
                    "This promise waits for a coroutine on the event loop that .result() is blocking. "
                    "Use `await` instead."
                )
    finally:
        dispatcher.blocked = previous_wakeup
        promise._remove_consumer(wake)
