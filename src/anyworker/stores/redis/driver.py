"""The connection for requests. It checks the server and opens each queue before it sends them."""

from collections.abc import Callable, Generator
from math import inf
from time import monotonic
from typing import Any

from anyworker.errors import StoreError
from anyworker.promise.executors import log_warning
from anyworker.stores.driver import POSTPONED
from anyworker.stores.redis.connection import CONNECTION_ERRORS, ReplyError
from anyworker.stores.redis.migration import MIGRATION_SCRIPTS, Migrator
from anyworker.stores.redis.operations import OPERATIONS
from anyworker.stores.redis.pipeline import UNDECIDED, Pipeline
from anyworker.stores.redis.scripts import pack_command
from anyworker.stores.redis.server import Server, ServerStatus, parse_info, requires_reconnect
from anyworker.stores.redis.subscriber import RedisSubscriber
from anyworker.stores.requests import AddJobs, Request

STATUS_INTERVAL_SECONDS = 5.0
REQUEST_ERRORS = (*CONNECTION_ERRORS, StoreError)


class RedisDriver:
    def __init__(self, server: Server) -> None:
        self._server = server
        self.label = self._server.label
        self._connection = self._server.create_connection()
        self._has_warned = False
        self._reset()

    def _reset(self) -> None:
        self._status = ServerStatus()
        self._status_expires_at = -inf
        self._has_scripts = False
        self._open_queues: set[str] = set()
        self._migrations: dict[str, Generator[None, None, bool]] = {}
        self._unfinished: Pipeline | None = None  # What `try_run` has sent, and left for `run` to read.

    def create_subscriber(self) -> RedisSubscriber:
        return RedisSubscriber(self._server)

    def disconnect(self) -> None:
        self._reset()
        self._connection.close()

    def prepare_fork(self) -> Callable[[bool], object]:
        return lambda is_child: self.disconnect() if is_child else None

    def run(self, requests: list[Request[Any]]) -> list[Any]:
        unfinished, self._unfinished = self._unfinished, None
        pipeline = unfinished or self._create_pipeline(requests)
        try:
            if not unfinished:
                self._prepare(requests, pipeline.outcomes)
                pipeline.pack()
            self._exchange(pipeline)
        except REQUEST_ERRORS as error:
            self.disconnect()
            pipeline.fail(error)
        except BaseException:  # Replies may be unread.
            self.disconnect()
            raise
        return self._collect_outcomes(requests, pipeline)

    def try_run(self, requests: list[Request[Any]], timeout: float) -> list[Any] | None:
        now = monotonic()
        if now >= self._status_expires_at:
            return None
        for request in requests:
            if request.queue and (request.queue not in self._open_queues or self._is_refused(request)):
                return None
        pipeline = Pipeline(self._server, requests)
        pipeline.pack()
        try:
            self._connection.check(now)
            pipeline.exchange(self._connection, timeout)
        except TimeoutError:
            self._unfinished = pipeline
            return None
        except CONNECTION_ERRORS as error:
            self.disconnect()
            pipeline.fail(error)
        return self._collect_outcomes(requests, pipeline)

    def _create_pipeline(self, requests: list[Request[Any]]) -> Pipeline:
        return Pipeline(self._server, requests)

    def _exchange(self, pipeline: Pipeline) -> None:
        pipeline.exchange(self._connection)

    def _execute_for_key(self, key: str, command: bytes) -> Any:
        return self._connection.execute(command)

    def _collect_outcomes(self, requests: list[Request[Any]], pipeline: Pipeline) -> list[Any]:
        if POSTPONED in pipeline.outcomes:  # Also after the database has been flushed or restored.
            for request, outcome in zip(requests, pipeline.outcomes, strict=True):
                if outcome is POSTPONED:
                    self._open_queues.discard(request.queue)
        return pipeline.outcomes

    def _prepare(self, requests: list[Request[Any]], outcomes: list[Any]) -> None:
        """Sets the outcome of each request that must not be sent."""
        self._connection.check(now := monotonic())
        if now >= self._status_expires_at or (self._status.risks and any(map(self._is_refused, requests))):
            self._refresh_status()
        positions_by_queue: dict[str, list[int]] = {}
        for position, request in enumerate(requests):
            if self._is_refused(request):
                outcomes[position] = StoreError(
                    f"{self.label} can lose jobs: {'; '.join(self._status.risks)}. "
                    "To add jobs anyway, put allow_data_loss=true in the URL's query."
                )
            elif request.queue and request.queue not in self._open_queues:
                positions_by_queue.setdefault(request.queue, []).append(position)
        for queue, positions in positions_by_queue.items():
            creates = any(OPERATIONS[type(requests[position])].creates_queue for position in positions)
            outcome = self._open_queue(queue, creates)
            for position in positions:
                outcomes[position] = outcome

    def _is_refused(self, request: Request[Any]) -> bool:
        return bool(self._status.risks) and type(request) is AddJobs and not self._server.url.allows_data_loss

    def _refresh_status(self) -> None:
        try:
            status = parse_info(self._server.read_info(self._connection))
        except ReplyError as error:
            if requires_reconnect(str(error)) or str(error).startswith(("BUSY", "NOAUTH")):
                raise
            if not self._has_warned and not self._server.url.allows_data_loss:
                log_warning(f"Cannot check whether {self.label} can lose jobs, since INFO failed: {error}")
            status, self._has_warned = ServerStatus(), True
        if status.is_replica and self._status_expires_at > -inf:
            self.disconnect()  # A demoted server still accepts PUBLISH, but only for its own subscribers.
            self._refresh_status()
        else:
            self._status, self._status_expires_at = status, monotonic() + STATUS_INTERVAL_SECONDS

    def _load_scripts(self) -> None:
        if self._has_scripts:
            return
        scripts = [*MIGRATION_SCRIPTS, *(operation.script for operation in OPERATIONS.values())]
        query = pack_command("SCRIPT", "EXISTS", *(script.digest for script in scripts))
        if not all(self._connection.execute(query)):
            for script in scripts:
                self._connection.execute(pack_command("SCRIPT", "LOAD", script.source))
        self._has_scripts = True

    def _open_queue(self, queue: str, creates: bool) -> object:
        """Migrates at most one batch. Returns the outcome of the queue's requests, or UNDECIDED."""
        migrator = Migrator(self._server, self._execute_for_key, queue)
        migration = self._migrations.pop(queue, None) or migrator.open_queue(creates)
        try:
            self._load_scripts()
            next(migration)
        except StopIteration as stop:
            if stop.value:
                self._open_queues.add(queue)
            return UNDECIDED
        except ReplyError as error:
            if requires_reconnect(str(error)):
                raise
            return self._server.convert_error(error)
        except StoreError as error:
            return error
        self._migrations[queue] = migration
        return POSTPONED
