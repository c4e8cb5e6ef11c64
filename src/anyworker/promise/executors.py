"""Executors that run callbacks without an event loop."""

import logging
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any

from anyworker.runtime import IN_BROWSER

Callback = Callable[[], object]

STALL_SECONDS = 0.02
IDLE_SECONDS = 5.0

log = logging.getLogger("anyworker")


def run_logged(callback: Callback) -> None:
    try:
        callback()
    except Exception:
        log.exception("Exception in a callback")


class KeyedExecutor:
    """Callbacks with the same key run one at a time, in order.

    A leader thread runs all callbacks. If one blocks for `STALL_SECONDS`, a standby thread becomes the
    leader and runs the callbacks of the other keys.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock = threading.RLock()  # A finalizer may post while its own thread holds the lock.
        self._work_available = threading.Condition(self._lock)
        self._leader_resumed = threading.Condition(self._lock)
        self._queue: deque[tuple[Hashable, Callback]] = deque()
        self._running: dict[Hashable, deque[Callback]] = {}
        self._leader: object = None
        self._is_idle = False
        self._dequeued_count = 0

    @property
    def busy(self) -> bool:
        with self._lock:
            return bool(self._queue or self._running)

    def owns_current_thread(self) -> bool:
        return threading.current_thread().name == self._name

    def post(self, key: Hashable, callback: Callback) -> None:
        with self._lock:
            self._queue.append((key, callback))
            if self._leader is None:
                self._leader = leader = object()
                threading.Thread(
                    target=self._run_leader, args=(leader,), name=self._name, daemon=True
                ).start()
            elif self._is_idle:
                self._is_idle = False
                self._work_available.notify()
                self._leader_resumed.notify_all()

    def _run_leader(self, token: object) -> None:
        threading.Thread(target=self._run_standby, args=(token,), name=self._name, daemon=True).start()
        while self._run_next(token):
            pass

    def _run_next(self, token: object) -> bool:
        with self._lock:
            if self._leader is not token:
                return False
            if not self._queue:
                self._is_idle = True
                self._work_available.wait(IDLE_SECONDS)
                self._is_idle = False
                if not self._queue:
                    self._leader = None
                self._leader_resumed.notify_all()
                return True
            key, callback = self._queue.popleft()
            self._dequeued_count += 1
            if key in self._running:
                self._running[key].append(callback)
                return True
            backlog = self._running[key] = deque[Callback]()
        while True:
            try:
                callback()
            except BaseException:  # Even SystemExit, which would terminate this thread silently.
                log.exception("Exception in a callback")
            with self._lock:
                if not backlog:
                    del self._running[key]
                    return True
                callback = backlog.popleft()

    def _run_standby(self, leader: object) -> None:
        with self._lock:
            while self._leader is leader:
                dequeued_count = self._dequeued_count
                if self._is_idle:
                    self._leader_resumed.wait()
                elif (
                    not self._leader_resumed.wait(STALL_SECONDS)
                    and self._queue
                    and self._dequeued_count == dequeued_count
                ):
                    self._leader = token = object()
                    break
            else:
                return
        self._run_leader(token)


class InlineExecutor:
    """Runs a callback immediately or, if posted from another callback, after that one returns."""

    def __init__(self) -> None:
        self._queue: deque[Callback] = deque()
        self.busy = False

    def post(self, key: Hashable, callback: Callback) -> None:
        self._queue.append(callback)
        if not self.busy:
            self.busy = True
            try:
                while self._queue:
                    run_logged(self._queue.popleft())
            finally:
                self.busy = False


# Separate, so that a backlog of user callbacks cannot delay a map or a job's output.
callback_executor = KeyedExecutor("anyworker-callbacks")
internal_executor = InlineExecutor() if IN_BROWSER else KeyedExecutor("anyworker-internal")


# Other objects that delay interpreter exit while their `busy` attribute is true.
exit_blockers: weakref.WeakSet[Any] = weakref.WeakSet()


def log_warning(text: str) -> None:
    """Safe on any thread: log handlers are user code, so they run on `internal_executor`."""
    internal_executor.post(log, lambda: log.warning("%s", text))
