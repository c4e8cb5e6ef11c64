"""A store whose driver blocks. Requests run in batches, on a background thread or on a caller that waits."""

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic, sleep
from typing import Any

from anyworker.promise.executors import exit_blockers
from anyworker.promise.promise import Promise, mark_handled
from anyworker.stores.driver import POSTPONED, Driver
from anyworker.stores.event_thread import EventThread
from anyworker.stores.leases import LeaseTracker
from anyworker.stores.records import Feed, Lease
from anyworker.stores.requests import Request
from anyworker.stores.signals import may_run_signal_handler
from anyworker.stores.store import ConnectionLost, PendingRequest, Store

IDLE_SECONDS = 30.0
MAX_BATCH_SIZE = 1000
MAX_CALLER_BATCH_SIZE = 8
RECONNECT_SECONDS = 3.0
RECONNECT_INTERVAL_SECONDS = 0.05
# While callers run their own requests, the thread polls: to wake it would cost as much as a request.
STANDBY_SECONDS = 0.002


@dataclass(slots=True)
class _Flush(Request[None]):
    """Never reaches the driver."""


class ThreadedStore(Store):
    def __init__(self, label: str, driver: Driver, is_remote: bool = False) -> None:
        super().__init__(label)
        self.is_remote = is_remote
        self._driver = driver
        self._reset()
        _stores.add(self)
        exit_blockers.add(self)

    def _reset(self) -> None:
        self._thread_lock = threading.RLock()  # A finalizer may submit a request at any moment.
        self._work_available = threading.Condition(self._thread_lock)
        self._has_thread = self._is_thread_awake = False
        self._queued: deque[PendingRequest] = deque()
        self._driver_lock = threading.Lock()  # It also guards the attributes below.
        self._batch: list[PendingRequest] = []  # Dequeued, and not yet settled.
        self._was_interrupted = self._has_caller_run = self._has_succeeded = False
        self._caller_thread_id: int | None = None
        self._failed_at: float | None = None
        self._leases = LeaseTracker()
        self._event_thread = EventThread(self, self._driver)
        self.listeners.clear()

    @property
    def busy(self) -> bool:
        return bool(self._queued or self._batch)

    def stop_renewing(self, queue: str, leases: Sequence[Lease]) -> None:
        self._leases.discard(queue, leases)

    def flush(self) -> Promise[None]:
        self._event_thread.stop_lingering()
        return self.submit(_Flush(""))

    def _subscribe(self, feed: Feed) -> Promise[None]:
        return self._event_thread.subscribe(feed)

    def _send(self, pending: PendingRequest) -> None:
        self._queued.append(pending)
        if not self._is_thread_awake:
            self._wake_thread()

    def _wake_thread(self) -> None:
        with self._thread_lock:
            if not self._has_thread:
                threading.Thread(target=self._run_thread, name="anyworker-store", daemon=True).start()
                self._has_thread = True
            self._work_available.notify()
            self._is_thread_awake = True

    def run_on_caller_thread(self, pending: PendingRequest, timeout: float) -> bool:
        if self._driver_lock.locked():
            if self._caller_thread_id == threading.get_ident():
                raise RuntimeError(
                    "A signal handler or finalizer has interrupted a call to this store, so it cannot wait "
                    "for another. That one is queued, and is executed after the handler returns."
                )
            return False
        with self._driver_lock:
            if (
                not self._batch
                and 0 < len(self._queued) <= MAX_CALLER_BATCH_SIZE
                and not may_run_signal_handler()
            ):
                try:
                    self._caller_thread_id = threading.get_ident()
                    self._try_batch(timeout)
                finally:
                    self._caller_thread_id = None
            is_done = not self._batch and not self._queued
        if not is_done or not self._is_thread_awake:  # A sleeping thread does not know of a new lease.
            self._wake_thread()
        return pending.promise.done()

    def _try_batch(self, timeout: float) -> None:
        if monotonic() >= self._leases.renew_at:
            return
        batch, queued = self._batch, self._queued
        self._has_caller_run = self._was_interrupted = True  # Cleared below, unless Ctrl-C intervenes.
        while queued and type(queued[0].request) is not _Flush:
            batch.append(queued[0])
            queued.popleft()
        if batch and (outcomes := self._driver.try_run([each.request for each in batch], timeout)):
            self._settle_batch(outcomes)
        self._was_interrupted = False

    def _run_thread(self) -> None:
        while self._wait_for_work():
            with self._driver_lock:
                if self._was_interrupted:
                    self._recover_from_interrupt()
                self._run_batch()
            if self._failed_at is not None:
                sleep(RECONNECT_INTERVAL_SECONDS)

    def _wait_for_work(self) -> bool:
        """Returns False when the thread has been idle for long enough to end."""
        with self._thread_lock:
            while self._has_caller_run:
                self._has_caller_run = False
                is_notified = self._work_available.wait(STANDBY_SECONDS)
                if (is_notified or not self._has_caller_run) and self.busy:
                    return True
                if monotonic() >= self._leases.renew_at:
                    return True
            self._is_thread_awake = False  # Before the check, so that a later request wakes this thread.
            if not self.busy:
                timeout = min(IDLE_SECONDS, self._leases.renew_at - monotonic())
                is_idle = not self._work_available.wait(timeout) and timeout == IDLE_SECONDS
                if is_idle and not self.busy and not self._leases and self._driver_lock.acquire(False):
                    self._has_thread = self._is_thread_awake = False
                    self._driver.disconnect()
                    self._driver_lock.release()
                    return False
            self._is_thread_awake = True
            return True

    def _recover_from_interrupt(self) -> None:
        self._was_interrupted = False
        self._driver.disconnect()
        self._batch = [each for each in self._batch if not each.promise.done() and each not in self._queued]
        error = ConnectionLost(f"{self.label}: the request was interrupted", was_sent=True)
        self._batch = [each for each in self._batch if _prepare_repeat(each, error)]

    def _run_batch(self) -> None:
        batch, queued = self._batch, self._queued
        if not batch:
            for renewal in self._leases.take_due_renewals():
                batch.append(PendingRequest(self, renewal, None))
                mark_handled(batch[-1].promise)  # The next renewal is soon.
            while queued and len(batch) < MAX_BATCH_SIZE and type(queued[0].request) is not _Flush:
                batch.append(queued[0])
                queued.popleft()
        if batch:
            try:
                outcomes = self._driver.run([each.request for each in batch])
            except Exception as error:
                outcomes = [error] * len(batch)
            self._settle_batch(outcomes)
        elif queued and type(queued[0].request) is _Flush:
            if not self._leases:  # A manager would take the jobs back.
                self._driver.disconnect()
            queued.popleft().settle(None)

    def _settle_batch(self, outcomes: list[Any]) -> None:
        """Requests that are to be sent again return to the front of the queue."""
        repeats = []
        is_retrying = False
        for pending, outcome in zip(self._batch, outcomes, strict=True):
            if outcome is POSTPONED:
                repeats.append(pending)
            elif not isinstance(outcome, Exception):
                self._has_succeeded = True
                if events := self._leases.record_result(pending.request, outcome):
                    self.deliver(Feed("work", pending.request.queue), events)
                pending.settle(outcome)
            elif not isinstance(outcome, ConnectionLost) or not self._may_retry(outcome):
                pending.settle(outcome)
            elif _prepare_repeat(pending, outcome):
                repeats.append(pending)
                is_retrying = True
        if not is_retrying:
            self._failed_at = None
        if repeats:
            self._queued.extendleft(reversed(repeats))
        self._batch = []

    def _may_retry(self, error: ConnectionLost) -> bool:
        """A server that has answered before gets time to restart."""
        if self._failed_at is None:
            self._failed_at = monotonic()
        seconds = error.retry_seconds or (RECONNECT_SECONDS if self._has_succeeded else 0)
        return monotonic() < self._failed_at + seconds


def _prepare_repeat(pending: PendingRequest, error: ConnectionLost) -> bool:
    """Rejects `pending`, and returns False, if it is unsafe to send again."""
    repeat = pending.request.get_repeat() if error.was_sent else pending.request
    if repeat is None:
        pending.settle(error)
    else:
        pending.request = repeat
    return repeat is not None


_stores: weakref.WeakSet[ThreadedStore] = weakref.WeakSet()
_fork_callbacks: list[Callable[[bool], object]] = []


def _prepare_fork() -> None:
    _fork_callbacks.extend([store._driver.prepare_fork() for store in list(_stores)])


def _finish_fork(is_child: bool) -> None:
    while _fork_callbacks:
        _fork_callbacks.pop()(is_child)
    if is_child:
        for store in list(_stores):
            store._reset()


with suppress(AttributeError):  # Windows has no fork.
    os.register_at_fork(
        before=_prepare_fork,
        after_in_parent=lambda: _finish_fork(is_child=False),
        after_in_child=lambda: _finish_fork(is_child=True),
    )
