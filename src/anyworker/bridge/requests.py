"""Executing JavaScript's requests, and collecting the replies. Both are sent in batches.

A request is [id, handle id, method, arguments, options, reports progress], or [id] to cancel that request.
A reply is [id, "value" | "error" | "progress", content]. A request with id 0 gets no reply.
"""

import json
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

from anyworker.bridge import values
from anyworker.bridge.handles import Options, RootHandle, convert_options
from anyworker.bridge.project import Download, Project
from anyworker.bridge.streams import Batch
from anyworker.errors import AnyworkerError, Closed, SerializationError, WorkerTraceback
from anyworker.promise.dispatch import get_current_dispatcher
from anyworker.promise.progress import Progress
from anyworker.promise.promise import Promise, add_consumer, read_outcome

CLOSING_METHODS = ("close", "terminate")

_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Bridge:
    def __init__(
        self, schedule_flush: Callable[[], None], fetch_file: Download, load_package: Download
    ) -> None:
        """`schedule_flush` makes JavaScript call `take_replies` as soon as Python has returned to it."""
        self._schedule_flush = schedule_flush
        self._root = RootHandle(Project(fetch_file, load_package))
        self._pending: dict[int, Promise[Any]] = {}
        self._outbox: list[tuple[int, Progress | Promise[Any]]] = []

    def receive_requests(self, text: str, attachments: Any = None) -> None:
        handles = self._root.handles
        for request_id, *request in values.decode(text, attachments, handles):
            if not request_id:
                handle_id, method, args = request
                if handle_id in handles:
                    getattr(handles[handle_id], method)(*args)
            elif request:
                self._start_request(request_id, *request)
            elif request_id in self._pending:
                self._pending[request_id].cancel()

    def take_replies(self, buffers: Any) -> str:
        outbox, self._outbox = self._outbox, []
        return _to_json([self._encode_reply(request_id, event, buffers) for request_id, event in outbox])

    def _start_request(
        self, request_id: int, handle_id: int, method: str, args: Any, options: Any, reports_progress: bool
    ) -> None:
        try:
            promise = self._call_method(handle_id, method, args, options)
        except Exception as error:
            promise = Promise.reject(error)
        self._pending[request_id] = promise
        queue_reply = partial(self._queue_reply, request_id)
        if reports_progress:  # The outcome goes through the loop as reports do, so that it is last.
            add_consumer(
                promise.on_progress(queue_reply),
                lambda _: get_current_dispatcher().post(request_id, partial(queue_reply, promise)),
            )
        else:
            add_consumer(promise, queue_reply)

    def _call_method(self, handle_id: int, method: str, args: list[Any], options: Options) -> Promise[Any]:
        target, is_closing = self._root.handles.get(handle_id), method in CLOSING_METHODS
        if target is None:
            return Promise.resolve(None) if is_closing else Promise.reject(Closed("It has been closed"))
        promise = Promise.resolve(getattr(target, method)(*args, **(options and convert_options(options))))
        return promise.finally_(partial(self._root.free, handle_id)) if is_closing else promise

    def _queue_reply(self, request_id: int, event: Progress | Promise[Any]) -> None:
        self._outbox.append((request_id, event))
        if len(self._outbox) == 1:
            self._schedule_flush()

    def _encode_reply(self, request_id: int, event: Progress | Promise[Any], buffers: Any) -> object:
        if isinstance(event, Progress):
            return request_id, "progress", values.encode(event._asdict(), buffers)
        del self._pending[request_id]
        try:
            result = read_outcome(event)
            encode = _encode_batch if type(result) is Batch else values.encode
            return request_id, "value", encode(result, buffers)
        except BaseException as error:
            return request_id, "error", _encode_error(error)


def _encode_batch(batch: Batch, buffers: Any) -> object:
    encoded_values, error = [], batch.error
    try:
        for value in batch.values:
            encoded_values.append(values.encode(value, buffers))
    except SerializationError as raised:  # The values before it are still delivered.
        error = raised
    return {
        "values": encoded_values,
        "error": None if error is None else _encode_error(error),
        "isLast": batch.is_last,
        "progress": batch.progress and values.encode(batch.progress._asdict(), buffers),
        "inputLimit": batch.input_limit,
    }


def _encode_error(error: BaseException) -> tuple[str, str, str]:
    summary = traceback.TracebackException.from_exception(error)  # It survives a `__str__` that raises.
    if isinstance(error.__cause__, WorkerTraceback):
        trace = str(error.__cause__)
    else:
        trace = "" if isinstance(error, AnyworkerError) else "".join(summary.format())
    # A store's own subclasses are not public, and JavaScript can tell errors apart only by name.
    name = next(each.__name__ for each in type(error).__mro__ if each.__module__ != "anyworker.stores.store")
    return name, "\n".join([str(summary), *getattr(error, "__notes__", ())]), trace
