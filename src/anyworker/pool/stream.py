"""Iterators over results that arrive while the work runs."""

import threading
from abc import ABC, abstractmethod
from collections import deque
from functools import partial
from time import perf_counter
from typing import Any, Generic, Self, TypeVar

from anyworker.errors import Closed, Terminated
from anyworker.pool.chunking import CHUNKS_PER_WORKER
from anyworker.pool.feeder import Feeder, Segment
from anyworker.pool.source import InputReader
from anyworker.promise.executors import internal_executor
from anyworker.promise.progress import Progress
from anyworker.promise.promise import Promise, Resolver, get_rejection, mark_handled

T = TypeVar("T")

YIELD_INTERVAL_SECONDS = 0.005


class Stream(ABC, Generic[T]):
    """An iterator, plain and async. Closing or dropping it cancels the rest."""

    def __init__(self, pool: object) -> None:
        self._pool = pool  # A pool that nobody holds closes itself.
        self._ready: deque[Any] = deque()
        self._is_closed = False
        self._refill_lock = threading.RLock()
        self._yield_time = 0.0

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> T:
        while True:
            try:
                return self._ready.popleft()  # type: ignore[no-any-return]
            except IndexError:
                pass
            if self._is_closed:
                raise StopIteration
            if waiting := self._refill():
                waiting.result()

    async def __anext__(self) -> T:
        if perf_counter() > self._yield_time:  # Values may always be ready, and other tasks must still run.
            import asyncio

            await asyncio.sleep(0)
            self._yield_time = perf_counter() + YIELD_INTERVAL_SECONDS
        while not self._ready:
            if self._is_closed:
                raise StopAsyncIteration
            if waiting := self._refill():
                await waiting
        return self._ready.popleft()  # type: ignore[no-any-return]

    def close(self) -> None:
        self._is_closed = True
        self._pool = None
        self._ready.clear()

    async def aclose(self) -> None:
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def _refill(self) -> Promise[None] | None:
        """Returns what to wait for, if there is nothing to yield yet."""
        with self._refill_lock:
            return None if self._ready or self._is_closed else self._advance()

    @abstractmethod
    def _advance(self) -> Promise[None] | None:
        """Add to `_ready`, call `_finish`, or return what to wait for."""

    def _finish(self, error: BaseException | None) -> None:
        self.close()
        if isinstance(error, StopIteration | StopAsyncIteration):  # It would pass for the stream's own end.
            raise RuntimeError(f"A job raised {type(error).__name__}") from error
        if error is not None:
            raise error


def drain_stream(stream: Stream[T], values: list[T]) -> Promise[None] | None:
    """Moves all that is ready into `values`. Returns what to wait for, or None if the stream has ended."""
    while not stream._is_closed:
        if promise := stream._refill():
            return promise
        values += stream._ready
        stream._ready.clear()
    return None


class MapStream(Stream[T]):
    """For `Pool.stream`. The input is read on demand, on the consumer's own thread."""

    def __init__(
        self,
        feeder: Feeder,
        source: InputReader,
        total: int | None,
        ordered: bool,
        indexed: bool,
        pool: object,
    ) -> None:
        super().__init__(pool)
        self._feeder = feeder
        self._source: InputReader | None = source
        self._total = total
        self._ordered = ordered
        self._indexed = indexed
        self._out_of_order: dict[int, Segment] = {}
        self._fed_count = self._delivered_count = 0
        self._error: BaseException | None = None  # Due once `_ready` is empty.
        self._input_error: BaseException | None = None  # Due after the results of all that came before.
        self._wakeup: Resolver[None] = Resolver()  # Settled when there is something to collect.
        self._wakeup.fulfill(None)
        mark_handled(feeder.promise)

    def close(self) -> None:
        super().close()
        self._source = None
        self._out_of_order.clear()
        self._feeder.fulfill(None)

    def __del__(self) -> None:
        if self._fed_count and not self._is_closed and not self._feeder.engine.is_closed:
            internal_executor.post(self._feeder, self._feeder.promise.cancel)

    def _advance(self) -> Promise[None] | None:
        feeder = self._feeder
        if self._error is None:
            if self._wakeup.promise.done():
                self._wakeup = Resolver()
                feeder.notify = partial(self._wakeup.fulfill, None)
            consumed = self._delivered_count
            try:
                self._collect()
                self._error = self._error or get_rejection(feeder.promise)
                if self._error is None:
                    self._feed(consumed)
            except BaseException as error:  # Ctrl-C. Items or results may be lost, so it cannot continue.
                self._error = Terminated(f"The stream was stopped, since {error!r} interrupted it")
                feeder.fulfill(None)
                raise
            feeder.report_progress(Progress(self._delivered_count, self._total))
            if self._ready:
                return None
            if self._error is None and (self._source or self._delivered_count < self._fed_count):
                return self._wakeup.promise
        self._finish(self._error or self._input_error)
        return None

    def _collect(self) -> None:
        for segment in self._feeder.collect():
            if not self._ordered:
                self._deliver(segment)
            elif segment.values or segment.error is not None:
                self._out_of_order[segment.start] = segment
                if segment.error is not None:
                    self._source = None
                while self._error is None and self._delivered_count in self._out_of_order:
                    self._deliver(self._out_of_order.pop(self._delivered_count))

    def _deliver(self, segment: Segment) -> None:
        self._ready += enumerate(segment.values, segment.start) if self._indexed else segment.values
        self._delivered_count += len(segment.values)
        if segment.error is not None:
            self._error = segment.error
            self._feeder.fulfill(None)

    def _feed(self, consumed: int) -> None:
        """Reads no further ahead than the consumer has come, so that one who leaves early wastes little."""
        feeder, sizer = self._feeder, self._feeder.sizer
        slots = CHUNKS_PER_WORKER * feeder.worker_count
        while (source := self._source) and (pending_count := self._fed_count - consumed) < slots + consumed:
            if not sizer.has_room(pending_count, feeder.pending_bytes):
                return
            if source.is_slow and (self._ready or self._wakeup.promise.done()):
                return  # Results go first.
            items = source.read(self._fed_count, min(sizer.size, 1 + consumed // slots))
            if source.is_exhausted:
                self._source, self._input_error = None, source.error
            if items and feeder.engine.is_closed:
                self._source, self._input_error = None, Closed("The pool was closed before this stream ended")
            elif items:
                captured = feeder.encoder.capture_items(self._fed_count, items)
                feeder.feed_all(self._fed_count, captured, len(items), feeder.encoder.take_shares())
                self._fed_count += len(items)
