"""`Pool.submit_generator`: one job whose values arrive while it runs."""

import marshal
from collections import deque
from contextlib import suppress
from functools import partial
from math import inf
from typing import Any, TypeVar

from anyworker.errors import Superseded
from anyworker.pool.engine import Engine
from anyworker.pool.job import PoolJob
from anyworker.pool.stream import Stream
from anyworker.promise.executors import internal_executor
from anyworker.promise.promise import Promise, Resolver, add_listener, get_rejection, mark_handled
from anyworker.serialization import results
from anyworker.serialization.buffers import Received
from anyworker.worker import protocol

T = TypeVar("T")


class GeneratorJob(PoolJob):
    """It holds the buffer, so that the engine has no reference to the stream and a dropped one is freed."""

    is_readable_by_caller = False

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.size = inf
        self.buffer: deque[Received | None] = deque()  # Encoded values, and None once the job has ended.
        self.wakeup: Resolver[None] = Resolver()  # Fulfilled when the buffer grows.
        mark_handled(self.promise)
        add_listener(self.promise, self._post_end)

    def handle_frame(self, kind: int, body: Received) -> None:
        if self.output and self.output.is_pending:
            self.output.call_after_output(partial(self._append, body))
        else:
            self._append(body)

    def handle_cancel(self, error: BaseException) -> None:
        super().handle_cancel(error)
        if isinstance(error, Superseded):  # A paused job could not end within its grace period.
            self.engine.send_to_job(self, protocol.CONSUMED, marshal.dumps((inf, inf)))

    def _post_end(self, _: object) -> None:
        """With the replayer's key, so that it follows the values that wait for output."""
        internal_executor.post(self.output or self, partial(self._append, None))

    def _append(self, entry: Received | None) -> None:
        self.buffer.append(entry)
        if not (wakeup := self.wakeup).promise.done():
            wakeup.fulfill(None)


class GeneratorStream(Stream[T]):
    def __init__(self, engine: Engine[Any], job: GeneratorJob, pool: object) -> None:
        super().__init__(pool)
        self._engine = engine
        self.job = job
        self._consumed_count = self._consumed_bytes = 0  # Since the worker was last told.

    def close(self) -> None:
        super().close()
        self.job.promise.cancel()
        self.job.buffer.clear()
        self.job.wakeup.fulfill(None)

    def __del__(self) -> None:
        if self.job in self._engine.generator_jobs:
            internal_executor.post(self.job, self.job.promise.cancel)

    def _advance(self) -> Promise[None] | None:
        job = self.job
        if job.promise.done() and isinstance(superseded := get_rejection(job.promise), Superseded):
            self._finish(superseded)
        if job.wakeup.promise.done() and not job.buffer:
            job.wakeup = Resolver()
        try:
            body = job.buffer[0]
        except IndexError:
            return None if self._is_closed else job.wakeup.promise
        if body is None:
            self._finish(_get_error(job.promise))
            return None
        value, error = results.decode_value(body, job.name)
        if error is not None:
            self._finish(error)
        with suppress(IndexError):  # Another thread has closed the stream.
            del job.buffer[0]  # Only now, so that Ctrl-C while decoding loses nothing.
            self._ready.append(value)
        self._acknowledge_value(len(body))
        return None

    def _acknowledge_value(self, byte_count: int) -> None:
        """Once per half window, so that the worker rarely pauses for a reader that keeps up."""
        self._consumed_count += 1
        self._consumed_bytes += byte_count
        if (
            2 * self._consumed_count >= protocol.MAX_UNREAD_VALUES
            or 2 * self._consumed_bytes >= protocol.MAX_UNREAD_BYTES
        ):
            body = marshal.dumps((self._consumed_count, self._consumed_bytes))
            self._engine.send_to_job(self.job, protocol.CONSUMED, body)
            self._consumed_count = self._consumed_bytes = 0


def _get_error(promise: Promise[Any]) -> BaseException | None:
    try:
        promise.result()
    except BaseException as error:
        return error
    return None
