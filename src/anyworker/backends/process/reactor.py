"""The I/O thread, which reads from every worker and fires timers. No user's code runs on it."""

import os
import select
import selectors
import socket
import sys
import threading
from collections import deque
from collections.abc import Callable
from math import inf
from time import perf_counter

from anyworker.promise.executors import run_logged

MAX_SLEEP_SECONDS = 3600.0

Callback = Callable[[], object]


class Reactor:
    def __init__(self) -> None:
        self.selector = selectors.DefaultSelector()  # For this thread alone.
        if sys.platform == "linux":  # The same instance, for changes from other threads.
            self.epoll = select.epoll.fromfd(os.dup(self.selector.fileno()))
        self._calls: deque[Callback] = deque()
        self._timers: dict[Callback, float] = {}
        self._wake_time = -inf
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._wake_writer.setblocking(False)
        self.selector.register(self._wake_reader, selectors.EVENT_READ)
        threading.Thread(target=self._run, name="anyworker-io", daemon=True).start()

    def call_soon(self, callback: Callback) -> None:
        self._calls.append(callback)
        self._wake()

    def set_timer(self, callback: Callback, time: float) -> None:
        if time == inf:
            self._timers.pop(callback, None)
        else:
            self._timers[callback] = time
            if time < self._wake_time:
                self._wake()

    def close_after_fork(self) -> None:
        """In the child, where the thread does not exist."""
        self._wake_reader.close()
        self._wake_writer.close()

    def _wake(self) -> None:
        try:
            self._wake_writer.send(b"!")
        except BlockingIOError:
            pass  # It already has bytes to wake it.

    def _run(self) -> None:
        while True:
            run_logged(self._run_once)

    def _run_once(self) -> None:
        self._wake_time = inf  # A timer that is set from now on may be missed below, so it must wake us.
        due = self._wake_time = min(self._timers.copy().values(), default=inf)
        ready = self.selector.select(0 if self._calls else min(due - perf_counter(), MAX_SLEEP_SECONDS))
        self._wake_time = -inf
        for key, events in ready:
            if key.data is None:
                self._wake_reader.recv(4096)
                continue
            if events & selectors.EVENT_WRITE:
                key.data.flush()
            if events & selectors.EVENT_READ:
                key.data.read()
        while self._calls:
            self._calls.popleft()()
        if due <= (now := perf_counter()):
            self._fire_timers(now)

    def _fire_timers(self, now: float) -> None:
        for key, _ in self.selector.select(0):  # A result that has arrived must not be taken for a timeout.
            if key.data:
                key.data.drain()
        for callback, time in self._timers.copy().items():
            if time <= now:
                self._timers.pop(callback, None)
                callback()
