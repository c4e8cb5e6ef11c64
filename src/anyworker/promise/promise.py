"""`Promise`, its producer side `Resolver`, and the combinators.

Other packages of anyworker use `Resolver` and the functions at the end of this module, never the private
members of `Promise`.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Awaitable, Callable, Generator, Iterable, Iterator, Sequence
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from inspect import isawaitable
from time import perf_counter
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar, overload

from anyworker.errors import AllFailed, Cancelled, Terminated
from anyworker.promise import blocking
from anyworker.promise.awaitables import AwaitableAdapter
from anyworker.promise.dispatch import (
    Waiter,
    get_current_dispatcher,
    get_internal_executor,
    get_private_loop,
    get_running_loop,
    private_loops,
    refuse_on_private_loop,
)
from anyworker.promise.executors import callback_executor
from anyworker.promise.progress import Progress, ProgressObserver
from anyworker.promise.unhandled import UnhandledRejection
from anyworker.runtime import IN_BROWSER
from anyworker.validation import validate_callable

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")
U = TypeVar("U")
T_co = TypeVar("T_co", covariant=True)

# An ENCODED promise holds (decode, body, job_name). Its first reader decodes it, so that unpickling stays
# off the I/O thread.
PENDING, ENCODED, FULFILLED, REJECTED = range(4)

# Takes (body, job_name) and returns (value, error).
Decoder = Callable[[Any, str], tuple[Any, BaseException | None]]

# Called under the lock, on the thread that settles the promise: it must not block or run user code.
Listener = Callable[["Promise[Any]"], object]

# How long a waiting thread, and an event loop, may block to read a short job's result themselves.
MAX_BLOCK_SECONDS = 0.002
AWAIT_BLOCK_SECONDS = 0.001

_next_yield_time = 0.0
_lock = threading.RLock()  # Re-entrant because a finalizer may settle a promise at any moment.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]


class Promise(Generic[T_co]):
    """The eventual result of an asynchronous operation: await it, chain it, or block on it."""

    # Class-level defaults, since most promises never assign most of these.
    _state = PENDING
    _outcome: Any = None
    _encoded: tuple[Decoder, Any, str] | None = None
    _listeners: dict[Listener, None] | None = None
    _resolver: Resolver[Any] | None = None  # None once settled.
    _adapter: AwaitableAdapter | None = None
    _sources: Sequence[Promise[Any]] = ()  # The promises of which this one is a consumer.
    _consumer_count = 0
    _is_handled = False
    _unhandled: UnhandledRejection | None = None
    _progress: Progress | None = None
    _observers: tuple[ProgressObserver, ...] = ()

    def __repr__(self) -> str:
        return f"<Promise {('pending', 'done', 'fulfilled', 'rejected')[self._state]}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Promise cannot be pickled: await it, and pass its value instead")

    def done(self) -> bool:
        return self._state != PENDING

    def result(self, timeout: float | None = None) -> T_co:
        """Block until settled. After `timeout` seconds, raise `TimeoutError` without cancelling."""
        if not self._state and not self._wait_directly(timeout) and not blocking.wait(self, timeout):
            raise TimeoutError(f"No result within {timeout} s. The operation is still running.")
        if self._observers:
            self._flush_progress()
        return self._read_outcome()

    def __await__(self) -> Generator[Any, None, T_co]:
        if private_loops and (private_loop := get_private_loop()) and self._has_source_outside(private_loop):
            refuse_on_private_loop("await a promise that is not one of its operations")
        if not self._state and self._wait_directly(AWAIT_BLOCK_SECONDS) and _is_loop_starved():
            yield None
        if not self._state or self._observers:  # The last progress report precedes the result.
            if (loop := get_running_loop()) is None:
                raise RuntimeError("no running event loop")
            waiter = Waiter(loop)
            self._add_consumer(waiter)
            try:
                yield waiter
            except waiter.dispatcher.cancelled_error_type:
                if self._remove_consumer(waiter):
                    self.cancel()
                raise
        return self._read_outcome()

    def cancel(self) -> bool:
        """Reject with `Cancelled` and stop the work. Returns False if the promise was already settled."""
        return self._abort(Cancelled("The promise was cancelled"))

    @overload
    def then(
        self,
        on_value: Callable[[T_co], Awaitable[U]],
        on_error: Callable[[BaseException], U | Awaitable[U]] | None = None,
    ) -> Promise[U]: ...
    @overload
    def then(
        self,
        on_value: Callable[[T_co], U],
        on_error: Callable[[BaseException], U | Awaitable[U]] | None = None,
    ) -> Promise[U]: ...
    @overload
    def then(
        self, on_value: None, on_error: Callable[[BaseException], U | Awaitable[U]] | None = None
    ) -> Promise[T_co | U]: ...
    def then(self, on_value: Any, on_error: Any = None) -> Promise[Any]:
        """Return a promise of the callback's result. Callbacks may be sync or async."""
        for name, callback in ("on_value", on_value), ("on_error", on_error):
            if callback is not None:
                validate_callable(name, callback)
        return self._chain(partial(Promise._run_reaction, on_value=on_value, on_error=on_error))

    @overload
    def catch(self, on_error: Callable[[BaseException], Awaitable[U]]) -> Promise[T_co | U]: ...
    @overload
    def catch(self, on_error: Callable[[BaseException], U]) -> Promise[T_co | U]: ...
    def catch(self, on_error: Any) -> Promise[Any]:
        return self.then(None, on_error)

    def finally_(self, fn: Callable[[], object]) -> Promise[T_co]:
        """Call `fn()` on any outcome, including cancellation, and propagate the outcome."""
        validate_callable("fn", fn)

        def run_cleanup(chained: Promise[Any], source: Promise[Any]) -> None:
            try:
                cleanup = Promise.resolve(fn())
                cleanup._consumer_count += 1  # Shields it from cancellation.
                chained._resolve(cleanup.then(lambda _: source))
            except BaseException as error:
                chained._reject(error)

        return self._chain(run_cleanup)

    def on_progress(self, fn: Callable[[Progress], object]) -> Promise[T_co]:
        """Call `fn(progress)` with the latest report and with later ones. Returns this promise."""
        validate_callable("fn", fn)
        observer = ProgressObserver(id(self), lambda report: Promise.resolve(fn(report)))
        pending: list[Promise[Any]] = [self]
        while pending:  # A chain reports the progress of its source.
            link = pending.pop()
            with _lock:
                link._observers += (observer,)
                if link._progress:
                    observer(link._progress)
            if link._resolver is None:
                pending += link._sources
        return self

    @overload
    @staticmethod
    def resolve(value: Awaitable[T]) -> Promise[T]: ...
    @overload
    @staticmethod
    def resolve(value: T) -> Promise[T]: ...
    @staticmethod
    def resolve(value: Any) -> Promise[Any]:
        if isinstance(value, Promise):
            return value
        promise: Promise[Any] = Promise()
        promise._resolve(value)
        return promise

    @staticmethod
    def reject(error: BaseException) -> Promise[Any]:
        if not isinstance(error, BaseException):
            raise TypeError(f"error must be an exception, such as ValueError('why'), not {error!r}")
        promise: Promise[Any] = Promise()
        promise._reject(error)
        return promise

    @staticmethod
    def all(promises: Iterable[Awaitable[T]]) -> Promise[list[T]]:
        """Every value, in order, or the first failure."""
        return _All(promises).promise

    @staticmethod
    def all_settled(promises: Iterable[Awaitable[T]]) -> Promise[list[Settled[T]]]:
        """Every outcome, in order."""
        return _AllSettled(promises).promise

    @staticmethod
    def any(promises: Iterable[Awaitable[T]]) -> Promise[T]:
        """The first value, or `AllFailed`."""
        return _Any(promises).promise

    @staticmethod
    def race(promises: Iterable[Awaitable[T]]) -> Promise[T]:
        """The first outcome, whether a value or a failure."""
        return _Race(promises).promise

    # Settling

    def _settle(self, state: int, outcome: Any, failure: BaseException | str | None = None) -> bool:
        """`failure` is logged if the rejection is never handled."""
        with _lock:
            if self._state:
                return False
            if state == ENCODED:
                self._encoded = outcome
            else:
                self._outcome = outcome
            self._state = state
            if (resolver := self._resolver) is not None:
                self._resolver = None
                resolver.handle_settle()
            if self._adapter is not None:
                self._adapter = None
            if self._sources:
                self._sources = ()
            if failure is not None and not self._is_handled:
                self._unhandled = UnhandledRejection(failure)
            if listeners := self._listeners:  # Under the lock, to preserve registration order.
                self._listeners = None
                for listener in listeners:
                    listener(self)
        return True

    def _fulfill(self, value: Any) -> None:
        self._settle(FULFILLED, value)

    def _reject(self, error: BaseException) -> bool:
        failure = None if isinstance(error, Cancelled | Terminated) else error  # The caller requested these.
        return self._settle(REJECTED, (error, error.__traceback__), failure)

    def _resolve(self, value: Any) -> None:
        if value is self:
            self._reject(TypeError("A promise's callback returned that same promise"))
        elif isinstance(value, Promise):
            self._sources = (value,)
            executor = get_internal_executor()
            value._add_consumer(lambda _: executor.post(id(self), partial(self._run_reaction, value)))
            if self._state:  # Cancelled while the callback ran.
                if value._remove_consumer(None):
                    value.cancel()
            else:
                for observer in self._observers:
                    value._observers += (observer,)
        elif isawaitable(value):
            self._sources = ()
            self._adapter = adapter = AwaitableAdapter(value, self._resolve, self._reject)
            adapter.start()
        else:
            self._fulfill(value)

    def _abort(self, error: BaseException) -> bool:
        """Reject with `error`, and propagate it to each source that has no other consumer."""
        pending: list[Promise[Any]] = [self]
        aborted = False
        while pending:
            link = pending.pop()
            resolver, adapter, sources = link._resolver, link._adapter, link._sources
            if (resolver is None or resolver.try_cancel()) and link._reject(error):
                aborted = True
                if resolver is not None:
                    resolver.handle_cancel(error)
                if adapter is not None:
                    adapter.cancel()
                pending += [source for source in sources if source._remove_consumer(None)]
        return aborted

    def _report_progress(self, progress: Progress) -> None:
        with _lock:
            if not self._state:
                self._progress = progress
                for observer in self._observers:
                    observer(progress)

    # Consuming

    def _add_listener(self, listener: Listener) -> None:
        with _lock:
            if self._state:
                listener(self)
            elif self._listeners is None:
                self._listeners = {listener: None}
            else:
                self._listeners[listener] = None

    def _remove_listener(self, listener: Listener) -> None:
        with _lock:
            if self._listeners:
                self._listeners.pop(listener, None)

    def _add_consumer(self, listener: Listener) -> None:
        """Add a listener that handles a rejection, and blocks cancellation by other consumers."""
        with _lock:
            self._consumer_count += 1
            self._mark_handled()
            self._add_listener(listener)

    def _remove_consumer(self, listener: Listener | None) -> bool:
        """Undo `_add_consumer`. Returns whether that was the last consumer."""
        with _lock:
            self._consumer_count -= 1
            if listener and self._listeners:
                self._remove_listener(listener)
                self._is_handled = self._consumer_count > 0
            return not self._consumer_count

    def _mark_handled(self) -> None:
        self._is_handled = True
        if self._unhandled:
            self._unhandled.dismiss()
            self._unhandled = None

    def _read_outcome(self) -> T_co:
        if self._unhandled:
            self._mark_handled()
        if encoded := self._encoded:
            decode, body, job_name = encoded
            value, error = decode(body, job_name)
            with _lock:
                if self._encoded:  # Of two threads that decode at once, the first wins.
                    self._outcome = value if error is None else (error, None)
                    self._state = FULFILLED if error is None else REJECTED
                    self._encoded = None
        if self._state == FULFILLED:
            return self._outcome  # type: ignore[no-any-return]
        error, traceback = self._outcome
        raise error.with_traceback(traceback)

    def _get_rejection(self) -> BaseException | None:
        """The rejection error, or None. Neither decodes the outcome nor marks it as handled."""
        return self._outcome[0] if self._state == REJECTED else None

    def _chain(self, reaction: Callable[[Promise[Any], Promise[Any]], None]) -> Promise[Any]:
        chained: Promise[Any] = Promise()
        chained._sources = (self,)
        dispatcher, context = get_current_dispatcher(), copy_context()
        self._add_consumer(
            lambda source: dispatcher.post(id(source), partial(context.run, reaction, chained, source))
        )
        return chained

    def _run_reaction(self, source: Promise[Any], on_value: Any = None, on_error: Any = None) -> None:
        if self._state:
            return
        try:
            try:
                value = source._read_outcome()
            except BaseException as error:
                if on_error is None:
                    raise
                self._resolve(on_error(error))
            else:
                if on_value is None:
                    self._fulfill(value)
                else:
                    self._resolve(on_value(value))
        except BaseException as error:
            self._reject(error)

    def _wait_directly(self, timeout: float | None, listener_count: int = 0) -> bool:
        """Not with others' listeners, which an interrupt of this thread could skip."""
        if IN_BROWSER or (resolver := self._resolver) is None or len(self._listeners or ()) > listener_count:
            return False
        return resolver.wait_directly(
            MAX_BLOCK_SECONDS if timeout is None else min(timeout, MAX_BLOCK_SECONDS)
        )

    def _flush_progress(self) -> None:
        if any(observer.dispatcher is callback_executor for observer in self._observers):
            flushed = threading.Event()
            callback_executor.post(id(self), flushed.set)
            flushed.wait(0.1)  # Bounded, so that a slow callback cannot delay the result.
        self._observers = ()

    def _walk_sources(self, enters_races: bool) -> Iterator[Promise[Any]]:
        pending: list[Promise[Any]] = [self]
        visited = set(pending)
        while pending:
            yield (link := pending.pop())
            if enters_races or not isinstance(link._resolver, _Any | _Race):
                sources = [source for source in link._sources if source not in visited]
                visited.update(sources)
                pending += sources

    def _depends_on_loop(self, loop: asyncio.AbstractEventLoop) -> bool:
        """Whether this promise cannot settle while `loop` is blocked. For a race, any source may suffice."""
        links = self._walk_sources(enters_races=False)
        return any(getattr(link._adapter or link._resolver, "loop", None) is loop for link in links)

    def _has_source_outside(self, loop: asyncio.AbstractEventLoop) -> bool:
        return any(
            link._resolver
            and not isinstance(link._resolver, _Combinator)
            and getattr(link._resolver, "loop", None) is not loop
            for link in self._walk_sources(enters_races=True)
        )


