"""The connection that receives events. It pings the server, so that it notices a silent network."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from time import monotonic

from anyworker.errors import StoreError
from anyworker.stores.messages import decode_events
from anyworker.stores.records import Event, Feed
from anyworker.stores.redis.connection import CONNECTION_ERRORS, ReplyError
from anyworker.stores.redis.scripts import BUS_NAME, get_channel, pack_command
from anyworker.stores.redis.server import Server
from anyworker.stores.store import AccessDenied

RECEIVE_SECONDS = 0.1
PING_INTERVAL_SECONDS = 2.0
REPLY_TIMEOUT_SECONDS = 5.0


def _get_feed_channel(database: int, feed: Feed) -> str:
    name = {"jobs": feed.name, "work": f"{feed.name} work", "bus": BUS_NAME}[feed.kind]
    return get_channel(database, name)


class RedisSubscriber:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._connection = server.create_connection(max_timeout=REPLY_TIMEOUT_SECONDS)
        self._feeds: dict[bytes, Feed] = {}  # By channel.
        self._received: list[tuple[Feed | None, Sequence[Event]]] = []
        self._read_at = monotonic()
        self._pinged_at: float | None = None
        self._has_checked_server = False

    def subscribe(self, feed: Feed) -> None:
        channel = _get_feed_channel(self._server.database, feed)
        with self._convert_errors():
            self._check_server()
            self._connection.write(pack_command("SUBSCRIBE", channel))
            try:
                while self._read_reply() != b"subscribe":
                    pass
            except ReplyError as error:
                if str(error).startswith("NOPERM"):  # The other feeds go on.
                    raise AccessDenied(f"{self._server.label}: {error}", 403) from None
                raise
        self._feeds[channel.encode()] = feed

    def unsubscribe(self, feed: Feed) -> None:
        channel = _get_feed_channel(self._server.database, feed)
        self._feeds.pop(channel.encode(), None)
        self._connection.write(pack_command("UNSUBSCRIBE", channel))

    def receive(self) -> list[tuple[Feed | None, Sequence[Event]]]:
        if not self._received:
            with self._convert_errors():
                self._check_server()
                self._wait_for_reply()
        received, self._received = self._received, []
        return received

    def close(self) -> None:
        self._connection.close()

    def _check_server(self) -> None:
        """A Sentinel accepts subscriptions too."""
        if not self._has_checked_server:
            with suppress(ReplyError):  # An ACL may forbid INFO.
                self._server.read_info(self._connection)
            self._has_checked_server = True

    def _wait_for_reply(self) -> None:
        started_at = monotonic()  # Before the wait, so that a suspended process does not blame the server.
        if self._pinged_at is None and started_at > self._read_at + PING_INTERVAL_SECONDS:
            self._connection.write(pack_command("PING"))
            self._pinged_at = started_at
        try:
            self._read_reply(RECEIVE_SECONDS)
        except TimeoutError:
            if self._pinged_at is not None and started_at > self._pinged_at + REPLY_TIMEOUT_SECONDS:
                raise

    def _read_reply(self, timeout: float | None = None) -> bytes:
        """Collects the events of a message. Returns the kind of the reply."""
        try:
            reply: bytes | list[bytes] = self._connection.read(timeout)
        except ReplyError as error:
            if "'ping'" not in str(error):  # An ACL may forbid PING, but that reply is a sign of life too.
                raise
            reply = b"PONG"
        self._read_at, self._pinged_at = monotonic(), None
        if isinstance(reply, bytes):  # PONG, while there is no subscription.
            return reply
        kind, *values = reply
        if kind == b"message":
            channel, text = values
            if feed := self._feeds.get(channel):
                self._received.append((feed, decode_events(text)))
        return kind

    @contextmanager
    def _convert_errors(self) -> Iterator[None]:
        try:
            yield
        except CONNECTION_ERRORS as error:
            raise self._convert_error(error) from None

    def _convert_error(self, error: Exception) -> StoreError:
        return self._server.convert_error(error)
