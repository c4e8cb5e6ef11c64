"""Jobs that last as long as the interpreter: SQLite in memory, on the caller's thread."""

import sqlite3
import threading
from collections.abc import Sequence

from anyworker.errors import StoreError
from anyworker.promise.promise import Promise
from anyworker.stores.leases import LeaseTracker
from anyworker.stores.records import BUS_FEED, NEVER, RELEASED, Event, Feed, Lease
from anyworker.stores.requests import Publish
from anyworker.stores.sqlite.operations import execute_requests, read_clock
from anyworker.stores.sqlite.schema import SCHEMA
from anyworker.stores.store import PendingRequest, Store


class MemoryStore(Store):
    def __init__(self, label: str) -> None:
        super().__init__(label)
        self._lock = threading.RLock()
        self._leases = LeaseTracker()
        self._clock_offset_ms = 0
        self._connection = sqlite3.connect(":memory:", check_same_thread=False)
        self._connection.executescript(";".join(SCHEMA))

    def __del__(self) -> None:
        self._connection.close()

    def skip_to_next_delay(self, queue: str, max_ms: float) -> int | None:
        """Advances the clock to the first end of a delay in `queue`, but by no more than `max_ms`.

        Returns by how much, or None if no delay has ended. Leases keep their remaining time.
        """
        with self._lock, self._connection as connection:
            query = "SELECT min(due_at) FROM job INDEXED BY job_delay WHERE queue = ? AND state = 'delayed'"
            (due_at,) = connection.execute(query, (queue,)).fetchone()
            if due_at in (None, NEVER):
                return None
            wait_ms: int = max(0, due_at - read_clock(self._clock_offset_ms))
            skipped_ms = int(min(wait_ms, max_ms))
            connection.execute(
                "UPDATE job INDEXED BY job_lease SET lease_end = lease_end + ? WHERE lease_end IS NOT NULL",
                (skipped_ms,),
            )
            self._clock_offset_ms += skipped_ms
        self.deliver_to_queue(queue, [Event(RELEASED)])  # A consumer's timer runs in real time.
        return skipped_ms if skipped_ms == wait_ms else None

    def stop_renewing(self, queue: str, leases: Sequence[Lease]) -> None:
        self._leases.discard(queue, leases)

    def flush(self) -> Promise[None]:
        return Promise.resolve(None)

    def _subscribe(self, feed: Feed) -> Promise[None]:
        return Promise.resolve(None)

    def _send(self, pending: PendingRequest) -> None:
        """Leases are visible only through this method, so renewing first is as good as renewing on time."""
        if isinstance(pending.request, Publish):
            pending.settle(None)
            self.deliver(BUS_FEED, [pending.request.message])
            return
        try:
            with self._lock, self._connection:
                requests = [*self._leases.take_due_renewals(), pending.request]
                results, events_by_queue = execute_requests(self._connection, requests, self._clock_offset_ms)
                lease_events = list(map(self._leases.record_result, requests, results))
        except sqlite3.Error as error:
            pending.settle(StoreError(f"{self.label}: {error}"))
            return
        pending.settle(results[-1])
        for queue, events in events_by_queue.items():
            self.deliver_to_queue(queue, events)
        for request, events in zip(requests, lease_events, strict=True):
            if events:
                self.deliver(Feed("work", request.queue), events)
