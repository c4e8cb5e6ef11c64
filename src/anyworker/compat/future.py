"""A real `concurrent.futures.Future` that follows a promise."""

import concurrent.futures
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from typing import Any, TypeVar

from anyworker.compat.options import Lane
from anyworker.compat.signal import Signal
from anyworker.errors import StartupError, Terminated, WorkerLost
from anyworker.pool.job import PoolJob
from anyworker.promise import blocking
from anyworker.promise.promise import (
    Promise,
    add_consumer,
    discard_value,
    get_rejection,
    get_resolver,
    read_outcome,
    wait_directly,
)
from anyworker.runtime import IN_BROWSER

T = TypeVar("T")


class Future(concurrent.futures.Future[T]):
    def __init__(self, promise: Promise[T], lane: Lane, unfinished: dict["Future[Any]", None]) -> None:
        super().__init__()
        if IN_BROWSER:
            self._waiters = _Waiters()
        self._promise: Promise[T] | None = promise
        self._lane, self._unfinished = lane, unfinished
        unfinished[self] = None
        self._is_waited_for = False
        self._posted: list[Future[T]] = []  # The lane's reference to this future, which `_follow` drops.
        add_consumer(promise, self._notice)

    def result(self, timeout: float | None = None) -> T:
        self._wait(timeout)
        return super().result(0)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._wait(timeout)
        return super().exception(0)

    def running(self) -> bool:
        if (promise := self._promise) is None or not isinstance(job := get_resolver(promise), PoolJob):
            return not self.done()
        return job.worker_id is not None

    def cancel(self) -> bool:
        """As in the standard library, a job that a worker has is left alone."""
        if (
            (promise := self._promise)
            and isinstance(job := get_resolver(promise), PoolJob)
            and job.engine.cancel_if_waiting(job)
        ):
            self._promise = None
            super().cancel()
            self.set_running_or_notify_cancel()
            promise.cancel()
        return self.cancelled()

    def _wait(self, timeout: float | None) -> None:
        """On the promise, which saves a trip through another thread."""
        if not (promise := self._promise):
            return
        try:
            self._is_waited_for = True
            if not wait_directly(promise, timeout, 1):  # The listener is this future's own.
                blocking.wait(promise, timeout)
        finally:
            self._is_waited_for = False
            self._follow()

    def _notice(self, _: object) -> None:
        self._unfinished.pop(self, None)
        if not self._is_waited_for:
            self._posted.append(self)
            self._lane.post(partial(_follow_posted, self._posted))

    def _follow(self) -> None:
        self._posted.clear()
        if not (promise := self._promise) or not promise.done():
            return
        try:
            try:
                value = read_outcome(promise)
            except BaseException as error:
                self.set_exception(_as_broken(error) if get_rejection(promise) is error else error)
            else:
                self.set_result(value)
                discard_value(promise)  # The engine may hold the promise until its next job.
        except concurrent.futures.InvalidStateError:
            pass  # Another thread was first.
        self._promise = None


def _follow_posted(posted: list[Future[Any]]) -> None:
    for future in posted.copy():
        future._follow()


class Broken(BrokenProcessPool, WorkerLost):
    """Only this job is lost. Unlike the standard pool, this one goes on."""


def _as_broken(error: BaseException) -> BaseException:
    if not isinstance(error, WorkerLost | StartupError | Terminated):
        return error
    broken = Broken(str(error))
    broken.__cause__ = error.__cause__
    return broken


class _Waiters(list[Any]):
    """`wait` and `as_completed` put theirs here, and then block on its `event`."""

    def append(self, waiter: Any) -> None:
        if not isinstance(waiter.event, Signal):
            waiter.event = Signal(is_set=False)
        super().append(waiter)
