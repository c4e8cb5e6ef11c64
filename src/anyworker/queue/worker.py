"""`Worker`: takes jobs from queues, and runs the handlers that are registered for their types."""

import asyncio
import inspect
import os
import signal
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, asynccontextmanager, suppress
from functools import partial
from math import inf
from typing import Any, NamedTuple, Protocol, Self, TypeVar, cast, overload, runtime_checkable

from anyworker.errors import AnyworkerError, Cancelled
from anyworker.promise.promise import Promise
from anyworker.queue.attempt import Backoff
from anyworker.queue.compose import Composition, Handler, flatten_steps
from anyworker.queue.composed_job import run_composed_job
from anyworker.queue.consumer import GRACE_SECONDS, ConsumerLoop, ConsumerOptions, Registrations
from anyworker.queue.execution import Middleware, Registration, run_handler
from anyworker.queue.options import (
    Duration,
    HandlerPool,
    build_rate,
    encode_type,
    validate_backoff,
    validate_pool,
)
from anyworker.queue.queue import JobQueue
from anyworker.runtime import IN_BROWSER
from anyworker.stores.records import Rate
from anyworker.stores.remote.protocol import MAX_TYPE_COUNT
from anyworker.validation import validate_callable, validate_flag, validate_integer, validate_range

H = TypeVar("H", bound=Callable[..., Any] | Composition)
D = TypeVar("D", bound="DeclaredTask")

Queues = JobQueue | str | Sequence[JobQueue] | None
Lifespan = Callable[[], AbstractAsyncContextManager[Any] | AbstractContextManager[Any]]


