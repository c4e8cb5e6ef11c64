"""`Pool`: workers that run any function."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from math import inf
from typing import Any, TypeVar, cast

from anyworker.backends import native
from anyworker.backends.interface import Backend, Setup
from anyworker.pool import lifetime
from anyworker.pool.context_manager import WorkerContextManager
from anyworker.pool.engine import Engine, track_share
from anyworker.pool.job import DEFAULT_OPTIONS
from anyworker.pool.scheduler import PoolScheduler
from anyworker.pool.stats import PoolStats
from anyworker.pool.submitter import Submitter
from anyworker.promise.promise import Promise
from anyworker.serialization.encoder import Encoder
from anyworker.serialization.reducers import Reducer
from anyworker.validation import (
    validate_arguments,
    validate_callable,
    validate_integer,
    validate_names,
    validate_seconds,
)

T = TypeVar("T")

MAX_WORKERS = 1024


class Pool(Submitter, WorkerContextManager):
    """Workers start as jobs need them, and are replaced when they die.

    workers: the most that run at once. The default is the number of CPUs that this process may use.
    initializer, initargs: each worker calls `initializer(*initargs)` before its first job.
    max_jobs_per_worker: a worker is replaced after this many jobs.
    idle_timeout: a worker ends after this many seconds without a job.
    packages: Pyodide packages for workers to load, besides the caller's. CPython ignores it.
    """

    _keeps_job_changes = False

    def __init__(
        self,
        workers: int | None = None,
        *,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        max_jobs_per_worker: int | None = None,
        idle_timeout: float | None = None,
        packages: Sequence[str] = (),
    ) -> None:
        limit = native.count_usable_cpus() if workers is None else workers
        limit = validate_integer("workers", limit, 1, MAX_WORKERS)
        max_jobs, idle_seconds = inf, inf
        if max_jobs_per_worker is not None:
            max_jobs = validate_integer("max_jobs_per_worker", max_jobs_per_worker, 1)
        if idle_timeout is not None:
            idle_seconds = validate_seconds("idle_timeout", idle_timeout)
        initargs = validate_arguments("initargs", initargs)
        if initializer is not None or initargs:
            validate_callable("initializer", initializer)

        backend = self._choose_backend(limit, validate_names("packages", packages))
        encoder = Encoder(backend.attach)
        call = encoder.encode_initializer(initializer, initargs) if initializer else None
        setup = Setup(call, self._keeps_job_changes)
        engine = Engine(
            backend, setup, partial(PoolScheduler, limit, backend.capabilities, max_jobs, idle_seconds)
        )
        super().__init__(engine, encoder, lifetime.Owner(engine), DEFAULT_OPTIONS, None)

    def _choose_backend(self, workers: int, packages: list[str]) -> Backend:
        return native.create_backend(workers, packages)

    def __repr__(self) -> str:
        return f"<Pool of {self.workers} workers{', closed' if self.closed else ''}>"

    def __reduce__(self) -> Any:
        raise TypeError("a Pool stays with its caller. A job that needs one can make its own")

    @property
    def workers(self) -> int:
        """The most workers that run at once."""
        return self._engine.supervisor.limit

    def start(self) -> Promise[None]:
        """Start every worker now, instead of on demand. Resolves when they are ready."""
        return self._engine.start()

    def share(self, value: T) -> T:
        """A handle that stands for `value` anywhere in a job's arguments, and crosses once per worker.

        It is typed as the value so that calls check, but in the caller it is only a handle.
        """
        track_share(handle := self._encoder.encode_shared(value))
        return cast(T, handle)

    def pause(self) -> Promise[None]:
        """Hold the jobs that are submitted from now on. Resolves when the earlier ones are done."""
        with self._engine.lock:
            scheduler = self._engine.scheduler
            if not self.closed:
                scheduler.pause(next(self._engine.sequence_numbers))
            return self._engine.join(scheduler.paused_after)

    def resume(self) -> None:
        self._engine.release_held_jobs()

    def join(self) -> Promise[None]:
        """Resolves when every job submitted so far is done, whether or not it failed."""
        return self._engine.join()

    def stats(self) -> PoolStats:
        return self._engine.get_stats()

    def close(self) -> Promise[None]:
        """Refuse new jobs, finish the others, and then end the workers."""
        return self._engine.close()

    def terminate(self) -> Promise[None]:
        """End the workers now. Unfinished jobs fail with `Terminated`."""
        return self._engine.terminate()


def add_reducers(pool: Pool, reducers: dict[type, Reducer]) -> None:
    """For adapters: how this pool pickles values of exactly these types."""
    pool._encoder.reducers.update(reducers)


class StandardPool(Pool):
    """For the drop-ins: a global that a job assigns lasts in its worker, as with the standard classes."""

    _keeps_job_changes = True
