"""The caller's side of a Web Worker, or of a Node.js worker thread, that runs Pyodide."""

import marshal
import os
import sys
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any, cast

import js
from pyodide.ffi import JsException, create_proxy

from anyworker.backends.browser import commits, messages, page, scripts
from anyworker.backends.browser.claims import ClaimCell
from anyworker.backends.browser.launch import Launch
from anyworker.backends.browser.mirror import mirror
from anyworker.backends.browser.page import IN_NODE
from anyworker.backends.interface import Connection, Listener
from anyworker.promise.dispatch import call_and_dispatch
from anyworker.serialization.buffers import Body
from anyworker.serialization.results import encode_failure
from anyworker.worker import protocol
from anyworker.worker.environment import get_working_directory
from anyworker.worker.protocol import Capabilities, Frame, FrameReader

KINDS_THAT_READ_FILES = frozenset({protocol.RUN, protocol.SHARE, protocol.SETUP, protocol.ENVIRONMENT})

# `event => event.data`, built without `eval`.
_get_event_data = js.Function.prototype.call.bind(
    js.Object.getOwnPropertyDescriptor(js.MessageEvent.prototype, "data").get
)


class WebWorkerConnection(Connection):
    """JavaScript buffers the messages, in order.

    Entering Python costs more than a small job does, so a burst of them is polled for.
    """

    def __init__(self, listener: Listener, worker_id: int, packages: Sequence[str], can_revoke: bool) -> None:
        super().__init__(listener, worker_id)
        self._claims = ClaimCell() if can_revoke else None
        self._reader = FrameReader()
        self._is_reply_expected = self._is_polling = False
        self._messages: deque[Any] = deque()
        self._events = js.Array.new()
        self._shift_event = self._events.shift.bind(self._events)
        self._worker: Any = None
        self._has_replied = False
        self._commit_error: Exception | None = None
        try:
            self._worker = worker = scripts.start_worker()
        except JsException:
            page.call_soon(partial(listener.handle_death, self, scripts.describe_load_failure()))
            return
        self._post_message = worker.postMessage
        self._message_handler = page.EventHandler(self._handle_message_event)
        self._error_handler = create_proxy(self._handle_error_event, roundtrip=False)
        worker.addEventListener("message", self._events.push.bind(self._events))
        worker.onmessage, worker.onerror = self._message_handler.function, self._error_handler
        if IN_NODE:
            worker.thread.on("exit", self._error_handler)
        _share_directories(sys.path, get_working_directory())
        self._launch = Launch(worker, packages, self._claims and self._claims.array)
        self._replica = mirror.create_replica()
        self._boot_task = page.start_task(self._boot_worker())
        _connections.add(self)

    async def _boot_worker(self) -> None:
        try:
            await self._launch.boot_worker()
        except Exception as error:
            cause = str(error) if isinstance(error, OSError) else f"failed with {error!r}"
            page.call_soon(partial(self.listener.handle_death, self, cause))

    def send(self, kind: int, body: Body, delivery_id: int = 0, may_transfer: bool = False) -> None:
        if self._worker is None:
            return
        if kind in KINDS_THAT_READ_FILES:
            if kind == protocol.ENVIRONMENT:
                _share_directories(*marshal.loads(cast(bytes, body))[:2])
            if (update := mirror.take_update(self._replica)) is not None:
                self._post_message(update)
        self._is_reply_expected = True
        messages.post_frame(self._post_message, kind, body, delivery_id, 0, may_transfer)

    def stop(self, is_forced: bool, on_exit: Callable[[], object]) -> None:
        worker, self._worker = self._worker, None
        if worker is not None:
            self._boot_task.cancel()
            mirror.replicas.discard(self._replica)
            _connections.discard(self)
            worker.onmessage = worker.onerror = None
            if IN_NODE:
                worker.thread.off("exit", self._error_handler)
            worker.terminate()
            page.call_soon(self._message_handler.destroy)  # One of them may be running.
            page.call_soon(self._error_handler.destroy)
        on_exit()

    def revoke(self) -> int:
        assert self._claims
        return self._claims.revoke(self.next_delivery_id)

    def get_first_unclaimed_id(self) -> int | None:
        return self.revoke() if self._claims else None

    def flush_events(self) -> int:
        """Handle the buffered messages, and return their count."""
        count = len(self._events)
        if count == 1:
            self._messages.append(self._shift_event().data)
        elif count:
            buffered = self._events.splice(0).map(_get_event_data).to_py(depth=1)
            for is_text, group in groupby(buffered, lambda data: type(data) is str):
                items = list(group)
                self._messages += ["".join(items)] if is_text else items
        while self._messages:  # A deque keeps the order if a callback suspends through JSPI.
            self._handle_message(self._messages.popleft())
        return count

    def _handle_message_event(self) -> None:
        call_and_dispatch(self._flush_and_detect_burst)

    def _flush_and_detect_burst(self) -> None:
        was_expected, self._is_reply_expected = self._is_reply_expected, False
        if self.flush_events() and not was_expected and not self._is_polling and self._worker is not None:
            self._is_polling, self._worker.onmessage = True, None
            page.call_soon(self._poll_burst)

    def _poll_burst(self) -> None:
        if self.flush_events():
            page.call_soon(self._poll_burst)
        elif self._worker is not None:
            self._is_polling, self._worker.onmessage = False, self._message_handler.function

    def _handle_message(self, data: Any) -> None:
        """A death is a message on the same port as the results, so it comes after them."""
        if self._worker is None:
            return
        if type(data) is str:
            self._has_replied = True
            frames = self._reader.feed(data.encode("latin-1"))
            if self._commit_error:
                self._report_commit_error(self._commit_error, frames)
            else:
                self.listener.handle_frames(self, frames)
        elif (kind := getattr(data, "type", None)) is None:
            messages.read_frames(self._reader, data)
        elif kind == "death":
            self.listener.handle_death(self, data.cause)
        elif kind == "commit":
            try:
                commits.apply_commit(self._replica, data)
            except (OSError, JsException, MemoryError) as error:
                self._commit_error = error
        else:
            self._launch.handle_report(kind, data)

    def _report_commit_error(self, error: Exception, frames: list[Frame]) -> None:
        """The first frame is the one that the commit preceded."""
        self._commit_error = None
        if frames[0].kind == protocol.YIELDED:  # The generator would go on as if its files had been written.
            self.listener.handle_death(self, f"was stopped by a conflict ({error})")
        else:
            frames[0] = frames[0]._replace(kind=protocol.RAISED, body=encode_failure(error))
            self.listener.handle_frames(self, frames)

    def _handle_error_event(self, event: Any) -> None:
        """Under Node.js, `event` is the thread's exit code. A browser's worker survives a job's exception."""
        self.flush_events()
        if IN_NODE:
            error = getattr(self._worker, "error", None)
            self.listener.handle_death(self, f"crashed ({error})" if error else f"exited with code {event}")
        elif not (message := getattr(event, "message", None)):
            self.listener.handle_death(self, scripts.describe_load_failure())
        elif not self._has_replied:
            self.listener.handle_death(self, f"crashed ({message})")


def _share_directories(path: list[str], working_directory: str) -> None:
    directories = [os.path.join(working_directory, entry) for entry in ("", *map(str, path))]
    mirror.share_directories(map(os.path.normpath, filter(os.path.isabs, directories)))


_connections: set[WebWorkerConnection] = set()


def _flush_connections() -> None:
    for connection in list(_connections):
        connection.flush_events()


timers = page.Timers(before_firing=_flush_connections)


class BrowserBackend:
    attach = messages.Buffer

    def __init__(self, packages: Sequence[str], directories: Sequence[str]) -> None:
        self.capabilities = Capabilities(
            can_prefetch=True,
            can_revoke=page.HAS_SHARED_MEMORY,
            keeps_results_on_kill=False,
        )
        self._packages = [page.resolve_url(name) if name.endswith(".whl") else name for name in packages]
        mirror.share_directories(map(os.path.abspath, directories))

    def start_worker(self, listener: Listener, worker_id: int) -> Connection:
        return WebWorkerConnection(listener, worker_id, self._packages, self.capabilities.can_revoke)

    def set_timer(self, callback: Callable[[], object], time: float) -> None:
        timers.set_timer(callback, time)
