"""Waits until a primary's replicas have a connection's writes, so that a failover cannot lose them.

Any replica may be promoted, so all must acknowledge. A promoted replica looks to its old primary like one
that has crashed, so whenever a replica is missing, the topology must confirm that the primary still is one.
"""

import re
from collections.abc import Callable
from math import inf
from time import monotonic

from anyworker.errors import StoreError, Unauthorized
from anyworker.stores.redis.connection import Connection, ReplyError
from anyworker.stores.redis.scripts import pack_command
from anyworker.stores.redis.server import Server, describe_error, is_denial

WAIT_MS = 250
MAX_LAG_SECONDS = 2  # A healthy replica reports every second.

_INFO_COMMAND = pack_command("INFO", "replication")
_find_replicas = re.compile(rb"slave\d+:(ip=[^,]*,port=\d+),state=online,offset=\d+,lag=(\d+)").findall
_is_final = re.compile(r"unknown command|not allowed|not supported").search


def _parse_replicas(info: bytes) -> set[bytes]:
    """Omits silent replicas, unless all are silent: then the primary may be the one that is cut off."""
    lags = dict(_find_replicas(info))
    return {replica for replica, lag in lags.items() if int(lag) <= MAX_LAG_SECONDS} or set(lags)


class ReplicationBarrier:
    def __init__(self, server: Server, is_primary: Callable[[], bool], max_idle_seconds: float) -> None:
        self._server, self._is_primary, self._max_idle_seconds = server, is_primary, max_idle_seconds
        self._replicas: set[bytes] = set()
        self._checked_at = -inf

    def wait(self, connection: Connection) -> None:
        """After an error, the writes may or may not last, and `connection` must be closed."""
        deadline = monotonic() + self._server.timeout
        while True:
            acknowledged_count, replicas = self._read_state(connection)
            now = monotonic()
            is_in_doubt = (
                acknowledged_count < len(self._replicas)
                or not self._replicas <= replicas
                or now - self._checked_at > self._max_idle_seconds
            )
            if is_in_doubt and not self._is_primary():
                raise ConnectionError("A failover has replaced this primary")
            self._replicas, self._checked_at = replicas, now
            if acknowledged_count >= len(replicas):
                return
            if now > deadline:
                raise ConnectionError(f"Only {acknowledged_count} of {len(replicas)} replicas have the write")

    def _read_state(self, connection: Connection) -> tuple[int, set[bytes]]:
        connection.write(pack_command("WAIT", str(len(self._replicas)), str(WAIT_MS)) + _INFO_COMMAND)
        try:
            acknowledged_count, info = connection.read(), connection.read()
        except ReplyError as error:
            text = describe_error(error)
            if not is_denial(text) and not _is_final(text):  # As when the server has become a replica.
                raise ConnectionError(text) from None
            raise (Unauthorized if is_denial(text) else StoreError)(
                f"{self._server.label}: waiting for replicas needs WAIT and INFO: {text}. "
                "To do without, put wait_for_replicas=false in the URL's query."
            ) from None
        if b"role:master" not in info:
            raise ConnectionError("This server has become a replica")
        return acknowledged_count, _parse_replicas(info)
