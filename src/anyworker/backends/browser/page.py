"""The caller's JavaScript environment: a page, a worker or Node.js. Nothing here needs `eval`."""

import asyncio
import os
from collections import deque
from collections.abc import Callable, Coroutine
from functools import partial
from math import inf
from time import perf_counter
from typing import Any, TypeVar

import js
import pyodide_js
from pyodide.ffi import JsException, create_once_callable, create_proxy

from anyworker.promise.executors import run_logged

T = TypeVar("T")

IN_NODE = hasattr(js, "process") and not hasattr(js, "location")
WORKER_URL_SETTING = "ANYWORKER_WORKER_URL"
HAS_SHARED_MEMORY = IN_NODE or bool(getattr(js, "crossOriginIsolated", False))
MAX_SLEEP_SECONDS = 3600.0
MAX_EXTRA_WAIT_SECONDS = 0.05

_callbacks: deque[Callable[[], object]] = deque()
_run_callback = create_proxy(lambda _: run_logged(_callbacks.popleft()), roundtrip=False)
if IN_NODE:  # An open channel would keep the process alive.
    _post_message = js.setImmediate.bind(None, _run_callback)
else:
    _channel = js.MessageChannel.new()
    _channel.port1.onmessage = _run_callback
    _post_message = _channel.port2.postMessage
_tasks: set[asyncio.Future[Any]] = set()


def call_soon(callback: Callable[[], object]) -> None:
    """Runs in a later task, which may precede messages that workers have already sent."""
    _callbacks.append(callback)
    _post_message(0)


def start_task(coroutine: Coroutine[Any, Any, T]) -> asyncio.Future[T]:
    """It starts at once, so that the browser works on its requests while Python goes on."""
    task = asyncio.Task(coroutine, loop=asyncio.get_event_loop(), eager_start=True)  # type: ignore[call-arg]
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)
    return task


def import_node_module(name: str) -> Any:
    return js.process.getBuiltinModule(f"node:{name}")


def resolve_url(url: str) -> str:
    """Under Node.js, Pyodide takes paths as they are."""
    if IN_NODE:
        return url
    try:
        return str(js.URL.new(url, js.document.baseURI if hasattr(js, "document") else js.location.href).href)
    except JsException:
        return url


def get_served_worker_url() -> str | None:
    url = os.environ.get(WORKER_URL_SETTING)
    return resolve_url(url) if url and not IN_NODE else None


class EventHandler:
    """`function` enters Python. With JSPI it does so in a later task, in which `run_sync` works."""

    def __init__(self, callback: Callable[[], None]) -> None:
        proxy = create_proxy(partial(run_logged, callback), roundtrip=False)
        has_jspi = getattr(pyodide_js._module, "jspiSupported", False)
        # Not `proxy.callPromising`: freeing that bound method destroys the proxy.
        entry = js.Reflect.get(proxy, "callPromising") if has_jspi else proxy
        # This drops the event argument, whose conversion is slow.
        self.function = js.Reflect.apply.bind(None, entry, proxy, js.Array.new())
        self.destroy = proxy.destroy


class Timers:
    """After the page was blocked, a timer can overtake a result that was sent in time.

    So each timer waits once more, for as long as it was late, up to `MAX_EXTRA_WAIT_SECONDS`.
    """

    def __init__(self, before_firing: Callable[[], None]) -> None:
        self._before_firing = before_firing
        self._times: dict[Callable[[], object], float] = {}
        self._timeout_id: Any = None
        self._timeout_handler = create_proxy(self._handle_timeout)
        self._is_waiting_again = False

    def set_timer(self, callback: Callable[[], object], time: float) -> None:
        self._times.pop(callback, None)
        if time < inf:
            self._times[callback] = time
        self._schedule_timeout()

    def _schedule_timeout(self) -> None:
        js.clearTimeout(self._timeout_id)
        if self._times and not self._is_waiting_again:
            seconds = min(min(self._times.values()) - perf_counter(), MAX_SLEEP_SECONDS)
            self._timeout_id = js.setTimeout(self._timeout_handler, seconds * 1000 + 1)

    def _handle_timeout(self) -> None:
        now = perf_counter()
        seconds = min(now - min(self._times.values()), MAX_EXTRA_WAIT_SECONDS)
        self._is_waiting_again = True
        js.setTimeout(create_once_callable(partial(self._fire_timers, now)), seconds * 1000 + 1)

    def _fire_timers(self, due_time: float) -> None:
        run_logged(self._before_firing)
        for callback in list(self._times):
            if self._times.get(callback, inf) <= due_time:
                del self._times[callback]
                run_logged(callback)
        self._is_waiting_again = False
        self._schedule_timeout()
