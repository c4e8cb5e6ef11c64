"""`concurrent.futures.ProcessPoolExecutor`, on a `Pool`."""

import operator
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from itertools import repeat
from typing import Any, ParamSpec, TypeVar

from anyworker.compat.future import Future
from anyworker.compat.options import (
    Lane,
    check_context,
    flatten_chunks,
    in_chunks,
    make_callable,
    run_chunk,
    validate_initializer,
    validate_worker_count,
)
from anyworker.pool.pool import StandardPool

__all__ = ["ProcessPoolExecutor"]

P = ParamSpec("P")
R = TypeVar("R")


class ProcessPoolExecutor(Executor):
    def __init__(
        self,
        max_workers: int | None = None,
        mp_context: Any = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        *,
        max_tasks_per_child: int | None = None,
    ) -> None:
        if max_workers is not None and max_workers <= 0:
            raise ValueError("max_workers must be greater than 0")
        check_context("mp_context", mp_context)
        validate_initializer(initializer)
        if max_tasks_per_child is not None:
            if not isinstance(max_tasks_per_child, int):
                raise TypeError("max_tasks_per_child must be an integer")
            if max_tasks_per_child <= 0:
                raise ValueError("max_tasks_per_child must be >= 1")
        self._pool = StandardPool(
            validate_worker_count("max_workers", max_workers),
            initializer=initializer,
            initargs=() if initializer is None else tuple(initargs),
            max_jobs_per_worker=max_tasks_per_child and int(max_tasks_per_child),
        )
        self._max_workers = self._pool.workers  # dask reads it.
        self._lane = Lane()
        self._unfinished: dict[Future[Any], None] = {}

    def submit(self, fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        if self._pool.closed:
            raise RuntimeError("cannot schedule new futures after shutdown")
        return Future(self._pool.submit(make_callable(fn), *args, **kwargs), self._lane, self._unfinished)

    def map(
        self,
        fn: Callable[..., R],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        **options: Any,  # `buffersize`, where the standard library has it.
    ) -> Iterator[R]:
        if chunksize < 1:
            raise ValueError("chunksize must be >= 1.")
        if operator.index(chunksize) == 1:
            return super().map(fn, *iterables, timeout=timeout, **options)
        spread = len(iterables) != 1
        chunks = in_chunks(zip(*iterables, strict=False) if spread else iterables[0], chunksize)
        return flatten_chunks(
            super().map(run_chunk, repeat(fn), chunks, repeat(spread), timeout=timeout, **options)
        )

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        if cancel_futures:
            for future in reversed(self._unfinished.copy()):
                future.cancel()
        closed = self._pool.close()
        if wait:
            closed.result()
            self._lane.finish()

    def terminate_workers(self) -> None:
        self.shutdown(wait=False, cancel_futures=True)
        self._pool.terminate()

    kill_workers = terminate_workers
