"""`Queue`: a job queue on which tasks and workflows are declared."""

import inspect
from collections.abc import Callable, Coroutine, Mapping
from functools import cached_property, partial
from types import MappingProxyType
from typing import Any, ParamSpec, Protocol, TypedDict, TypeVar, Unpack, overload

from anyworker.queue.client import QueueClient
from anyworker.queue.options import (
    Duration,
    HandlerPool,
    build_rate,
    encode_type,
    validate_backoff,
    validate_pool,
)
from anyworker.queue.queue import JobQueue
from anyworker.tasks.signatures import TypedSignature, get_function_name
from anyworker.tasks.submitter import TaskDefinition, TaskOptions
from anyworker.tasks.task import AsyncTask, RunOptions, Task

P = ParamSpec("P")
R = TypeVar("R")


class WorkflowOptions(TypedDict, total=False):
    name: str
    attempts: int
    priority: int
    timeout: Duration | None
    backoff: Callable[[int], Duration] | Duration | None
    rate: tuple[int, Duration] | None


class DeclarationOptions(WorkflowOptions, total=False):
    pool: HandlerPool | None


class WorkflowDecorator(Protocol):
    def __call__(self, function: Callable[P, Coroutine[Any, Any, R]], /) -> AsyncTask[P, R]: ...


class TaskDecorator(Protocol):
    @overload
    def __call__(self, function: Callable[P, Coroutine[Any, Any, R]], /) -> AsyncTask[P, R]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> Task[P, R]: ...


class Queue(JobQueue):
    __doc__ = JobQueue.__doc__

    @cached_property
    def _tasks(self) -> dict[str, Task[..., Any]]:
        return {}

    @property
    def tasks(self) -> Mapping[str, Task[..., Any]]:
        """The tasks and workflows that have been declared, by name."""
        return MappingProxyType(self._tasks)

    @overload
    def task(
        self, function: Callable[P, Coroutine[Any, Any, R]], /, **options: Unpack[DeclarationOptions]
    ) -> AsyncTask[P, R]: ...
    @overload
    def task(self, function: Callable[P, R], /, **options: Unpack[DeclarationOptions]) -> Task[P, R]: ...
    @overload
    def task(self, /, **options: Unpack[DeclarationOptions]) -> TaskDecorator: ...
    def task(self, function: Any = None, /, **options: Any) -> Any:
        """A decorator that makes a function a type of job, converting values by its annotations.

        name: the type of its jobs. The default is the function's name.
        attempts, priority, timeout: as for `add`. backoff, rate, pool: as for `Worker.register`.
        """
        declare = partial(self._declare, is_workflow=False, options=options)
        return declare if function is None else declare(function)

    @overload
    def workflow(
        self, function: Callable[P, Coroutine[Any, Any, R]], /, **options: Unpack[WorkflowOptions]
    ) -> AsyncTask[P, R]: ...
    @overload
    def workflow(self, /, **options: Unpack[WorkflowOptions]) -> WorkflowDecorator: ...
    def workflow(self, function: Any = None, /, **options: Any) -> Any:
        """As `task`, for an async function that resumes after a crash from its stored history."""
        declare = partial(self._declare, is_workflow=True, options=options)
        return declare if function is None else declare(function)

    def _declare(self, function: Any, is_workflow: bool, options: dict[str, Any]) -> Task[..., Any]:
        known_names = (WorkflowOptions if is_workflow else DeclarationOptions).__optional_keys__
        if unknown_names := sorted(options.keys() - known_names):
            raise TypeError(f"{unknown_names[0]!r} is not among the options {', '.join(sorted(known_names))}")
        _validate_function(function, is_workflow)
        name = options.get("name", get_function_name(function))
        encoded_name = encode_type(name)
        if name in self._tasks:
            raise ValueError(
                f"The queue {self.name!r} has a task named {name!r} already. Give this one a `name`."
            )
        validate_pool(pool := options.get("pool"))
        rate = None if options.get("rate") is None else build_rate(name, options["rate"])
        signature = TypedSignature(function, name)
        task: Task[..., Any] = (AsyncTask if inspect.iscoroutinefunction(function) else Task)(
            function,
            TaskDefinition(name, signature, is_workflow, self, self._watcher),
            TaskOptions(**{key: value for key, value in options.items() if key in TaskOptions._fields}),
            RunOptions(pool, rate, validate_backoff(options.get("backoff"))),
        )
        self._tasks[name] = task
        self._client.result_loaders[encoded_name] = lambda value: signature.result_converter.load(
            value, "the result"
        )
        return task


def get_client(queue: Queue) -> QueueClient:
    return queue._client


def _validate_function(function: Any, is_workflow: bool) -> None:
    if not callable(function):
        raise TypeError(
            f"The decorator takes a function, and options by keyword such as name=, not {function!r:.80}"
        )
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError(f"{get_function_name(function)} is a generator, and a task must return its result")
    if is_workflow and not inspect.iscoroutinefunction(function):
        raise TypeError(
            f"A workflow must be an `async def` function, which {get_function_name(function)} is not"
        )
