"""The connection that receives events. Behind a pooler that drops notifications, listeners poll instead."""

import os
import selectors
import weakref
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from time import monotonic, sleep

import psycopg
from psycopg.pq import ExecStatus

from anyworker.promise.executors import log_warning
from anyworker.stores.messages import decode_events
from anyworker.stores.postgres.notifications import MessageDecoder, get_channel
from anyworker.stores.postgres.server import Server
from anyworker.stores.records import RELEASED, Event, Feed
from anyworker.stores.store import RequestRefused

RECEIVE_SECONDS = 0.1
PING_INTERVAL_SECONDS = 2.0
REPLY_TIMEOUT_SECONDS = 5.0
PID_PROBE_COUNT = 3
NOTIFY_PROBE_SECONDS = 0.5
POOLED_POLL_SECONDS = 0.25

POOLER_ADVICE = (
    "LISTEN does not work through a connection pooler in transaction mode. "
    "Add listen_host= and listen_port= to the URL, with the address of PostgreSQL itself"
)

# Those behind a pooler in transaction mode, so that each is probed and logged once.
_pooled_servers: weakref.WeakSet[Server] = weakref.WeakSet()


class _Session:
    """It uses libpq directly, because psycopg's `execute` has no timeout for a silent network."""

    def __init__(self, server: Server) -> None:
        self._connection = server.connect(for_listening=True)
        self._pgconn = self._connection.pgconn
        self._selector = getattr(selectors, "PollSelector", selectors.SelectSelector)()
        self._selector.register(self._pgconn.socket, selectors.EVENT_READ)
        self.reported_pid = self._pgconn.backend_pid  # A pooler reports a random number.
        self.read_at = monotonic()

    def execute(self, statements: str) -> bytes | None:
        """Returns the first value of the last result."""
        self._pgconn.send_query(statements.encode())
        self._pgconn.flush()
        results = []
        while True:
            while self._pgconn.is_busy():
                if not self.read(REPLY_TIMEOUT_SECONDS):
                    raise psycopg.OperationalError(f"no reply within {REPLY_TIMEOUT_SECONDS:g} seconds")
            if (result := self._pgconn.get_result()) is None:
                break
            if result.status == ExecStatus.FATAL_ERROR:
                raise psycopg.errors.error_from_result(result)
            results.append(result)
        return results[-1].get_value(0, 0) if results[-1].ntuples else None

    def query_backend_pid(self) -> int:
        return int(self.execute("SELECT pg_backend_pid()") or 0)

    def read(self, timeout: float) -> bool:
        """Returns whether the server has sent anything."""
        # The second call is for a process that was suspended during the first.
        if not self._selector.select(timeout) and not self._selector.select(0):
            return False
        self._pgconn.consume_input()
        self.read_at = monotonic()
        return True

    def take_notifications(self) -> list[psycopg.pq.PGnotify]:
        return list(iter(self._pgconn.notifies, None))

    def close(self) -> None:
        self._selector.close()
        self._connection.close()


def _can_listen(server: Server, session: _Session) -> bool:
    """Whether `session` keeps one server connection, and so receives notifications while it is idle."""
    if (pid := session.query_backend_pid()) == session.reported_pid:
        return True
    with closing(_Session(server)) as other:
        # This nearly always detects transaction mode, with no LISTEN that would stay on a pooled connection.
        for _ in range(PID_PROBE_COUNT):
            if session.query_backend_pid() != pid or other.query_backend_pid() == pid:
                return False
        channel = f"anyworker_probe_{os.urandom(8).hex()}"
        session.execute(f"LISTEN {channel}")
        other.execute(f"NOTIFY {channel}")
    session.read(NOTIFY_PROBE_SECONDS)
    session.execute(f"UNLISTEN {channel}")  # On a slow network, the notification precedes this reply.
    return any(each.relname == channel.encode() for each in session.take_notifications())


class PostgresSubscriber:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._feeds: dict[bytes, Feed] = {}  # By channel.
        self._decoder = MessageDecoder()
        self._poll_at = 0.0
        self._session: _Session | None = None  # None behind a pooler in transaction mode.
        if server not in _pooled_servers:
            with self._convert_errors():
                self._connect()

    def subscribe(self, feed: Feed) -> None:
        channel = get_channel(self._server.schema, feed)
        if self._session:
            with self._convert_errors():
                self._session.execute(f"LISTEN {channel}")
        elif feed.kind == "bus":
            raise RequestRefused(f"{self._server.label}: a Bus cannot subscribe. {POOLER_ADVICE}")
        self._feeds[channel.encode()] = feed

    def unsubscribe(self, feed: Feed) -> None:
        channel = get_channel(self._server.schema, feed)
        self._feeds.pop(channel.encode(), None)
        if self._session:
            with self._convert_errors():
                self._session.execute(f"UNLISTEN {channel}")

    def receive(self) -> list[tuple[Feed | None, Sequence[Event]]]:
        if not self._session:
            return self._wait_for_poll()
        with self._convert_errors():
            notifications = self._read_notifications(self._session)
        received: list[tuple[Feed | None, Sequence[Event]]] = []
        for notification in notifications:
            if feed := self._feeds.get(notification.relname):
                decode = self._decoder.decode_payload if feed.kind == "bus" else decode_events
                if events := decode(notification.extra):
                    received.append((feed, events))
        return received

    def close(self) -> None:
        if self._session:
            self._session.close()

    def _connect(self) -> None:
        session = _Session(self._server)
        try:
            if _can_listen(self._server, session):
                self._session = session
                return
        finally:
            if not self._session:
                session.close()
        _pooled_servers.add(self._server)
        log_warning(f"{self._server.label}: queues poll, and receive no events. {POOLER_ADVICE}")

    def _read_notifications(self, session: _Session) -> list[psycopg.pq.PGnotify]:
        if notifications := session.take_notifications():
            return notifications
        if not session.read(RECEIVE_SECONDS) and monotonic() > session.read_at + PING_INTERVAL_SECONDS:
            session.execute("SELECT 1")
        return session.take_notifications()

    def _wait_for_poll(self) -> list[tuple[Feed | None, Sequence[Event]]]:
        sleep(min(RECEIVE_SECONDS, max(0, self._poll_at - monotonic())))
        if monotonic() < self._poll_at:
            return []
        self._poll_at = monotonic() + POOLED_POLL_SECONDS
        # A wait polls on an empty list, but a consumer claims only on an event.
        return [(feed, [Event(RELEASED)] if feed.kind == "work" else []) for feed in self._feeds.values()]

    @contextmanager
    def _convert_errors(self) -> Iterator[None]:
        try:
            yield
        except (psycopg.Error, OSError) as error:
            raise self._server.convert_error(error) from None
