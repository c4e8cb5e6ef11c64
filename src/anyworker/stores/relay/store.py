"""A store that passes its requests to a JavaScript worker. `loop.mjs` is the other end."""

import asyncio
import json
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Any

import js
from pyodide.ffi import JsException, create_proxy

from anyworker.backends.browser import page, scripts
from anyworker.errors import StoreError
from anyworker.promise.promise import Promise, mark_handled
from anyworker.stores.codec import to_json
from anyworker.stores.messages import decode_result, to_json_value
from anyworker.stores.records import FORMAT, Event, Feed, Lease
from anyworker.stores.requests import Request
from anyworker.stores.store import (
    POLL_SECONDS,
    Listener,
    PendingRequest,
    Store,
    create_status_error,
)

IDLE_SECONDS = 30.0


@dataclass(slots=True)
class Subscribe(Request[None]):
    feed: list[str]


@dataclass(slots=True)
class Unsubscribe(Request[None]):
    feed: list[str]


@dataclass(slots=True)
class StopRenewing(Request[None]):
    leases: Sequence[Lease]


@dataclass(slots=True)
class Flush(Request[None]):
    pass


def _encode_request(request: Request[Any]) -> str:
    """Each `data_by_id` becomes a list of pairs, since a JavaScript object would reorder numeric ids."""
    values = to_json_value(request)
    for group in values.get("children", [values]):
        if "data_by_id" in group:
            group["data_by_id"] = list(group["data_by_id"].items())
    return to_json(values)


class RelayStore(Store):
    """The worker runs `script`, a path in the package, whose driver gets `options` and the format.

    It starts on demand, and ends once it has no requests, listeners or leases.
    """

    def __init__(self, label: str, script: str, options: dict[str, Any]) -> None:
        super().__init__(label)
        self._script = script
        self._setup = to_json({"options": options | {"format": FORMAT}, "pollSeconds": POLL_SECONDS})
        self._worker: Any = None
        self._pending: deque[PendingRequest] = deque()
        self._has_replied = self._has_leases = self._is_flushing = False
        self._used_at = 0.0

    def stop_renewing(self, queue: str, leases: Sequence[Lease]) -> None:
        if self._worker is not None:
            mark_handled(self.submit(StopRenewing(queue, leases)))

    def flush(self) -> Promise[None]:
        if self._worker is None:
            return Promise.resolve(None)
        self._is_flushing = True
        return self.submit(Flush(""))

    def unlisten(self, listener: Listener) -> None:
        feed = self.listeners.get(listener)
        super().unlisten(listener)
        if self._worker is not None and feed and feed not in self.listeners.values():
            mark_handled(self.submit(Unsubscribe("", list(feed))))
        page.call_soon(self._stop_worker_if_idle)  # A consumer that stops may have a last request.

    def _answer_query(self, query: Any) -> Any:
        """A subclass overrides this if its driver calls `query`."""
        raise NotImplementedError

    def _subscribe(self, feed: Feed) -> Promise[None]:
        return self.submit(Subscribe("", list(feed)))

    def _send(self, pending: PendingRequest) -> None:
        if not self._start_worker():
            pending.settle(self._create_load_error())
            return
        if not self._pending:
            js.queueMicrotask(self._end_batch)  # Requests share a commit until the caller yields.
        self._post_message(_encode_request(pending.request))
        self._pending.append(pending)
        self._used_at = monotonic()

    def _start_worker(self) -> bool:
        if self._worker is None:
            try:
                self._worker = worker = scripts.start_worker(self._script)
            except JsException:
                return False
            self._handler = create_proxy(self._handle_event, roundtrip=False)
            worker.onmessage = worker.onerror = self._handler
            self._post_message, self._end_batch = worker.postMessage, worker.postMessage.bind(worker, "")
            self._post_message(self._setup)
            for feed in set(self.listeners.values()):
                mark_handled(self._subscribe(feed))
        return True

    def _handle_event(self, event: Any) -> None:
        if (text := getattr(event, "data", None)) is None:
            if not self._has_replied:  # The worker survives any later error.
                self._handle_start_failure(getattr(event, "message", None))
            return
        message = json.loads(text)
        self._has_replied = True
        if "query" in message:
            self._post_message(to_json({"reply": self._answer_query(message["query"])}))
            return
        self._has_leases = message["has_leases"]
        for outcome in message["outcomes"]:
            pending = self._pending.popleft()
            pending.settle(self._decode_outcome(pending.request, outcome))
        for delivery in message["deliveries"]:
            feed = delivery["feed"]
            self.deliver(feed and Feed._make(feed), list(map(Event._make, delivery["events"])))
        self._stop_worker_if_idle()

    def _decode_outcome(self, request: Request[Any], outcome: dict[str, Any]) -> Any:
        if "error" in outcome:
            return create_status_error(f"{self.label}: {outcome['error']}", outcome["status"])
        try:
            return decode_result(request, outcome["result"])
        except (AttributeError, LookupError, TypeError) as error:
            return StoreError(f"{self.label}: the reply is malformed: {error!r}")

    def _create_load_error(self) -> StoreError:
        return StoreError(f"{self.label}: its worker {scripts.describe_load_failure(self._script)}")

    def _handle_start_failure(self, reason: str | None) -> None:
        failed, self._pending = self._pending, deque()
        self._stop_worker()
        for pending in failed:
            pending.settle(StoreError(f"{self.label}: {reason}") if reason else self._create_load_error())
        # Listeners rely on the worker to tell them when to poll.
        asyncio.get_event_loop().call_later(POLL_SECONDS, lambda: self.listeners and self._start_worker())

    def _stop_worker_if_idle(self) -> None:
        is_in_use = self._pending or self.listeners or self._has_leases
        if not is_in_use and (self._is_flushing or monotonic() > self._used_at + IDLE_SECONDS):
            self._stop_worker()

    def _stop_worker(self) -> None:
        worker, self._worker = self._worker, None
        if worker is not None:
            worker.onmessage = worker.onerror = None
            worker.terminate()
            page.call_soon(self._handler.destroy)  # It may be on the stack.
        self._has_replied = self._is_flushing = False