def _is_loop_starved() -> bool:
    """Awaits that never suspend must still let the loop's other tasks run."""
    global _next_yield_time
    if (now := perf_counter()) < _next_yield_time:
        return False
    _next_yield_time = now + AWAIT_BLOCK_SECONDS
    return True


class Resolver(Generic[T]):
    """The producer side of a promise. The methods that return a bool return whether they settled it."""

    __slots__ = ("promise",)

    def __init__(self, promise: Promise[T] | None = None) -> None:
        """Pass `promise` only to use a new instance of a subclass of `Promise`."""
        if promise is None:
            promise = Promise()
        self.promise: Promise[T] = promise
        promise._resolver = self

    def fulfill(self, value: T) -> bool:
        return self.promise._settle(FULFILLED, value)

    def reject(self, error: BaseException) -> bool:
        return self.promise._reject(error)

    def resolve(self, value: T | Awaitable[T]) -> None:
        """Adopt the outcome of `value` if it is awaitable, and otherwise fulfill with it."""
        self.promise._resolve(value)

    def settle_encoded(
        self, decode: Decoder, body: Any, job_name: str, failure_text: str | None = None
    ) -> bool:
        """The first reader calls `decode(body, job_name)`. `failure_text` is logged if there is no reader."""
        return self.promise._settle(ENCODED, (decode, body, job_name), failure_text)

    def report_progress(self, progress: Progress) -> None:
        self.promise._report_progress(progress)

    def abort(self, error: BaseException) -> bool:
        """Like `Promise.cancel`, but rejects with `error`."""
        return self.promise._abort(error)

    def try_cancel(self) -> bool:
        """Hook, called before the promise is cancelled or aborted. Return False to refuse."""
        return True

    def handle_cancel(self, error: BaseException) -> None:
        """Hook, called after cancellation has rejected the promise with `error`."""

    def wait_directly(self, timeout: float) -> bool:
        """Hook: try to settle the promise on the calling thread, within `timeout`. Returns whether it did."""
        return False

    def handle_settle(self) -> None:
        """Hook, called once as the promise settles: under the promise lock, and before the listeners."""