@runtime_checkable
class DeclaredTask(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def queue(self) -> JobQueue: ...
    def build_registration(self, pool: Any, rate: Rate | None, backoff: Backoff | None) -> Registration:
        """Each argument that is not None replaces the task's own option."""


class TaskSource(Protocol):
    @property
    def tasks(self) -> Mapping[str, DeclaredTask]: ...


class _Entry(NamedTuple):
    target: Callable[..., Any] | Composition | DeclaredTask
    pool: Any
    rate: Rate | None
    backoff: Backoff | None


class Worker:
    """concurrency: the maximum number of jobs that it runs at once.

    lifespan: a function that returns a context manager, plain or async. It is entered on the worker's event
        loop before the first claim, and exited after the last job.
    middleware: functions `async (job, call_next)` that wrap each attempt, the first outermost.
    """

    def __init__(
        self, concurrency: int = 8, *, lifespan: Lifespan | None = None, middleware: Iterable[Middleware] = ()
    ) -> None:
        self.concurrency = validate_integer("concurrency", concurrency, 1, 100_000)
        if lifespan is not None:
            validate_callable("lifespan", lifespan)
        if not isinstance(middleware, Iterable):
            raise TypeError(f"middleware must be a list of functions, not {middleware!r:.80}")
        self._lifespan, self._middleware = lifespan, tuple(middleware)
        for index, function in enumerate(self._middleware):
            validate_callable(f"middleware[{index}]", function)
        self._entries: dict[str, _Entry] = {}  # By type.
        self._consumer: ConsumerLoop | None = None

    @property
    def is_running(self) -> bool:
        """True from `start` until it has stopped."""
        return self._consumer is not None and not self._consumer.stopped.done()

    @property
    def task_queues(self) -> list[JobQueue]:
        """The queues of its tasks, in the order of registration."""
        tasks = [each.target for each in self._entries.values() if isinstance(each.target, DeclaredTask)]
        return list(dict.fromkeys(task.queue for task in tasks))

    @overload
    def register(
        self,
        type: str,
        handler: H,
        *,
        pool: HandlerPool | None = None,
        rate: tuple[int, Duration] | None = None,
        backoff: Callable[[int], Duration] | Duration | None = None,
    ) -> H: ...
    @overload
    def register(
        self,
        type: str,
        *,
        pool: HandlerPool | None = None,
        rate: tuple[int, Duration] | None = None,
        backoff: Callable[[int], Duration] | Duration | None = None,
    ) -> Callable[[H], H]: ...
    @overload
    def register(
        self,
        type: D,
        *,
        pool: HandlerPool | None = None,
        rate: tuple[int, Duration] | None = None,
        backoff: Callable[[int], Duration] | Duration | None = None,
    ) -> D: ...
    def register(
        self, type: Any, handler: Any = ..., *, pool: Any = None, rate: Any = None, backoff: Any = None
    ) -> Any:
        """Have `handler(job)` run the jobs of this type. With no handler, this is a decorator.

        Given a task or a workflow in place of both, it runs the jobs of that.
        With a `pool` it runs there, on another core, where a timeout really stops it.
        With `rate=(10, 1.0)`, at most 10 start in any second, among all workers that give this rate.
        `backoff` is the delay before a retry, or a function from the number of failed attempts to that delay.
        """
        if isinstance(type, DeclaredTask) and handler is ...:
            return self.register(type.name, cast(Any, type), pool=pool, rate=rate, backoff=backoff)
        encode_type(type)
        validate_pool(pool)
        entry = _Entry(
            handler, pool, None if rate is None else build_rate(type, rate), validate_backoff(backoff)
        )
        if handler is ...:
            return lambda function: self.register(type, function, pool=pool, rate=rate, backoff=backoff)
        if isinstance(handler, DeclaredTask):
            self._check_task(type, handler)
        elif not isinstance(handler, Composition):
            validate_callable("handler", handler)
        if type not in self._entries and len(self._entries) >= MAX_TYPE_COUNT:
            raise ValueError(f"A worker can have at most {MAX_TYPE_COUNT:,} types")
        if self._consumer and self.is_running:
            self._consumer.set_registrations(_build_registrations(self._entries | {type: entry}))
        self._entries[type] = entry
        return handler

    def _check_task(self, job_type: str, task: DeclaredTask) -> None:
        other = self._entries[job_type].target if job_type in self._entries else task
        if isinstance(other, DeclaredTask) and other.queue.name != task.queue.name:
            raise ValueError(
                f"The queues {other.queue.name!r} and {task.queue.name!r} both have a task named "
                f"{job_type!r}, which one worker cannot tell apart. Give one of them another `name`."
            )

    def register_tasks(self, queue: TaskSource) -> None:
        """Register each task and workflow that has been declared on `queue`."""
        if not isinstance(queue, JobQueue):
            raise TypeError(f"queue must be a Queue, not {queue!r:.80}")
        for task in queue.tasks.values():
            self.register(task)

    @staticmethod
    def compose(steps: Iterable[Any]) -> Composition:
        """A handler made of functions, registered types' names, compositions and "progress:message"."""
        return Composition(steps)

    def start(self, queue: Queues = None, *, burst: bool = False) -> Promise[None]:
        """Resolves once it is connected. It runs on this event loop, or with none, on a library thread.

        Of several queues, it takes from an earlier one whenever that has work. The default is the queues of
        its tasks, or else the default queue.
        With `burst`, it stops once no job is running or due.
        """
        if self.is_running:
            raise RuntimeError("This worker is running already")
        lifespan = self._enter_lifespan if self._lifespan else None
        options = ConsumerOptions(self.concurrency, self._middleware, lifespan, validate_flag("burst", burst))
        watchers = [each._watcher for each in _to_queues(queue, self.task_queues)]
        self._consumer = ConsumerLoop(watchers, _build_registrations(self._entries), options)
        return self._consumer.connected

    @asynccontextmanager
    async def _enter_lifespan(self) -> AsyncIterator[None]:
        assert self._lifespan
        manager = self._lifespan()
        if isinstance(manager, AbstractAsyncContextManager):
            async with manager:
                yield
        elif isinstance(manager, AbstractContextManager):
            with manager:
                yield
        else:
            if inspect.iscoroutine(manager):
                manager.close()
            raise TypeError(
                f"lifespan must return a context manager, not {manager!r:.80}. "
                "Decorate it with contextlib.asynccontextmanager."
            )

    def stop(self, grace: Duration = GRACE_SECONDS) -> Promise[None]:
        """Claim no more. Jobs that still run after `grace` are released, at no cost in attempts."""
        seconds = validate_range("grace", grace, 0, inf)
        return self._consumer.stop(seconds) if self._consumer else Promise.resolve(None)

    close = stop

    def join(self) -> Promise[None]:
        """Resolves once it has stopped."""
        return self._consumer.join() if self._consumer else Promise.resolve(None)

    def run(self, queue: Queues = None, grace: Duration = GRACE_SECONDS, *, burst: bool = False) -> None:
        """As `start`, but blocks until SIGTERM, Ctrl-C or `stop()`. A second signal ends the grace.

        A third one ends the process.
        """
        if IN_BROWSER:
            raise RuntimeError("A browser cannot block: use `await worker.start(queue)`")
        graces = [validate_range("grace", grace, 0, inf), 0]
        previous_handlers: dict[int, Any] = {}

        async def run_until_stopped() -> None:
            started, loop = self.start(queue, burst=burst), asyncio.get_running_loop()
            process_id = os.getpid()

            def handle_signal(number: int, _: object) -> None:
                if os.getpid() == process_id and graces and not loop.is_closed():
                    loop.call_soon_threadsafe(self.stop, graces.pop(0))
                else:  # A handler has forked, or stopping hangs.
                    signal.signal(number, signal.SIG_DFL)
                    signal.raise_signal(number)

            with suppress(ValueError):  # Only the main thread gets signals.
                for number in signal.SIGINT, signal.SIGTERM:
                    previous_handlers[number] = signal.signal(number, handle_signal)
            with suppress(Cancelled):  # It was stopped before it had connected.
                await started
            await self.join()
            if self._consumer and self._consumer.error:
                raise AnyworkerError("The worker has stopped after an error") from self._consumer.error

        try:
            asyncio.run(run_until_stopped())
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self.stop(0 if kind else GRACE_SECONDS).result()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, *_: object) -> None:
        await self.stop(0 if kind else GRACE_SECONDS)


def _to_queues(queue: Queues, task_queues: list[JobQueue]) -> Sequence[JobQueue]:
    if isinstance(queue, JobQueue):
        return [queue]
    if queue is None and task_queues:
        return task_queues
    if not isinstance(queue, list | tuple):
        names = dict.fromkeys(each.name for each in task_queues) or ["default"]
        return [JobQueue(name, queue) for name in names]  # type: ignore[arg-type]
    if not queue or not all(isinstance(each, JobQueue) for each in queue):
        raise TypeError("queue must be a Queue, a store's URL, or a non-empty list of Queue objects")
    return queue


def _build_registrations(entries: dict[str, _Entry]) -> Registrations:
    handlers = {
        job_type: Handler(entry.target, entry.pool)
        for job_type, entry in entries.items()
        if not isinstance(entry.target, DeclaredTask)
    }
    registrations = {}
    for job_type, (target, pool, rate, backoff) in entries.items():
        if isinstance(target, DeclaredTask):
            registration = target.build_registration(pool, rate, backoff)
        elif isinstance(target, Composition):
            registration = Registration(
                partial(run_composed_job, flatten_steps(job_type, handlers)), rate, backoff
            )
        else:
            registration = Registration(
                partial(run_handler, flatten_steps(job_type, handlers)[0]), rate, backoff
            )
        registrations[encode_type(job_type)] = registration
    return registrations
