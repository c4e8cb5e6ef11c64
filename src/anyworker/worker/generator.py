"""Running a generator as one job: each value is sent when it is yielded, within a flow-control window."""

import marshal
from collections import deque
from collections.abc import AsyncIterable, Callable, Iterable
from contextvars import copy_context
from operator import call
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any

from anyworker.errors import SerializationError
from anyworker.serialization import reducers
from anyworker.serialization.results import encode_failure, encode_value
from anyworker.worker import protocol
from anyworker.worker.chunk import Steps
from anyworker.worker.port import Port
from anyworker.worker.protocol import MAX_UNREAD_BYTES, MAX_UNREAD_VALUES, Frame


class GeneratorRunner:
    def __init__(self, port: Port, inbox: deque[Frame], flush_output: Callable[[], None]) -> None:
        self._port = port
        self._inbox = inbox
        self._flush_output = flush_output
        self._unread_count = self._unread_bytes = 0
        self._encoding_error: SerializationError | None = None

    def run(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Steps:
        """Returns the kind and the body of the job's last frame."""
        run: Any = copy_context().run if reducers.has_context_variables else call
        try:
            values = run(function, *args, **kwargs)
            if isinstance(values, AsyncIterable):
                yield from self._send_async_values(values)
            elif isinstance(values, Iterable):
                yield from self._send_values(values, run)
            else:
                if type(values) is CoroutineType:
                    values.close()
                raise TypeError(
                    "submit_generator needs a function that yields or returns an iterable, but fn returned "
                    f"{type(values).__name__}. For a single result, use submit."
                )
        except BaseException as error:
            kind = protocol.NOT_SERIALIZABLE if error is self._encoding_error else protocol.RAISED
            return kind, encode_failure(error)
        return protocol.RESULT, encode_value(None, self._port.attach)

    def _send_values(self, values: Iterable[Any], run: Callable[..., Any]) -> Steps:
        iterator = run(iter, values)
        try:
            while run(any, map(self._send_value, iterator)):
                yield from self._wait_for_reader()
        finally:
            if isinstance(iterator, GeneratorType):
                run(iterator.close)

    def _send_async_values(self, values: AsyncIterable[Any]) -> Steps:
        """One task runs the whole generator, since a timeout or a context variable may span a `yield`."""
        import asyncio

        events: asyncio.Queue[BaseException | bool] = asyncio.Queue()  # True for a pause, False for the end.
        resumptions: asyncio.Queue[None] = asyncio.Queue()
        tasks: list[asyncio.Task[None]] = []

        async def send_all() -> None:
            try:
                try:
                    async for value in values:
                        if self._send_value(value):
                            events.put_nowait(True)
                            await resumptions.get()
                finally:
                    if isinstance(values, AsyncGeneratorType):
                        await values.aclose()
            except BaseException as error:
                events.put_nowait(error)
            else:
                events.put_nowait(False)

        async def run_until_event() -> BaseException | bool:
            if tasks:
                resumptions.put_nowait(None)
            else:
                tasks.append(asyncio.ensure_future(send_all()))
            return await events.get()

        while (event := (yield run_until_event())) is True:
            yield from self._wait_for_reader()
        if event is not False:
            raise event

    def _send_value(self, value: object) -> bool:
        """Returns whether the window is full."""
        try:
            body = encode_value(value, self._port.attach)
        except SerializationError as error:
            self._encoding_error = error
            raise
        self._unread_count += 1
        self._unread_bytes += len(body)
        self._flush_output()
        self._port.send(protocol.YIELDED, body)
        return self._is_window_full()

    def _is_window_full(self) -> bool:
        return self._unread_count >= MAX_UNREAD_VALUES or self._unread_bytes >= MAX_UNREAD_BYTES

    def _wait_for_reader(self) -> Steps:
        """Frames of other kinds stay in the inbox until the job has ended, as during any job."""
        while True:
            for frame in [each for each in self._inbox if each.kind == protocol.CONSUMED]:
                self._inbox.remove(frame)
                count, byte_count = marshal.loads(frame.body)
                self._unread_count -= count
                self._unread_bytes -= byte_count
            if not self._is_window_full():
                return
            yield None
