"""Follows a queue's events, for `job.wait()` and `queue.on`. The stored record decides every outcome."""

import os
import threading
import weakref
from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from itertools import islice
from typing import Any, Self

from anyworker.errors import Cancelled, Closed, JobFailed, Unauthorized
from anyworker.promise.dispatch import get_current_dispatcher
from anyworker.promise.executors import internal_executor
from anyworker.promise.progress import Progress
from anyworker.promise.promise import (
    Promise,
    Resolver,
    add_consumer,
    add_listener,
    get_progress,
    get_rejection,
    has_progress_observers,
    read_outcome,
    shield,
)
from anyworker.queue.client import MAX_READ_COUNT, PUBLIC_PARTS, QueueClient
from anyworker.queue.job import Job, decode_progress, get_job_progress
from anyworker.stores import codec
from anyworker.stores.records import GAP, UNAUTHORIZED, Event, Feed, JobRecord, Part

FINISHING_EVENTS = frozenset({"completed", "failed", "cancelled"})

Waiters = dict[str, set[Resolver[Any]]]  # By encoded id.
Reading = Promise[list[JobRecord | None]]


class Subscription:
    def __init__(
        self, event: str, job_type: str | None, fn: Callable[[Job], object], on_close: Callable[[Any], object]
    ) -> None:
        self.event = event
        self._job_type = job_type
        self._fn = fn
        self._on_close = on_close
        self._is_closed = False
        self._dispatcher = get_current_dispatcher()

    def close(self) -> None:
        self._is_closed = True
        self._on_close(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _matches(self, event: Event) -> bool:
        return event.name == self.event and self._job_type in (None, event.type)

    def _notify(self, job: Job) -> None:
        self._dispatcher.post(self, lambda: self._is_closed or Promise.resolve(self._fn(job)))


class Watcher:
    def __init__(self, client: QueueClient) -> None:
        self.client = client
        self._lock = threading.RLock()
        self._subscriptions: dict[Subscription, None] = {}
        self._waiters: Waiters = {}
        self._stale_ids: dict[str, None] = {}  # The awaited jobs that have to be read.
        self._is_reading = False
        self._listening: Promise[None] | None = None
        _watchers.add(self)

    def reset_after_fork(self) -> None:
        self._lock = threading.RLock()
        self._is_reading = False  # The reply goes to the parent.

    def wait(self, job_id: str) -> Promise[Any]:
        self.client.require_open()
        encoded_id = codec.encode_name("id", job_id)
        resolver: Resolver[Any] = Resolver()
        with self._lock:
            self._waiters.setdefault(encoded_id, set()).add(resolver)
            listening = self._listen()
        add_listener(resolver.promise, self._defer(self._remove_waiter, encoded_id, resolver))
        add_consumer(listening, self._defer(self._refresh, [encoded_id]))
        return resolver.promise

    def subscribe(
        self, event: str, job_type: str | None, fn: Callable[[Job], object]
    ) -> Promise[Subscription]:
        subscription = Subscription(event, job_type, fn, self._unsubscribe)
        with self._lock:
            self._subscriptions[subscription] = None
            subscribed = self._listen().then(lambda _: subscription)
        add_listener(
            subscribed, self._defer(lambda: subscription.close() if get_rejection(subscribed) else None)
        )
        return subscribed

    def close(self) -> None:
        for subscription in self._subscriptions.copy():
            subscription.close()
        self._reject_all(Closed("The queue was closed. The job is still in its store."))
        self.client.store.unlisten(self._handle_events)

    def _defer(self, function: Callable[..., object], *arguments: Any) -> Callable[[object], object]:
        """A promise's listener runs under the promise lock, so it must not take `_lock`."""
        return lambda _: internal_executor.post(self, partial(function, *arguments))

    def _listen(self) -> Promise[None]:
        store = self.client.store
        if (
            not self._listening
            or get_rejection(self._listening)
            or self._handle_events not in store.listeners
        ):
            self._listening = store.listen(Feed("jobs", self.client.encoded_name), self._handle_events)
            shield(self._listening)  # It is shared between callers.
        return self._listening

    def _unsubscribe(self, subscription: Subscription) -> None:
        with self._lock:
            self._subscriptions.pop(subscription, None)
            self._unlisten_if_unused()

    def _remove_waiter(self, encoded_id: str, resolver: Resolver[Any]) -> None:
        with self._lock:
            self._waiters[encoded_id].discard(resolver)
            if not self._waiters[encoded_id]:
                del self._waiters[encoded_id]
            self._unlisten_if_unused()

    def _unlisten_if_unused(self) -> None:
        if not self._waiters and not self._subscriptions:
            self.client.store.unlisten(self._handle_events)

    def _get_waiters(self, encoded_id: str) -> set[Resolver[Any]]:
        return self._waiters.get(encoded_id, set()).copy()

    def _reject_all(self, error: Exception) -> None:
        for encoded_id in self._waiters.copy():
            for resolver in self._get_waiters(encoded_id):
                resolver.reject(error)

    def poll(self) -> None:
        self._refresh(list(self._waiters.copy()))

    def _handle_events(self, events: Sequence[Event]) -> None:
        if not events or events[0].name == GAP:
            self.poll()
        elif events[0].name == UNAUTHORIZED:
            self._reject_all(Unauthorized(events[0].detail))
        awaited = [event for event in events if event.id in self._waiters]
        for event in awaited:
            if event.name == "progress" and event.detail:
                self._report_progress(event.id, decode_progress(event.detail))
        if stale_ids := [event.id for event in awaited if self._needs_record(event)]:
            self._refresh(stale_ids)
        subscriptions = self._subscriptions.copy()
        if subscriptions and (matched := [e for e in events if any(s._matches(e) for s in subscriptions)]):
            reading = self.client.read_jobs(list({event.id for event in matched}), PUBLIC_PARTS)
            add_consumer(reading, self._defer(self._notify_subscriptions, matched, reading))

    def _needs_record(self, event: Event) -> bool:
        if event.name == "progress" and not event.detail:  # The job has children, and may have many.
            return any(has_progress_observers(each.promise) for each in self._get_waiters(event.id))
        return event.name in FINISHING_EVENTS

    def _notify_subscriptions(self, events: list[Event], reading: Reading) -> None:
        if get_rejection(reading) is not None:
            return
        records = {record.id: record for record in read_outcome(reading) if record}
        for event in events:
            if record := records.get(event.id):
                if event.name == "progress" and event.detail:  # The record may have a later report.
                    record = record._replace(progress=event.detail)
                job = Job.from_record(record, self)
                for subscription in self._subscriptions.copy():
                    if subscription._matches(event):
                        subscription._notify(copy(job))

    def _refresh(self, encoded_ids: Sequence[str] = ()) -> None:
        """Reads the jobs without their data. One read is in flight at a time, so that reads are batched."""
        with self._lock:
            self._stale_ids.update(dict.fromkeys(encoded_ids))
            if self._is_reading or not self._stale_ids:
                return
            self._is_reading = True
            batch = list(islice(self._stale_ids, MAX_READ_COUNT))
            for encoded_id in batch:
                del self._stale_ids[encoded_id]
        self._read(batch, ["result"], self._handle_summaries)

    def _read(
        self, encoded_ids: list[str], parts: list[Part], handle: Callable[[Waiters, Reading], object]
    ) -> None:
        """A wait that starts later must not get these records, as the job may have been retried by then."""
        waiters = {encoded_id: self._get_waiters(encoded_id) for encoded_id in encoded_ids}
        reading = self.client.read_jobs(encoded_ids, parts)
        add_consumer(reading, self._defer(handle, waiters, reading))

    def _handle_summaries(self, waiters: Waiters, reading: Reading) -> None:
        """After a failed read, the next poll tries again."""
        self._is_reading = False
        self._refresh()
        if failed_ids := self._settle_all(waiters, reading, has_errors=False):
            self._read(failed_ids, ["result", "errors"], self._settle_all)

    def _settle_all(self, waiters: Waiters, reading: Reading, has_errors: bool = True) -> list[str]:
        """Returns the ids of the failed jobs whose errors have yet to be read."""
        if (error := get_rejection(reading)) is not None:
            if isinstance(error, Unauthorized):
                self._reject_all(error)
            return []
        failed_ids = []
        for (encoded_id, resolvers), record in zip(waiters.items(), read_outcome(reading), strict=True):
            if record:
                self._report_progress(encoded_id, get_job_progress(record))
            if record and record.state == "failed" and not has_errors:
                failed_ids.append(encoded_id)
            elif record is None or record.state in FINISHING_EVENTS:
                for resolver in resolvers:
                    _settle_waiter(resolver, encoded_id, record, self)
        return failed_ids

    def _report_progress(self, encoded_id: str, progress: Progress | None) -> None:
        for resolver in self._get_waiters(encoded_id):
            if progress and progress != get_progress(resolver.promise):
                resolver.report_progress(progress)


def _settle_waiter(
    resolver: Resolver[Any], encoded_id: str, record: JobRecord | None, watcher: Watcher
) -> None:
    if record is None:
        resolver.reject(Cancelled(f"Job {codec.decode_name(encoded_id)!r} has been removed from its store"))
        return
    job = Job.from_record(record._replace(errors=()) if record.state == "completed" else record, watcher)
    if job.state == "cancelled":
        resolver.reject(Cancelled(f"Job {job.id!r} was cancelled"))
    elif job.state == "completed" and not job.errors:  # Otherwise its result is damaged.
        resolver.fulfill(job.value)
    else:
        failure = JobFailed(f"Job {job.id!r} of type {job.type!r} failed. {''.join(job.errors[-1:])}")
        failure.errors = job.errors
        resolver.reject(failure)


def _reset_watchers() -> None:
    for watcher in list(_watchers):
        watcher.reset_after_fork()


_watchers: weakref.WeakSet[Watcher] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_watchers)
