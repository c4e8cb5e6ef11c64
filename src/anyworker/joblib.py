"""Importing this gives joblib the backend "anyworker"."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from joblib import register_parallel_backend
from joblib._parallel_backends import (
    AutoBatchingMixin,
    FallbackToBackend,
    ParallelBackendBase,
    SequentialBackend,
)

from anyworker.backends.native import count_usable_cpus
from anyworker.compat.future import Broken
from anyworker.compat.joblib_worker import Environment, initialize_worker
from anyworker.compat.options import Lane, validate_initializer
from anyworker.errors import WorkerLost
from anyworker.pool.pool import Pool, add_reducers
from anyworker.promise import blocking
from anyworker.promise.promise import Promise, add_consumer, add_listener, get_rejection
from anyworker.runtime import IN_BROWSER
from anyworker.validation import validate_seconds

NAME = "anyworker"
IDLE_SECONDS = 300
OPTION_NAMES = {"idle_worker_timeout", "initargs", "initializer", "max_nbytes", "mmap_mode", "temp_folder"}


class _PoolSettings(NamedTuple):
    worker_count: int
    idle_timeout: float
    variables: dict[str, str]
    initializer: Callable[..., object] | None
    initargs: tuple[Any, ...]


_cached_pool: tuple[_PoolSettings, Pool] | None = None


def _get_pool(settings: _PoolSettings) -> Pool:
    """Programs call `Parallel` repeatedly, and expect warm workers. A replaced pool closes once unused."""
    global _cached_pool
    with suppress(ValueError, RuntimeError):  # Arrays and tensors in `initargs` compare to no single bool.
        if (cached := _cached_pool) and cached[0] == settings:
            return cached[1]
    environment = Environment(settings.variables)
    pool = Pool(
        settings.worker_count,
        initializer=partial(initialize_worker, environment, settings.initializer, settings.initargs),
        idle_timeout=settings.idle_timeout,
    )
    _cached_pool = settings, pool
    return pool


class Backend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    supports_retrieve_callback = True
    supports_inner_max_num_threads = True

    def __init__(
        self, nesting_level: int | None = None, inner_max_num_threads: int | None = None, **options: Any
    ) -> None:
        super().__init__(nesting_level=nesting_level, inner_max_num_threads=inner_max_num_threads)
        self._default_options = options  # joblib 1.4's base class does not accept them.
        self._memmaps: Any = None
        self._array_files: object = None

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs == 0 in Parallel has no meaning")
        return 1 if n_jobs is None else n_jobs if n_jobs > 0 else max(count_usable_cpus() + 1 + n_jobs, 1)

    def configure(self, n_jobs: int = 1, parallel: Any = None, **options: Any) -> int:
        if unknown := sorted(self._default_options.keys() - OPTION_NAMES):
            raise ValueError(
                f"The backend {NAME!r} has no option {', '.join(unknown)}. "
                f"Its options are {', '.join(sorted(OPTION_NAMES))}"
            )
        if (worker_count := self.effective_n_jobs(n_jobs)) == 1:  # joblib then warns of an unused `timeout`.
            raise FallbackToBackend(SequentialBackend(nesting_level=self.nesting_level))
        blocking.require_blocking()
        self.parallel, self._lane = parallel, Lane()
        self._options = self._default_options | options
        self._unfinished: dict[Promise[Any], object] = {}  # Each with the array files that it needs.
        self._pool = _get_pool(self._make_settings(worker_count))
        if sys.modules.get("numpy"):  # joblib imports it, if it is installed.
            from anyworker.compat import memmaps

            self._memmaps = memmaps
            add_reducers(self._pool, dict.fromkeys(memmaps.ARRAY_TYPES, memmaps.reduce_argument))
        return worker_count

    def _make_settings(self, worker_count: int) -> _PoolSettings:
        validate_initializer(initializer := self._options.get("initializer"))
        if (idle_timeout := self._options.get("idle_worker_timeout")) is None:
            idle_timeout = IDLE_SECONDS
        variables = {}  # Without a limit, the pool divides the CPUs among its workers, as loky does.
        if self.inner_max_num_threads is not None:
            variables = dict.fromkeys(self.MAX_NUM_THREADS_VARS, str(self.inner_max_num_threads))
        initargs = tuple(self._options.get("initargs", ())) if initializer else ()
        idle_timeout = validate_seconds("idle_worker_timeout", idle_timeout)
        return _PoolSettings(worker_count, idle_timeout, variables, initializer, initargs)

    def start_call(self) -> None:
        """Each call has its own files, since the caller may change an array between calls."""
        max_nbytes, mmap_mode = self._options.get("max_nbytes"), self._options.get("mmap_mode")
        if self._memmaps and not IN_BROWSER and max_nbytes is not None and mmap_mode is not None:
            directory = self._options.get("temp_folder") or os.environ.get("JOBLIB_TEMP_FOLDER")
            self._array_files = self._memmaps.ArrayFiles(max_nbytes, mmap_mode, directory)

    def stop_call(self) -> None:
        self._array_files = None

    def submit(self, func: Callable[[], Any], callback: Callable[[Promise[Any]], object]) -> Promise[Any]:
        token = (files := self._array_files) and self._memmaps.current_files.set(files)
        try:
            promise = self._pool.submit(func)
        finally:
            if token:
                self._memmaps.current_files.reset(token)
        self._unfinished[promise] = files
        add_listener(promise, self._unfinished.pop)
        add_consumer(promise, lambda _: self._lane.post(lambda: callback(promise)))
        return promise

    apply_async = submit  # Its name before joblib 1.5.

    def retrieve_result_callback(self, promise: Promise[Any]) -> Any:
        if isinstance(
            error := get_rejection(promise), WorkerLost
        ):  # loky's error is a BrokenProcessPool too.
            raise Broken(str(error)) from error.__cause__
        return promise.result()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        for promise in self._unfinished.copy():
            promise.cancel()

    def terminate(self) -> None:
        self.reset_batch_stats()

    def get_nested_backend(self) -> Any:
        if IN_BROWSER:  # The usual one needs threads.
            return SequentialBackend(nesting_level=(self.nesting_level or 0) + 1), None
        return super().get_nested_backend()


register_parallel_backend(NAME, Backend)
