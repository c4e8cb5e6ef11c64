"""`multiprocessing.Pool`, on a `Pool`."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, partial
from itertools import chain
from multiprocessing import TimeoutError  # noqa: A004
from typing import Any, Self

from anyworker.backends.native import count_usable_cpus as cpu_count
from anyworker.compat.options import (
    Lane,
    check_context,
    in_chunks,
    make_callable,
    run_chunk,
    validate_initializer,
    validate_worker_count,
)
from anyworker.compat.results import AsyncResult, Callback, Results
from anyworker.pool import pool
from anyworker.promise.barrier import wait_for_all
from anyworker.promise.executors import internal_executor
from anyworker.promise.promise import Promise, add_listener, mark_handled, read_outcome
from anyworker.runtime import IN_BROWSER

__all__ = ["AsyncResult", "Pool", "TimeoutError", "cpu_count"]

Function = Callable[..., Any]
Items = Iterable[Any]
CHUNKS_PER_WORKER = 4


class Pool:
    def __init__(
        self,
        processes: int | None = None,
        initializer: Function | None = None,
        initargs: Items = (),
        maxtasksperchild: int | None = None,
        context: Any = None,
    ) -> None:
        check_context("context", context)
        if processes is not None and processes < 1:
            raise ValueError("Number of processes must be at least 1")
        if maxtasksperchild is not None and (not isinstance(maxtasksperchild, int) or maxtasksperchild <= 0):
            raise ValueError("maxtasksperchild must be a positive int or None")
        validate_initializer(initializer)
        self._pool = pool.StandardPool(
            validate_worker_count("processes", processes),
            initializer=initializer,
            initargs=() if initializer is None else tuple(initargs),
            max_jobs_per_worker=maxtasksperchild and int(maxtasksperchild),
        )
        self._processes = self._pool.workers  # Private, but widely read.
        self._lane = Lane()
        self._feeding: set[Promise[None]] = set()
        self._fed: Promise[None] | None = None  # Once it is closed: until each `imap` has all its input.
        if not IN_BROWSER:  # There each costs too much to start unasked.
            mark_handled(self._pool.start())

    def apply(self, func: Function, args: Items = (), kwds: Mapping[str, Any] | None = None) -> Any:
        return self.apply_async(func, args, kwds).get()

    def apply_async(
        self,
        func: Function,
        args: Items = (),
        kwds: Mapping[str, Any] | None = None,
        callback: Callback = None,
        error_callback: Callback = None,
    ) -> AsyncResult:
        self._require_running()
        try:
            promise = self._pool.submit(make_callable(func), *args, **kwds or {})
        except TypeError as error:
            promise = Promise.reject(error)
        return AsyncResult(promise, partial(read_outcome, promise), self._lane, callback, error_callback)

    def map(self, func: Function, iterable: Items, chunksize: int | None = None) -> Any:
        return self._map(func, iterable, chunksize, None, None, spread=False).get()

    def starmap(self, func: Function, iterable: Items, chunksize: int | None = None) -> Any:
        return self._map(func, iterable, chunksize, None, None, spread=True).get()

    def map_async(
        self,
        func: Function,
        iterable: Items,
        chunksize: int | None = None,
        callback: Callback = None,
        error_callback: Callback = None,
    ) -> AsyncResult:
        return self._map(func, iterable, chunksize, callback, error_callback, spread=False)

    def starmap_async(
        self,
        func: Function,
        iterable: Items,
        chunksize: int | None = None,
        callback: Callback = None,
        error_callback: Callback = None,
    ) -> AsyncResult:
        return self._map(func, iterable, chunksize, callback, error_callback, spread=True)

    def _map(
        self,
        func: Function,
        items: Items,
        size: int | None,
        on_value: Callback,
        on_error: Callback,
        spread: bool,
    ) -> AsyncResult:
        """Not by `Pool.map`, which at a failure would kill the jobs that are running."""
        self._require_running()
        items = items if type(items) in (list, tuple, range) else list(items)
        assert isinstance(items, list | tuple | range)
        if size is None:
            size = -(-len(items) // (CHUNKS_PER_WORKER * self._processes)) or 1
        starts = range(0, len(items), _validate_chunksize(size))
        chunks = [self._pool.submit(run_chunk, func, items[at : at + size], spread) for at in starts]
        for chunk in chunks:
            mark_handled(chunk)
        read = cache(lambda: list(chain.from_iterable(read_outcome(chunk) for chunk in chunks)))
        return AsyncResult(wait_for_all(chunks), read, self._lane, on_value, on_error)

    def imap(self, func: Function, iterable: Items, chunksize: int = 1) -> Results:
        return self._imap(func, iterable, chunksize, ordered=True)

    def imap_unordered(self, func: Function, iterable: Items, chunksize: int = 1) -> Results:
        return self._imap(func, iterable, chunksize, ordered=False)

    def _imap(self, func: Function, items: Items, size: int, ordered: bool) -> Results:
        self._require_running()
        chunked, func = _validate_chunksize(size) > 1, make_callable(func)
        submit = self._pool.submit

        def jobs() -> Iterator[Promise[Any]]:
            for each in in_chunks(items, size) if chunked else items:
                yield submit(run_chunk, func, each, False) if chunked else submit(func, each)
                if self._pool.closed:  # It has been terminated.
                    return

        results = Results(jobs(), ordered, chunked)
        self._feeding.add(results.fed)
        add_listener(results.fed, self._feeding.discard)
        return results

    def close(self) -> None:
        if self._fed is None:
            self._fed = wait_for_all(list(self._feeding))
            add_listener(self._fed, lambda _: internal_executor.post(self, self._pool.close))

    def terminate(self) -> None:
        self._fed, terminated = Promise.resolve(None), self._pool.terminate()
        if not IN_BROWSER:
            terminated.result()

    def join(self) -> None:
        if self._fed is None:
            raise ValueError("Pool is still running")
        self._fed.result()
        self._pool.close().result()
        self._lane.finish()

    def __enter__(self) -> Self:
        self._require_running()
        return self

    def __exit__(self, *_: object) -> None:
        self.terminate()

    def _require_running(self) -> None:
        if self._fed:
            raise ValueError("Pool not running")


def _validate_chunksize(size: int) -> int:
    if size < 1:
        raise ValueError(f"Chunksize must be 1+, not {size}")
    return operator.index(size)
