"""A connection whose statements can be suspended, so that a caller's thread can hand one over unfinished.

It uses libpq directly: psycopg's `execute` has no timeout, and costs as much as a request.
"""

import os
import select
from collections.abc import Generator, Sequence
from contextlib import suppress
from typing import TypeVar

import psycopg
from psycopg.pq import ExecStatus

from anyworker.stores.postgres.server import Server

T = TypeVar("T")

# It yields whenever it must wait for the socket: True if it has data to write, and False to read only.
Steps = Generator[bool, None, T]

_inherited_connections: list["Connection"] = []


class Connection:
    def __init__(self, server: Server) -> None:
        self._connection = server.connect()
        self._pgconn = self._connection.pgconn
        self._socket = self._pgconn.socket

    def close(self) -> None:
        self._connection.close()

    def abandon(self) -> None:
        """For a forked child. To close or collect the object could end the parent's session."""
        _inherited_connections.append(self)
        with suppress(OSError, psycopg.Error):
            os.close(self._pgconn.socket)

    def wait(self, is_writing: bool, timeout: float) -> bool:
        """Returns whether the socket became ready."""
        if not hasattr(select, "poll"):  # On Windows. Elsewhere, `select` fails for a high descriptor.
            return any(select.select([self._socket], [self._socket] * is_writing, [self._socket], timeout))
        poller = select.poll()
        poller.register(self._socket, select.POLLIN | select.POLLOUT * is_writing)
        return bool(poller.poll(timeout * 1000))

    def execute(self, statement: bytes, parameters: Sequence[bytes] = ()) -> Steps[bytes]:
        """Returns the first value of the last result. Without parameters, there may be several statements."""
        pgconn = self._pgconn
        if parameters:
            pgconn.send_query_params(statement, parameters)
        else:
            pgconn.send_query(statement)
        while pgconn.flush():
            yield True
            pgconn.consume_input()
        value, error = b"", None
        while True:
            while pgconn.is_busy():
                yield False
                pgconn.consume_input()
            if (result := pgconn.get_result()) is None:
                break
            if result.status == ExecStatus.FATAL_ERROR:
                error = error or psycopg.errors.error_from_result(result)
            elif result.ntuples:
                value = bytes(result.get_value(0, 0) or b"")
        if error:
            raise error
        return value