class LoopResolver(Resolver[T]):
    """Settled by code on `loop`, so a `.result()` that blocks `loop` raises instead of deadlocking."""

    __slots__ = ("loop",)

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__()
        self.loop = loop


@dataclass(frozen=True, slots=True)
class Settled(Generic[T]):
    value: T | None = None
    error: BaseException | None = None

    @property
    def ok(self) -> bool:
        return self.error is None


class _Combinator(Resolver[Any]):
    """Derives one promise from several inputs. Settling it does not cancel the pending inputs."""

    _is_cancelled = False

    def __init__(self, promises: Iterable[Any]) -> None:
        self._inputs = [Promise.resolve(each) for each in promises]
        super().__init__()
        self._executor = get_internal_executor()
        self._results: list[Any] = [None] * len(self._inputs)
        self._pending_count = len(self._inputs)
        self._listeners = [partial(self._post_outcome, index) for index in range(self._pending_count)]
        self.promise._sources = self._inputs
        if not self._inputs:
            self._complete()
        for source, listener in zip(self._inputs, self._listeners, strict=True):
            source._add_consumer(listener)
        # Not in `handle_settle`, which may run before every input has its listener.
        self.promise._add_listener(lambda _: self._executor.post(self, self._detach_inputs))

    def try_cancel(self) -> bool:
        self._is_cancelled = True
        return True

    def _detach_inputs(self) -> None:
        """Otherwise a long-lived input would retain every combinator that it was passed to."""
        if self._pending_count:
            for source, listener in zip(self._inputs, self._listeners, strict=True):
                source._remove_listener(listener)
                if not self._is_cancelled:  # `_abort` has already removed the consumer.
                    source._remove_consumer(None)
        self._listeners = []

    def _post_outcome(self, index: int, source: Promise[Any]) -> None:
        self._executor.post(self, partial(self._handle_outcome, index, source))

    def _handle_outcome(self, index: int, source: Promise[Any]) -> None:
        if self.promise.done():
            return
        self._pending_count -= 1
        try:
            value = source._read_outcome()
        except BaseException as error:
            self._handle_error(index, error)
        else:
            self._handle_value(index, value)
        if not self._pending_count and not self.promise.done():
            self._complete()

    def _handle_value(self, index: int, value: Any) -> None:
        self.fulfill(value)

    def _handle_error(self, index: int, error: BaseException) -> None:
        self.reject(error)

    def _complete(self) -> None:
        self.fulfill(self._results)


