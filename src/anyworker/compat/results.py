"""What a `multiprocessing.Pool` gives for work that is under way."""

import multiprocessing
import threading
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from time import monotonic
from types import GenericAlias
from typing import Any, Self

from anyworker.compat.options import Lane
from anyworker.promise import blocking
from anyworker.promise.executors import run_logged
from anyworker.promise.promise import (
    Promise,
    Resolver,
    add_consumer,
    mark_handled,
    read_outcome,
    wait_directly,
)

Callback = Callable[[Any], object] | None
READ_AHEAD = 1024


class AsyncResult:
    __class_getitem__ = classmethod(GenericAlias)  # type: ignore[var-annotated]

    def __init__(
        self, over: Promise[Any], read: Callable[[], Any], lane: Lane, on_value: Callback, on_error: Callback
    ) -> None:
        self._read, self._ready = read, over
        mark_handled(over)
        if on_value or on_error:  # It is ready only once they have run.
            self._resolver: Resolver[None] = Resolver()
            self._ready = self._resolver.promise
            add_consumer(over, lambda _: lane.post(partial(self._call_back, on_value, on_error)))

    def _call_back(self, on_value: Callback, on_error: Callback) -> None:
        try:
            callback, outcome = on_value, self._read()
        except BaseException as error:
            callback, outcome = on_error, error
        if callback:
            run_logged(partial(callback, outcome))
        self._resolver.fulfill(None)

    def ready(self) -> bool:
        return self._ready.done()

    def successful(self) -> bool:
        if not self.ready():
            raise ValueError(f"{self!r} not ready")
        try:
            self._read()
        except BaseException:
            return False
        return True

    def wait(self, timeout: float | None = None) -> None:
        blocking.wait(self._ready, timeout)

    def get(self, timeout: float | None = None) -> Any:
        if not wait_directly(self._ready, timeout, 0) and not blocking.wait(self._ready, timeout):
            raise multiprocessing.TimeoutError
        return self._read()


class Results:
    """The iterator of `imap`. The work goes on whether or not it is read, and can be read past an error."""

    def __init__(self, jobs: Iterator[Promise[Any]], ordered: bool, chunked: bool) -> None:
        self._input_end: Resolver[None] = Resolver()
        self.fed = self._input_end.promise
        self._jobs, self._ordered, self._chunked = jobs, ordered, chunked
        self._lock = threading.Lock()
        self._due: deque[Promise[Any]] = deque()
        self._wakeup: Resolver[None] = Resolver()
        self._values: deque[Any] = deque()
        self._unread = self._unfinished = 0
        self._is_resting = False
        self._lane = Lane()  # Its own, as the input may block.
        self._lane.post(self._feed)

    def _feed(self) -> None:
        while True:
            try:
                promise = next(self._jobs)
            except StopIteration:
                self._input_end.fulfill(None)
                self._wakeup.fulfill(None)
                return
            except Exception as error:  # The input's. It takes the next place, and ends the generator.
                promise = Promise.reject(error)
            with self._lock:
                self._unread += 1
                self._unfinished += 1
                if self._ordered:
                    self._due.append(promise)
                rests = self._is_resting = self._unfinished >= READ_AHEAD
            add_consumer(promise, self._note_end)
            if rests:
                return

    def _note_end(self, promise: Promise[Any]) -> None:
        with self._lock:
            self._unfinished -= 1
            if not self._ordered:
                self._due.append(promise)
            if wakes := self._is_resting and self._unfinished <= READ_AHEAD // 2:
                self._is_resting = False
        if wakes:
            self._lane.post(self._feed)
        self._wakeup.fulfill(None)

    def __iter__(self) -> Self:
        return self

    def __next__(self, timeout: float | None = None) -> Any:
        deadline = None if timeout is None else monotonic() + timeout
        while not self._values:
            if self._wakeup.promise.done():
                self._wakeup = Resolver()
            wakeup, is_fed = self._wakeup.promise, self.fed.done()
            with self._lock:
                if promise := self._due.popleft() if self._due and self._due[0].done() else None:
                    self._unread -= 1
                elif is_fed and not self._unread:
                    raise StopIteration
            if promise and not self._chunked:
                return read_outcome(promise)
            if promise:
                self._values += read_outcome(promise)
            elif not blocking.wait(wakeup, None if deadline is None else deadline - monotonic()):
                raise multiprocessing.TimeoutError
        return self._values.popleft()

    next = __next__
