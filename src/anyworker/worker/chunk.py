"""Running many items of a map as one job, without leaving any stranded behind a slow one."""

import threading
from collections.abc import Awaitable, Callable, Generator, Iterator, Sequence
from contextvars import copy_context
from operator import call, length_hint
from time import perf_counter
from types import CoroutineType
from typing import Any

from anyworker.errors import SerializationError
from anyworker.serialization import reducers
from anyworker.serialization.buffers import ATOMS
from anyworker.serialization.items import PICKLED_TYPES, capture_value, restore_value
from anyworker.serialization.results import (
    ResultPickler,
    encode_failure,
    encode_value,
    explain_result_failure,
)
from anyworker.worker import protocol
from anyworker.worker.port import Port

Steps = Generator[Awaitable[Any] | None, Any, Any]


def run_chunk(function: Callable[[Any], Any], items: Sequence[Any], port: Port) -> Steps:
    """Returns the encoded (results, ending, whether any may be a pickle).

    The ending is None or the frame for the item that failed. A chunk that overruns ends early,
    and the caller sends the remaining items out again.
    """
    return _Chunk(items, port).run(function)


class _Chunk:
    def __init__(self, items: Sequence[Any], port: Port) -> None:
        self._port = port
        self._item_count = len(items)
        self._items = iter(items)
        self._has_pickles = type(items) is not range and not PICKLED_TYPES.isdisjoint(map(type, items))
        self._pickler = ResultPickler(b"".join)
        self._results: list[Any] = []
        self._has_objects = False  # Whether any result is not an atom.
        self._reported_count = 0
        self._deadline = perf_counter() + protocol.MAX_BATCH_OVERRUN_SECONDS
        self._lock = threading.Lock()
        self._is_finished = False

    def run(self, function: Callable[[Any], Any]) -> Steps:
        is_monitored = self._item_count == 1 or self._port.call_in_background(self._split_if_overdue)
        ending = None
        items = self._items if is_monitored else self._iterate_until_deadline()
        items = map(_restore_item, items) if self._has_pickles else items
        run = copy_context().run if reducers.has_context_variables else call
        try:
            while coroutine := run(self._run_until_coroutine, function, items):
                self._results.append(self._capture((yield coroutine)))
        except _NotSerializable as error:
            ending = protocol.NOT_SERIALIZABLE, encode_failure(error.args[0])
        except BaseException as error:
            ending = protocol.RAISED, encode_failure(error)
        with self._lock:
            self._is_finished = True
        return encode_value(
            (self._results[self._reported_count :], ending, self._has_objects), self._port.attach
        )

    def _run_until_coroutine(self, function: Callable[[Any], Any], items: Iterator[Any]) -> Any:
        append, atoms = self._results.append, ATOMS
        for item in items:
            value = function(item)
            if type(value) is not int and type(value) not in atoms:
                if type(value) is CoroutineType:
                    return value
                value = self._capture(value)
            append(value)
        return None

    def _capture(self, value: object) -> object:
        """Now, since the next item may change it."""
        try:
            self._has_objects = True
            return capture_value(value, self._pickler.encode_bytes)
        except Exception as error:
            raise _NotSerializable(explain_result_failure(value, error)) from None

    def _iterate_until_deadline(self) -> Iterator[Any]:
        deadline = self._deadline
        for item in self._items:
            yield item
            if perf_counter() > deadline:
                return

    def _split_if_overdue(self) -> bool:
        with self._lock:
            if self._is_finished or perf_counter() < self._deadline:
                return not self._is_finished
            if length_hint(self._items) == self._item_count:
                return True  # It must keep at least one, or nothing might ever run.
            kept = self._item_count - len(list(self._items))  # One step, so each item goes to one of us.
            results = self._results[:]
            self._reported_count = len(results)
            self._port.send(
                protocol.SPLIT, encode_value((results, kept, self._has_objects), self._port.attach)
            )
        return False


class _NotSerializable(Exception):
    """Holds the `SerializationError` of an item or a result, which the job itself did not raise."""


def _restore_item(item: object) -> Any:
    try:
        return restore_value(item)
    except BaseException as error:
        raise _NotSerializable(
            SerializationError(f"The worker cannot decode its arguments: {error!r}")
        ) from None