class _All(_Combinator):
    def _handle_value(self, index: int, value: Any) -> None:
        self._results[index] = value


class _AllSettled(_Combinator):
    def _handle_value(self, index: int, value: Any) -> None:
        self._results[index] = Settled(value)

    def _handle_error(self, index: int, error: BaseException) -> None:
        self._results[index] = Settled(error=error)


class _Any(_Combinator):
    def _handle_error(self, index: int, error: BaseException) -> None:
        self._results[index] = error

    def _complete(self) -> None:
        errors = self._results
        failure = AllFailed(
            f"All {len(errors)} failed, the first with {errors[0]!r}"
            if errors
            else "Promise.any needs at least one promise"
        )
        failure.errors = errors
        failure.__cause__ = errors[0] if errors else None
        self.reject(failure)


class _Race(_Combinator):
    def _complete(self) -> None:
        self.reject(ValueError("Promise.race needs at least one promise"))


# The consumer side, for the other packages of anyworker. Aliases add no call overhead.

add_listener: Callable[[Promise[Any], Listener], None] = Promise._add_listener
remove_listener: Callable[[Promise[Any], Listener], None] = Promise._remove_listener
add_consumer: Callable[[Promise[Any], Listener], None] = Promise._add_consumer
remove_consumer: Callable[[Promise[Any], Listener | None], bool] = Promise._remove_consumer
mark_handled: Callable[[Promise[Any]], None] = Promise._mark_handled
get_rejection: Callable[[Promise[Any]], BaseException | None] = Promise._get_rejection
read_outcome: Callable[[Promise[T]], T] = Promise._read_outcome
abort: Callable[[Promise[Any], BaseException], bool] = Promise._abort
wait_directly: Callable[[Promise[Any], float | None, int], bool] = Promise._wait_directly


def get_resolver(promise: Promise[T]) -> Resolver[T] | None:
    """None once `promise` is settled, and for a promise that `then` or `Promise.resolve` created."""
    return promise._resolver


def shield(promise: Promise[Any]) -> None:
    """Add a permanent consumer, so that cancelling the other consumers does not cancel `promise`."""
    with _lock:
        promise._consumer_count += 1


def has_consumers(promise: Promise[Any]) -> bool:
    return promise._consumer_count != 0


def discard_value(promise: Promise[Any]) -> None:
    """Drop the reference to the value of a fulfilled `promise`. Only its sole reader may call this."""
    promise._outcome = None


def is_handled(promise: Promise[Any]) -> bool:
    """Whether it has been awaited, chained or combined."""
    return promise._is_handled


def has_progress_observers(promise: Promise[Any]) -> bool:
    return bool(promise._observers)


def get_progress(promise: Promise[Any]) -> Progress | None:
    return promise._progress


def add_progress_observer(promise: Promise[Any], observer: ProgressObserver) -> None:
    with _lock:
        promise._observers += (observer,)
