"""The thread that receives a driver's events, for as long as its store has listeners."""

import threading
from time import monotonic, sleep

from anyworker.errors import StoreError, Unauthorized
from anyworker.promise.promise import Promise, Resolver
from anyworker.stores.driver import Driver, Subscriber
from anyworker.stores.records import GAP, UNAUTHORIZED, Event, Feed
from anyworker.stores.store import POLL_SECONDS, ConnectionLost, RequestRefused, Store

MIN_RECONNECT_SECONDS, MAX_RECONNECT_SECONDS = 0.05, 1.0

Subscriptions = list[tuple[Feed, Resolver[None]]]


class EventThread:
    def __init__(self, store: Store, driver: Driver) -> None:
        self._store, self._driver = store, driver
        self._lock = threading.RLock()
        self._requested: Subscriptions = []
        self._subscribed: set[Feed] = set()
        self._linger_until = 0.0
        self._is_running = False

    def subscribe(self, feed: Feed) -> Promise[None]:
        resolver: Resolver[None] = Resolver()
        with self._lock:
            self._linger_until = monotonic() + POLL_SECONDS  # So that successive waits share a connection.
            if feed in self._subscribed:
                return Promise.resolve(None)
            self._requested.append((feed, resolver))
            if not self._is_running:
                threading.Thread(target=self._run, name="anyworker-events", daemon=True).start()
                self._is_running = True
        return resolver.promise

    def stop_lingering(self) -> None:
        self._linger_until = 0

    def _should_run(self) -> bool:
        with self._lock:
            self._is_running = bool(self._store.listeners or self._requested) or (
                monotonic() < self._linger_until
            )
            if not self._is_running:
                self._subscribed.clear()
            return self._is_running

    def _run(self) -> None:
        deliver = self._store.deliver
        subscriber: Subscriber | None = None
        poll_at = reconnect_seconds = failed_at = 0.0
        while self._should_run():
            with self._lock:
                requested, self._requested = self._requested, []
            try:
                if requested or subscriber is None or monotonic() >= poll_at:
                    subscriber = subscriber or self._driver.create_subscriber()
                    self._update_subscriptions(subscriber, requested)
                if reconnect_seconds:
                    poll_at = reconnect_seconds = 0
                    deliver(None, [Event(GAP)])
                for _, resolver in requested:
                    resolver.fulfill(None)
                if monotonic() >= poll_at:
                    poll_at = monotonic() + POLL_SECONDS
                    deliver(None, [])
                for feed, events in subscriber.receive():
                    deliver(feed, events)
            except StoreError as error:
                failed_at = failed_at if reconnect_seconds else monotonic()
                self._handle_failure(error, requested, failed_at)
                if subscriber:
                    subscriber.close()
                subscriber = None
                reconnect_seconds = min(
                    reconnect_seconds * 1.5 or MIN_RECONNECT_SECONDS, MAX_RECONNECT_SECONDS
                )
                sleep(reconnect_seconds)
        if subscriber:
            subscriber.close()

    def _handle_failure(self, error: StoreError, requested: Subscriptions, failed_at: float) -> None:
        self._subscribed.clear()
        if isinstance(error, ConnectionLost) and monotonic() < failed_at + error.retry_seconds:
            with self._lock:
                self._requested += requested
            return
        for _, resolver in requested:
            resolver.reject(error)
        if isinstance(error, Unauthorized):
            self._store.deliver(None, [Event(UNAUTHORIZED, detail=str(error))])

    def _update_subscriptions(self, subscriber: Subscriber, requested: Subscriptions) -> None:
        with self._lock:
            feeds = set(self._store.listeners.copy().values())
            unused = self._subscribed - feeds
            self._subscribed -= unused
        for feed in unused:
            subscriber.unsubscribe(feed)
        for feed in feeds - self._subscribed:
            try:
                subscriber.subscribe(feed)
                self._subscribed.add(feed)
            except RequestRefused as refusal:
                for requested_feed, resolver in requested:
                    if requested_feed == feed:
                        resolver.reject(refusal)
