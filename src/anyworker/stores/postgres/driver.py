"""The connection for requests. Those for one queue share a call, and so a round trip and a commit."""

import json
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from time import monotonic
from typing import Any, NamedTuple

import psycopg

from anyworker.errors import StoreError
from anyworker.stores.codec import to_json
from anyworker.stores.postgres import schema
from anyworker.stores.postgres.connection import Connection, Steps
from anyworker.stores.postgres.encoding import decode_result, encode_options, encode_request
from anyworker.stores.postgres.notifications import encode_message, get_channel
from anyworker.stores.postgres.server import Server
from anyworker.stores.postgres.subscriber import PostgresSubscriber
from anyworker.stores.records import BUS_FEED, FORMAT, Feed
from anyworker.stores.requests import AddJobs, AddResult, Publish, Request
from anyworker.stores.store import ConnectionLost

# They bound how long one call holds the queue's lock. A larger request has a call of its own.
MAX_CALL_LENGTH = 200
MAX_CALL_BYTES = 4 * 2**20

_UNDECIDED = object()


@dataclass(slots=True)
class GetSchemaId(Request[str]):
    """The random id of the schema, which this sets up if necessary. `queue` is empty."""


class _Item(NamedTuple):
    batch_index: int
    request: Request[Any]
    text: str


def get_queue_channels(schema_name: str, queue: str) -> tuple[str, str]:
    return get_channel(schema_name, Feed("jobs", queue)), get_channel(schema_name, Feed("work", queue))


@lru_cache(256)
def _encode_queue_names(schema_name: str, queue: str) -> tuple[bytes, ...]:
    return tuple(name.encode() for name in (queue, *get_queue_channels(schema_name, queue)))


class _Batch:
    """The requests of one `run`, and their progress."""

    def __init__(self, requests: list[Request[Any]], execute: Callable[["_Batch"], Steps[None]]) -> None:
        self.requests = requests
        self.outcomes: list[Any] = [_UNDECIDED] * len(requests)
        self.sent_indexes: list[int] = []  # Of the latest call.
        self.steps: Steps[None] | None = execute(self)
        self.is_writing: bool | None = None  # What `steps` waits for, once it has started.


