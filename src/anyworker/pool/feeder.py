"""Cutting the items of a map or a stream into jobs, and returning their outcomes with their indexes."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import takewhile
from math import inf
from typing import Any, NamedTuple

from anyworker.duration import DurationEstimate
from anyworker.errors import AnyworkerError, Cancelled, Closed, SerializationError, StartupError, Terminated
from anyworker.pool.chunking import CHUNKS_PER_WORKER, ChunkSizer
from anyworker.pool.engine import Engine
from anyworker.pool.job import PoolJob
from anyworker.pool.priority_queue import JobOptions
from anyworker.promise.executors import internal_executor
from anyworker.promise.promise import Promise, Resolver, abort, add_consumer, add_listener, get_rejection
from anyworker.serialization import results
from anyworker.serialization.buffers import Received
from anyworker.serialization.items import PICKLED_TYPES
from anyworker.serialization.maps import MapEncoder
from anyworker.serialization.shared import Shared
from anyworker.worker import protocol
from anyworker.worker.environment import encode_environment

POOL_ERRORS = (Closed, StartupError, Terminated)  # No single item is their cause.
# For a chunk that is merely no longer needed. Letting it finish is cheaper than replacing its worker.
UNNEEDED_GRACE_SECONDS = 0.025


class Segment(NamedTuple):
    """The results of consecutive items, and perhaps the failure of the item after them."""

    start: int
    values: Sequence[Any]
    error: BaseException | None = None


class ChunkJob(PoolJob):
    """One item, or several."""

    feeder: "Feeder"
    items: Sequence[Any]
    start: int
    reported_count = 0
    byte_count: int

    def settle(self, kind: int, body: Received) -> None:
        self.feeder.receive(self, kind, body)
        self.fulfill(None)

    def handle_frame(self, kind: int, body: Received) -> None:
        self.feeder.receive(self, kind, body)

    def handle_cancel(self, error: BaseException) -> None:
        if isinstance(get_rejection(self.feeder.promise), Cancelled):
            super().handle_cancel(error)
        else:
            self.engine.cancel(self, UNNEEDED_GRACE_SECONDS)


class Feeder(Resolver[Any]):
    """Its driver calls `feed` and `collect` from one thread at a time, and `notify` tells it when to collect.

    Once its promise is settled, the remaining items are cancelled.
    """

    def __init__(
        self, engine: Engine[Any], encoder: MapEncoder, items: Any, options: JobOptions, returns_errors: bool
    ) -> None:
        super().__init__()
        self.notify: Callable[[], object] = bool
        self.sequence_number: int | None = None  # If set, all its jobs have this position in the queue.
        self.engine = engine
        self.encoder = encoder
        self.items = items
        self.options = options
        self.worker_count: int = engine.supervisor.limit
        is_per_item = (
            returns_errors
            or options.timeout is not None
            or options.retries > 0
            or engine.supervisor.max_jobs < inf
        )
        self.sizer = ChunkSizer(self.worker_count, is_per_item)
        self.pending_bytes = 0
        self._environment = encode_environment()
        self._returns_errors = returns_errors
        self._jobs: dict[Promise[Any], ChunkJob] = {}
        self._arrivals: deque[Callable[[], Segment]] = deque()
        add_listener(self.promise, lambda _: internal_executor.post(self, self._cancel_jobs))

    def handle_cancel(self, error: BaseException) -> None:
        self._cancel_jobs()  # Before `cancel()` returns, so that no item starts after that.

    def feed(self, start: int, items: Sequence[Any], shares: Sequence[Shared]) -> int:
        """Sends the first of these captured items, or more of them, as one job. Returns how many it took."""
        if self.promise.done():
            return len(items)
        if self.encoder.has_failures:
            if isinstance(items[0], SerializationError):
                self._post(partial(self._fail_item, start, items[0]))
                return 1
            items = list(takewhile(lambda item: not isinstance(item, SerializationError), items))
        while (packet := self.encoder.encode_chunk(items, shares)) is None:
            self.sizer.record_overrun()
            items = items[: max(1, len(items) // 8)]
        function = self.encoder.function._replace(name=self.encoder.get_label(start, len(items)))
        if is_chunk := len(items) > 1:
            function = function._replace(estimate=DurationEstimate())
        number = next(self.engine.sequence_numbers) if self.sequence_number is None else self.sequence_number
        job = ChunkJob(
            self.engine, function, packet, self.options, number, self._environment, protocol.CHUNK * is_chunk
        )
        job.index = job.start = start
        job.feeder, job.items, job.byte_count = self, items, len(packet.body)
        self.pending_bytes += job.byte_count
        self._jobs[job.promise] = job
        add_consumer(job.promise, self._handle_settled_job)
        self.engine.submit(job)
        if self.promise.done():
            self._cancel_jobs()
        return len(items)

    def feed_all(self, start: int, items: Sequence[Any], step: int, shares: Sequence[Shared]) -> None:
        offset = 0
        while offset < len(items):
            offset += self.feed(start + offset, items[offset : offset + step], shares)

    def collect(self) -> Iterator[Segment]:
        while not self.promise.done():
            try:
                read = self._arrivals.popleft()
            except IndexError:
                return
            yield read()

    def receive(self, job: ChunkJob, kind: int, body: Received) -> None:
        if kind != protocol.SPLIT:
            self._jobs.pop(job.promise, None)
        self._post(partial(self._read_frame, job, kind, body))

    def _post(self, read: Callable[[], Segment]) -> None:
        self._arrivals.append(read)
        self.notify()

    def _handle_settled_job(self, promise: Promise[Any]) -> None:
        if job := self._jobs.pop(promise, None):  # It is still listed, so no outcome came from a worker.
            self._post(partial(self._read_rejection, job))

    def _cancel_jobs(self) -> None:
        error = get_rejection(self.promise)
        error = Cancelled("The other items are no longer needed") if error is None else error
        while self._jobs:
            try:
                abort(self._jobs.popitem()[0], error)  # Last first, so that no worker gets another of them.
            except KeyError:
                break
        self._arrivals.clear()
        self.encoder.release_contexts()
        self.notify()
        self.notify = bool

    def _read_rejection(self, job: ChunkJob) -> Segment:
        self.pending_bytes -= job.byte_count
        index, error = job.start + job.reported_count, get_rejection(job.promise)
        return Segment(index, (), error) if isinstance(error, POOL_ERRORS) else self._fail_item(index, error)

    def _read_frame(self, job: ChunkJob, kind: int, body: Received) -> Segment:
        if kind != protocol.SPLIT:
            self.pending_bytes -= job.byte_count
        if kind not in (protocol.RESULT, protocol.SPLIT):
            return self._fail_item(job.start, results.decode_error(kind == protocol.RAISED, body, job.name))
        value, error = results.decode_value(body, job.name)
        if error is not None:
            return self._fail_item(job.start + job.reported_count, error)
        if job.request[0] & protocol.CHUNK:
            return self._read_chunk(job, kind, len(body), *value)
        self.sizer.record_chunk(1, job.estimate.seconds, job.byte_count + len(body))
        return Segment(job.start, (value,))

    def _read_chunk(
        self, job: ChunkJob, kind: int, size: int, values: list[Any], ending: Any, has_objects: bool
    ) -> Segment:
        """`ending` is the count of items that a split chunk has kept, or else an item's failure or None."""
        start = job.start + job.reported_count
        job.reported_count += len(values)
        for offset, value in enumerate(values) if has_objects else ():
            if type(value) in PICKLED_TYPES:
                values[offset], error = results.decode_value(value, self.encoder.get_label(start + offset, 1))
                if error is not None:
                    return Segment(start, values[:offset], error)
        if kind == protocol.SPLIT:
            self.sizer.record_overrun()
            self._feed_remainder(job, ending)
        elif ending:
            index, (kind, failure) = start + len(values), ending
            error = results.decode_error(kind == protocol.RAISED, failure, self.encoder.get_label(index, 1))
            return Segment(start, values, self._fail_item(index, error).error)
        else:
            self.sizer.record_chunk(job.reported_count, job.estimate.seconds, job.byte_count + size)
            self._feed_remainder(job, job.reported_count)
        return Segment(start, values)

    def _feed_remainder(self, job: ChunkJob, kept_count: int) -> None:
        """Spread the items that the worker returned over all the workers."""
        job.items, rest = job.items[:kept_count], job.items[kept_count:]
        self.feed_all(
            job.start + kept_count, rest, -(-len(rest) // (CHUNKS_PER_WORKER * self.worker_count)), job.shares
        )

    def _fail_item(self, index: int, error: Any) -> Segment:
        if self._returns_errors:
            return Segment(index, (error,))
        if not isinstance(error, AnyworkerError):  # Those name the item themselves.
            results.add_note(error, f"Raised by {self.encoder.get_label(index, 1)}")
        return Segment(index, (), error)
