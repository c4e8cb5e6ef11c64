"""Streams that JavaScript reads in batches. It requests one only after consuming the previous one."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from anyworker.errors import Closed
from anyworker.pool.chunking import CHUNKS_PER_WORKER
from anyworker.pool.feeder import Feeder
from anyworker.pool.source import InputReader
from anyworker.pool.stream import MapStream, Stream, drain_stream
from anyworker.pool.submitter import Submitter, create_stream_feeder
from anyworker.promise.dispatch import get_current_dispatcher
from anyworker.promise.progress import Progress
from anyworker.promise.promise import Promise, Resolver, add_listener, get_progress
from anyworker.validation import validate_flag

MAX_READ_AHEAD = 8192  # In items. It bounds the size of one message.


class Batch(NamedTuple):
    values: list[Any]
    error: BaseException | None  # It follows the values.
    is_last: bool
    progress: Progress | None = None  # None if it is unchanged.
    input_limit: int = 0  # How many input items JavaScript may have sent in total.


class StreamHandle:
    def __init__(self, stream: Stream[Any], job_promise: Promise[Any]) -> None:
        self._stream = stream
        self._job_promise = job_promise
        self._wakeup: Resolver[None] = Resolver()
        self._awaited_promise: Promise[None] | None = None
        self._sent_progress: Progress | None = None
        self._sent_input_limit = 0
        job_promise.on_progress(self._handle_progress)

    async def read(self) -> Batch:
        while True:
            self._wakeup = Resolver()
            if batch := self._poll_stream():
                return batch
            await self._wakeup.promise

    def close(self) -> None:
        self._stream.close()
        self.wake_reader()

    def wake_reader(self, _: object = None) -> None:
        self._wakeup.fulfill(None)

    def _get_input_limit(self) -> int:
        return 0

    def _handle_progress(self, progress: Progress) -> None:
        if progress != self._sent_progress:
            self.wake_reader()

    def _poll_stream(self) -> Batch | None:
        values, error, promise = list[Any](), None, None
        try:
            promise = drain_stream(self._stream, values)
        except BaseException as raised:  # A job may raise SystemExit too.
            error = raised
        if promise and promise is not self._awaited_promise:
            self._awaited_promise = promise
            add_listener(promise, self.wake_reader)
        latest_progress, is_last = get_progress(self._job_promise), promise is None
        progress = None if latest_progress == self._sent_progress else latest_progress
        input_limit = self._get_input_limit()
        if not (values or is_last or progress or input_limit > self._sent_input_limit):
            return None
        self._sent_progress, self._sent_input_limit = latest_progress, input_limit
        return Batch(values, error, is_last, progress, input_limit)


class MapStreamHandle(StreamHandle):
    """For `Pool.stream`, whose input is an iterator in JavaScript."""

    _stream: "_RemoteMapStream"

    def __init__(
        self, submitter: Submitter, function: Callable[..., Any], ordered: bool, indexed: bool
    ) -> None:
        ordered, indexed = validate_flag("ordered", ordered), validate_flag("indexed", indexed)
        feeder = create_stream_feeder(submitter, function)
        self._input = _RemoteInput()
        self._is_feed_scheduled = False
        super().__init__(_RemoteMapStream(feeder, self._input, ordered, indexed), feeder.promise)

    def append_input(self, item: object) -> None:
        self._input.items.append(item)
        if not self._is_feed_scheduled:  # Deferred, so that the items of one message can share a chunk.
            self._is_feed_scheduled = True
            get_current_dispatcher().post(self, self._feed_input)

    def end_input(self) -> None:
        self._input.is_complete = True
        self.wake_reader()

    def flush_input(self) -> None:
        """JavaScript awaits this to yield to its event loop, since a background tab throttles timers."""

    def _feed_input(self) -> None:
        self._is_feed_scheduled = False
        self._stream.feed_input()
        self.wake_reader()

    def _get_input_limit(self) -> int:
        return self._stream.input_limit


class _InputPendingError(Exception):
    """The next item has not arrived from JavaScript yet. The argument is the requested chunk size."""


class _RemoteInput(InputReader):
    def __init__(self) -> None:
        super().__init__(())
        self.items: deque[Any] = deque()
        self.is_complete = False

    def read(self, start: int, max_count: int) -> Sequence[Any]:
        if not self.items and not self.is_complete:
            raise _InputPendingError(max_count)
        self.is_exhausted = not self.items
        return [self.items.popleft() for _ in range(min(max_count, len(self.items)))]


class _RemoteMapStream(MapStream[Any]):
    def __init__(self, feeder: Feeder, source: _RemoteInput, ordered: bool, indexed: bool) -> None:
        super().__init__(feeder, source, None, ordered, indexed, None)
        self.input_limit = 0

    def feed_input(self) -> None:
        """Submits the items that have arrived, so that the workers are busy while the consumer is."""
        self._feed(self._delivered_count)

    def _feed(self, consumed: int) -> None:
        try:
            super()._feed(consumed)
        except _InputPendingError as pending:
            if self._feeder.engine.is_closed:
                self._source, self._input_error = None, Closed("The pool was closed before this stream ended")
            window = min(pending.args[0] * CHUNKS_PER_WORKER * self._feeder.worker_count, MAX_READ_AHEAD)
            self.input_limit = max(self.input_limit, consumed + window)