class PostgresDriver:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._run_statement = f"CALL {server.quoted_schema}.run_requests($1, $2, $3, $4, NULL)".encode()
        self._add_statement = (
            f"CALL {server.quoted_schema}.add_plain_job($1, $2, $3, $4, $5, $6, NULL)".encode()
        )
        self._publish_statement = f"CALL {server.quoted_schema}.publish_payloads($1, $2, NULL)".encode()
        self._connection: Connection | None = None
        self._unfinished: _Batch | None = None  # What `try_run` has started, and left for `run`.
        self.schema_id: str | None = None  # As of the latest connection.

    def create_subscriber(self) -> PostgresSubscriber:
        return PostgresSubscriber(self._server)

    def disconnect(self) -> None:
        connection, self._connection, self._unfinished = self._connection, None, None
        if connection:
            connection.close()

    def prepare_fork(self) -> Callable[[bool], object]:
        return self._finish_fork

    def _finish_fork(self, is_child: bool) -> None:
        if is_child and self._connection:
            self._connection.abandon()
            self._connection = self._unfinished = None

    def run(self, requests: list[Request[Any]]) -> list[Any]:
        batch, self._unfinished = self._unfinished, None
        if batch is None:
            if not self._is_connected():
                self.disconnect()
            batch = _Batch(requests, self._execute_batch)
        self._advance(batch, None)
        return batch.outcomes

    def try_run(self, requests: list[Request[Any]], timeout: float) -> list[Any] | None:
        if not self._is_connected():
            return None
        batch = _Batch(requests, self._execute_batch)
        if self._advance(batch, monotonic() + timeout):
            return batch.outcomes
        self._unfinished = batch
        return None

    def _is_connected(self) -> bool:
        """An idle connection is readable if the server has closed it."""
        return self._connection is not None and not self._connection.wait(False, 0)

    def _advance(self, batch: _Batch, deadline: float | None) -> bool:
        """Returns False if `deadline` has passed before every request has an outcome."""
        assert batch.steps
        try:
            while True:
                if batch.is_writing is not None and not self._wait(batch.is_writing, deadline):
                    return False
                batch.is_writing = next(batch.steps)
        except StopIteration:
            pass
        except (psycopg.Error, OSError, StoreError) as error:
            self.disconnect()
            for index, outcome in enumerate(batch.outcomes):
                if outcome is _UNDECIDED:
                    batch.outcomes[index] = self._server.convert_error(error, index in batch.sent_indexes)
        except BaseException:  # A reply may be unread.
            self.disconnect()
            raise
        batch.steps = None  # It refers to `batch`.
        return True

    def _wait(self, is_writing: bool, deadline: float | None) -> bool:
        connection = self._connection
        assert connection
        if deadline is not None:
            timeout = min(deadline - monotonic(), self._server.timeout)
            return timeout > 0 and connection.wait(is_writing, timeout)
        # The second call is for a process that was suspended during the first.
        if connection.wait(is_writing, self._server.timeout) or connection.wait(is_writing, 0):
            return True
        raise TimeoutError

    def _execute_batch(self, batch: _Batch) -> Steps[None]:
        if not (connection := self._connection):
            connection = self._connection = Connection(self._server)
            yield from self._open_schema(connection)
        if len(batch.requests) == 1 and type(request := batch.requests[0]) is AddJobs and _is_plain(request):
            batch.sent_indexes = [0]
            ((job_id, data),) = request.data_by_id.items()
            names = _encode_queue_names(self._server.schema, request.queue)
            parameters = (*names, job_id.encode(), data.encode(), encode_options(request.options))
            if created_at := (yield from connection.execute(self._add_statement, parameters)):
                batch.outcomes[0] = AddResult(int(created_at), ())
                return
        for indexes in _group_requests(batch.requests):
            request_type = type(batch.requests[indexes[0]])
            if request_type is Publish:
                yield from self._publish(connection, batch, indexes)
            elif request_type is GetSchemaId:
                yield from self._open_schema(connection)
                for index in indexes:
                    batch.outcomes[index] = self.schema_id
            else:
                yield from self._execute_group(connection, batch, indexes)

    def _open_schema(self, connection: Connection) -> Steps[None]:
        server = self._server
        is_standby, is_set_up = json.loads((yield from connection.execute(schema.build_status_query(server))))
        if is_standby:
            raise ConnectionLost(f"{server.label} is a read-only standby")
        if not is_set_up:
            yield from connection.execute(schema.build_setup_script(server))
        stored = json.loads((yield from connection.execute(schema.build_format_query(server))) or "{}")
        if stored.get("format") != FORMAT:
            raise StoreError(
                f"{server.label} has format {stored.get('format')}, and this version of anyworker "
                f"reads format {FORMAT}. Upgrade anyworker."
            )
        self.schema_id = stored["schema_id"]

    def _publish(self, connection: Connection, batch: _Batch, indexes: list[int]) -> Steps[None]:
        messages = [each.message for index in indexes if type(each := batch.requests[index]) is Publish]
        payloads = [payload for message in messages for payload in encode_message(message)]
        channel = get_channel(self._server.schema, BUS_FEED)
        batch.sent_indexes = indexes
        yield from connection.execute(self._publish_statement, (channel.encode(), to_json(payloads).encode()))
        for index in indexes:
            batch.outcomes[index] = None

    def _execute_group(self, connection: Connection, batch: _Batch, indexes: list[int]) -> Steps[None]:
        """The requests at `indexes` are for one queue."""
        items = deque(_Item(index, each := batch.requests[index], encode_request(each)) for index in indexes)
        names = _encode_queue_names(self._server.schema, items[0].request.queue)
        max_length = MAX_CALL_LENGTH
        while items:
            sent = list(_take_call(items, max_length))
            batch.sent_indexes = [item.batch_index for item in sent]
            argument = f"[{','.join([item.text for item in sent])}]".encode()
            try:
                results = json.loads((yield from connection.execute(self._run_statement, (*names, argument))))
            except (psycopg.DataError, psycopg.IntegrityError) as error:
                max_length = 1  # The call has had no effect. Only the request that is at fault must fail.
                if len(sent) == 1:
                    batch.outcomes[items.popleft().batch_index] = self._server.convert_error(error)
                continue
            for result in results:
                item = items.popleft()
                batch.outcomes[item.batch_index] = decode_result(item.request, result)


def _group_requests(requests: list[Request[Any]]) -> Iterator[list[int]]:
    """Yields the indexes of each queue's requests. A request that has no queue keeps its turn."""
    for _, run in groupby(enumerate(requests), lambda pair: None if pair[1].queue else type(pair[1])):
        indexes_by_queue: dict[str, list[int]] = {}
        for index, request in run:
            indexes_by_queue.setdefault(request.queue, []).append(index)
        yield from indexes_by_queue.values()


def _is_plain(request: AddJobs) -> bool:
    """Whether it suits sql/plain_addition.sql."""
    if request.may_replace or len(request.data_by_id) != 1:
        return False
    options, (job_id,) = request.options, request.data_by_id
    has_short_names = max(len(request.queue), len(job_id), len(options.type)) <= schema.MAX_KEY_LENGTH
    return has_short_names and not options.delay_ms and options.concurrency_key is None


def _take_call(items: deque[_Item], max_length: int) -> Iterator[_Item]:
    size = 0
    for length, item in enumerate(items):
        size += len(item.text)
        if length and (length == max_length or size > MAX_CALL_BYTES):
            return
        yield item
