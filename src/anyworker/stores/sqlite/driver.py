"""Jobs in a SQLite file. Requests that wait together share one synced commit."""

from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic
from typing import Any

from anyworker.errors import StoreError, StoreUnavailable
from anyworker.stores.driver import POSTPONED
from anyworker.stores.records import BUS_FEED, Event, Feed, split_by_feed
from anyworker.stores.requests import (
    AddJobs,
    CancelJob,
    GetJobs,
    ListJobs,
    PruneJobs,
    Publish,
    PurgeJobs,
    RemoveJob,
    RenewLeases,
    Request,
    SendSignal,
    SettleAndClaim,
    SyncHistory,
    UpdateJob,
)
from anyworker.stores.sqlite.database import Database
from anyworker.stores.sqlite.endpoints import create_id
from anyworker.stores.sqlite.operations import execute_requests, is_read_only
from anyworker.stores.sqlite.publisher import Publisher
from anyworker.stores.sqlite.subscriber import SocketSubscriber
from anyworker.stores.store import Store

# `try_run` takes requests up to this size, in which each job counts as JOB_BYTES more than its texts.
MAX_SMALL_BYTES = 2**17
JOB_BYTES = 2**9
CLOSE_TIMEOUT_SECONDS = 1.0


class SqliteDriver:
    def __init__(self, path: str) -> None:
        # Its listeners are called directly, so that a message never reaches one that was added afterwards.
        self.local_store: Store | None = None
        self._database = Database(path)
        self._owner_id = create_id()
        self._publisher = Publisher(self._database.path)
        self._subscriber: SocketSubscriber | None = None
        self._unflushed_results: list[Any] | None = None  # Of a `try_run` whose events are not all sent.

    def run(self, requests: list[Request[Any]]) -> list[Any]:
        results, self._unflushed_results = self._unflushed_results, None
        results = results or self._execute(requests)
        self._publisher.flush()
        return results

    def try_run(self, requests: list[Request[Any]], timeout: float) -> list[Any] | None:
        if not self._database.is_ready or sum(map(_estimate_size, requests)) > MAX_SMALL_BYTES:
            return None
        results: list[Any] = []
        if stored := [request for request in requests if type(request) is not Publish]:
            function = partial(execute_requests, requests=stored)
            outcome = self._database.try_transaction(function, all(map(is_read_only, stored)), timeout)
            if outcome is None:
                return None
            results, events_by_queue = outcome
            self._send_job_events(events_by_queue)
        if len(stored) < len(requests):
            results = self._send_messages(requests, results)
        if self._publisher.backlog:
            self._unflushed_results = results
            return None
        return results

    def create_subscriber(self) -> SocketSubscriber:
        self._database.open()
        try:
            self._subscriber = SocketSubscriber(self._database.path, self._owner_id)
        except OSError as error:
            raise StoreError(f"{self._database.path}: cannot receive events: {error}") from error
        return self._subscriber

    def wake_subscriber(self) -> None:
        if self._subscriber:
            self._subscriber.wake()

    def disconnect(self) -> None:
        self._unflushed_results = None
        self._publisher.close()
        with self._database.lock:
            self._database.close()
        if self._subscriber and self.local_store:
            # An unused subscriber removes its files first, as the caller may delete their directory next.
            deadline = monotonic() + CLOSE_TIMEOUT_SECONDS
            while not self.local_store.listeners and monotonic() < deadline:
                self._subscriber.wake()
                if self._subscriber.closed.wait(0.005):
                    break

    def prepare_fork(self) -> Callable[[bool], object]:
        self._database.lock.acquire()
        self._database.close()
        return self._finish_fork

    def _finish_fork(self, is_child: bool) -> None:
        self._database.lock.release()
        if is_child:
            self._owner_id = create_id()
            self._publisher.close_sockets()
            if self._subscriber:
                self._subscriber.close_sockets()
            self._subscriber = self._unflushed_results = None

    def _execute(self, requests: list[Request[Any]]) -> list[Any]:
        try:
            if not self._database.prepare():
                return [POSTPONED] * len(requests)
        except StoreError as error:
            return [error] * len(requests)
        stored = [request for request in requests if type(request) is not Publish]
        results = self._commit(stored) if stored else []
        return self._send_messages(requests, results) if len(stored) < len(requests) else results

    def _commit(self, requests: list[Request[Any]]) -> list[Any]:
        try:
            results, events_by_queue = self._database.run_transaction(
                partial(execute_requests, requests=requests), all(map(is_read_only, requests))
            )
        except StoreError as error:
            if len(requests) == 1 or isinstance(error, StoreUnavailable):
                return [error] * len(requests)
            middle = len(requests) // 2  # A request that is too large for the disk fails alone.
            return self._commit(requests[:middle]) + self._commit(requests[middle:])
        self._send_job_events(events_by_queue)
        return results

    def _send_job_events(self, events_by_queue: dict[str, list[Event]]) -> None:
        has_local_listeners = self.local_store and self.local_store.listeners
        if not events_by_queue or not (has_local_listeners or self._publisher.has_endpoints()):
            return
        for queue, events in events_by_queue.items():
            for feed, feed_events in split_by_feed(queue, events):
                self._send(feed, feed_events)

    def _send_messages(self, requests: list[Request[Any]], stored_results: list[Any]) -> list[Any]:
        """Returns the results of all `requests`, given those of the ones that are not `Publish`."""
        error = self._send(BUS_FEED, [request.message for request in requests if type(request) is Publish])
        remaining = iter(stored_results)
        return [error if type(request) is Publish else next(remaining) for request in requests]

    def _send(self, feed: Feed, events: Sequence[Event]) -> StoreError | None:
        if self.local_store and self.local_store.listeners:
            self.local_store.deliver(feed, events)
        try:
            self._publisher.send(feed, events, self._owner_id if self.local_store else None)
        except OSError as error:
            return StoreError(f"Cannot reach the subscribers of {self._database.path}: {error}")
        return None


def _estimate_jobs(data_by_id: dict[str, str]) -> int:
    return JOB_BYTES * len(data_by_id) + sum(map(len, data_by_id.values()))


def _estimate_size(request: Request[Any]) -> int:
    match request:
        case AddJobs():
            return _estimate_jobs(request.data_by_id)
        case SettleAndClaim():
            size = sum(
                JOB_BYTES + len(each.result or "") + len(each.error or "") for each in request.settlements
            )
            return size + JOB_BYTES * (request.claim.limit if request.claim else 0)
        case Publish():
            return len(request.message.detail or "")
        case UpdateJob():
            return len(request.progress or "")
        case SyncHistory():
            return len(request.step or "") + sum(_estimate_jobs(each.data_by_id) for each in request.children)
        case SendSignal():
            return len(request.text)
        case GetJobs():
            return JOB_BYTES * len(request.ids)
        case ListJobs():
            return JOB_BYTES * request.limit
        case RenewLeases():
            return JOB_BYTES * len(request.leases)
        case PurgeJobs() | PruneJobs() | CancelJob() | RemoveJob():  # The last two may have many descendants.
            return MAX_SMALL_BYTES + 1
    return JOB_BYTES
