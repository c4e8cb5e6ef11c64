"""Runs one attempt's handler: inside its middleware, and on the loop, on a thread or in a pool."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from inspect import isawaitable
from typing import Any, NamedTuple, TypeVar

from anyworker.errors import Closed, JobTimeout, Terminated
from anyworker.queue.attempt import Attempt, Backoff
from anyworker.queue.compose import Step
from anyworker.queue.job import Job
from anyworker.queue.threads import HandlerThreads
from anyworker.runtime import IN_BROWSER
from anyworker.stores.records import Rate

T = TypeVar("T")

CallNext = Callable[..., Awaitable[Any]]
Middleware = Callable[[Job, CallNext], Awaitable[Any]]
JobFunction = Callable[["HandlerRunner", Attempt, Job], Awaitable[Any]]


class Registration(NamedTuple):
    """How a worker runs the jobs of one type."""

    run: JobFunction
    rate: Rate | None
    backoff: Backoff | None


class PoolClosed(Exception):
    """The job is not at fault."""


class HandlerRunner:
    """It lasts as long as one run of a worker."""

    def __init__(self, middleware: Sequence[Middleware], is_stopping: Callable[[], bool]) -> None:
        self.is_stopping = is_stopping
        self._middleware = middleware
        self._resources: dict[type, Any] = {}
        self.threads = self.get_resource(HandlerThreads)

    def get_resource(self, resource_type: type[T]) -> T:
        """This runner's one instance of a class that has a `close` method."""
        if resource_type not in self._resources:
            self._resources[resource_type] = resource_type()
        return self._resources[resource_type]  # type: ignore[no-any-return]

    def close(self) -> None:
        for resource in self._resources.values():
            resource.close()

    def run(self, attempt: Attempt, function: JobFunction) -> Awaitable[Any]:
        return self._run_middleware(attempt, function, 0, attempt.job)

    def _run_middleware(
        self, attempt: Attempt, function: JobFunction, index: int, job: Job
    ) -> Awaitable[Any]:
        if index < len(self._middleware):
            run_next = partial(self._run_middleware, attempt, function, index + 1)
            return self._middleware[index](job, lambda job=job: run_next(job))
        running, timeout_ms = function(self, attempt, job), attempt.record.timeout_ms
        return running if timeout_ms is None else apply_timeout(running, timeout_ms / 1000, "job")

    def call(
        self, attempt: Attempt, step: Step, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Awaitable[Any]:
        assert step.function
        if step.pool is not None:
            return _call_in_pool(attempt, step, args, kwargs)
        if step.is_async:
            return step.function(*args, **kwargs)  # type: ignore[no-any-return]
        return self._call_plain(attempt, step.function, args, kwargs)

    async def _call_plain(
        self, attempt: Attempt, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        if IN_BROWSER:
            value = function(*args, **kwargs)
        else:
            call = attempt.thread_call = self.threads.submit(function, args, kwargs)
            cancellation = None
            # A thread cannot be stopped, so the lease is held until it returns, unless the job is released.
            while not call.is_done and not (cancellation and attempt.is_settled):
                try:
                    await self.threads.wait(call)
                except asyncio.CancelledError as error:
                    cancellation = error
            if cancellation is not None:
                raise cancellation
            if call.error is not None:
                raise call.error
            value = call.value
        return await value if value is not None and isawaitable(value) else value


def run_handler(step: Step, runner: HandlerRunner, attempt: Attempt, job: Job) -> Awaitable[Any]:
    return runner.call(attempt, step, (job,), {})


async def apply_timeout(running: Awaitable[Any], seconds: float, subject: str) -> Any:
    try:
        async with asyncio.timeout(seconds) as timeout:
            return await running
    except TimeoutError:
        if not timeout.expired():
            raise
    raise JobTimeout(f"The {subject} ran past its timeout of {seconds:g} s")


async def _call_in_pool(attempt: Attempt, step: Step, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    try:
        return await step.pool.submit(step.function, *args, **kwargs).on_progress(attempt.report_progress)
    except (Closed, Terminated):
        if step.pool.closed:
            raise PoolClosed from None
        raise
