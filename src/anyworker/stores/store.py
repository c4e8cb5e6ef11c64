"""`Store`: submits requests to a database, renews leases, and delivers events."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, overload

from anyworker.errors import StoreError, StoreUnavailable, Unauthorized
from anyworker.promise.executors import log
from anyworker.promise.promise import Promise, Resolver
from anyworker.stores.records import BUS_FEED, Event, Feed, Lease, split_by_feed
from anyworker.stores.requests import Request

T = TypeVar("T")
U = TypeVar("U")

POLL_SECONDS = 2.0

# It runs on any thread, so it must not block. An empty list means that events may have been lost unnoticed,
# so the listener should poll. Where that can happen, it arrives at least every POLL_SECONDS.
Listener = Callable[[Sequence[Event]], object]


class ConnectionLost(StoreUnavailable):
    """The server may be restarting, so the request may succeed in a moment.

    `retry_seconds` is how long to keep trying, if the driver expects a recovery, as by a failover.
    """

    def __init__(self, message: str, was_sent: bool = False, retry_seconds: float = 0) -> None:
        super().__init__(message)
        self.was_sent, self.retry_seconds = was_sent, retry_seconds


class RequestRefused(StoreError):
    """A manager will not execute the request, however often it is sent. `status` is as in HTTP."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


class AccessDenied(RequestRefused, Unauthorized):
    """`status` is 401 or 403."""


def create_status_error(message: str, status: int) -> StoreError:
    """`status` is as in HTTP."""
    if status in (401, 403):
        return AccessDenied(message, status)
    if status in (400, 413):
        return RequestRefused(message, status)
    return StoreUnavailable(message) if status in (429, 503) else StoreError(message)


class PendingRequest(Resolver[Any]):
    """It may take effect at any moment, so it cannot be cancelled."""

    __slots__ = ("_convert", "_store", "request")

    def __init__(self, store: "Store", request: Request[Any], convert: Callable[[Any], Any] | None) -> None:
        Resolver.__init__(self)
        self.request = request
        self._store = store
        self._convert = convert

    def try_cancel(self) -> bool:
        return False

    def wait_directly(self, timeout: float) -> bool:
        return self._store.run_on_caller_thread(self, timeout)

    def settle(self, outcome: Any) -> None:
        """`outcome` is the request's result, or an exception."""
        if isinstance(outcome, Exception):
            self.reject(outcome)
            return
        try:
            value = self._convert(outcome) if self._convert else outcome
        except Exception as error:
            self.reject(error)
        else:
            (self.resolve if isinstance(value, Promise) else self.fulfill)(value)


class Store(ABC):
    """It renews each claimed lease away from the caller's event loop, until that is settled or lost.

    Renewals that are due precede any claim, so that a consumer does not expire its own leases after a stall.
    """

    is_remote = False

    def __init__(self, label: str) -> None:
        self.label = label  # The URL, without a password.
        self.listeners: dict[Listener, Feed] = {}

    @overload
    def submit(self, request: Request[T]) -> Promise[T]: ...
    @overload
    def submit(self, request: Request[T], convert: Callable[[T], U | Promise[U]]) -> Promise[U]: ...
    def submit(self, request: Request[Any], convert: Callable[[Any], Any] | None = None) -> Promise[Any]:
        """Rejects with `StoreError`. `convert` maps the result, on any thread, and must not block."""
        pending = PendingRequest(self, request, convert)
        self._send(pending)
        return pending.promise

    def run_on_caller_thread(self, pending: PendingRequest, timeout: float) -> bool:
        """Try to settle `pending` within about `timeout` seconds, without a thread switch."""
        return False

    def listen(self, feed: Feed, listener: Listener) -> Promise[None]:
        """Resolves once the feed's events are being received."""
        if feed.kind == "bus" and not self.is_remote:
            feed = BUS_FEED
        self.listeners[listener] = feed
        return self._subscribe(feed)

    def unlisten(self, listener: Listener) -> None:
        self.listeners.pop(listener, None)

    def deliver(self, feed: Feed | None, events: Sequence[Event]) -> None:
        """Call this object's listeners of `feed`, or with None, all of them."""
        for listener, subscribed_feed in self.listeners.copy().items():
            if feed is None or feed == subscribed_feed:
                try:
                    listener(events)
                except Exception:
                    log.exception("Exception in a store's listener")

    def deliver_to_queue(self, queue: str, events: Sequence[Event]) -> None:
        """Deliver to both feeds of `queue`."""
        if self.listeners:
            for feed, feed_events in split_by_feed(queue, events):
                self.deliver(feed, feed_events)

    @abstractmethod
    def stop_renewing(self, queue: str, leases: Sequence[Lease]) -> None: ...

    @abstractmethod
    def flush(self) -> Promise[None]:
        """Resolves once earlier requests are done. Idle connections close, and reopen when needed."""

    @abstractmethod
    def _send(self, pending: PendingRequest) -> None: ...

    @abstractmethod
    def _subscribe(self, feed: Feed) -> Promise[None]: ...
