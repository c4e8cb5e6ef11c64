"""`Task`: a function that has been declared on a queue, and how a worker runs its jobs."""

import sys
from collections.abc import Callable, Coroutine, Sequence
from functools import partial, update_wrapper
from inspect import iscoroutinefunction
from typing import Any, NamedTuple, ParamSpec, TypeVar

from anyworker.errors import Fail, SerializationError
from anyworker.queue.attempt import Attempt, Backoff
from anyworker.queue.compose import Step
from anyworker.queue.execution import HandlerRunner, Registration
from anyworker.queue.job import Job
from anyworker.queue.queue import JobQueue
from anyworker.stores.records import Rate
from anyworker.tasks.program import WorkflowJob
from anyworker.tasks.submitter import DEPTH_HEADER, TaskDefinition, TaskOptions, TaskSubmitter
from anyworker.tasks.workflow_run import WorkflowRun

P = ParamSpec("P")
R = TypeVar("R")


class RunOptions(NamedTuple):
    """The options that a worker applies."""

    pool: Any
    rate: Rate | None
    backoff: Backoff | None


class Task(TaskSubmitter[P, R]):
    """Calling it calls the function, here and now."""

    def __init__(
        self,
        function: Callable[..., Any],
        definition: TaskDefinition,
        options: TaskOptions,
        run_options: RunOptions,
    ) -> None:
        update_wrapper(self, function, ("__module__", "__name__", "__qualname__", "__doc__"), ())
        super().__init__(definition, options)
        self._function, self._run_options = function, run_options

    @property
    def name(self) -> str:
        """The type of its jobs."""
        return self._definition.name

    @property
    def queue(self) -> JobQueue:
        return self._definition.queue

    def __repr__(self) -> str:
        return f"<{'Workflow' if self._definition.is_workflow else 'Task'} {self.name!r} of {self.queue!r}>"

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._function(*args, **kwargs)  # type: ignore[no-any-return]

    def __reduce__(self) -> Any:
        """For a pool. A queue cannot be copied, so a task that cannot be imported travels as its function."""
        name = getattr(self, "__qualname__", "")
        if self.__module__ != "__main__" and getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        return partial, (self._function,)

    def build_registration(self, pool: Any, rate: Rate | None, backoff: Backoff | None) -> Registration:
        """For `Worker.register`. Each argument that is not None replaces the task's own option."""
        own, is_workflow = self._run_options, self._definition.is_workflow
        if is_workflow and pool is not None:
            raise TypeError(f"The workflow {self.name!r} takes no pool. Give it to a step, or to a task.")
        self._definition.signature.resolve_annotations()  # Or each job would fail for the worker's fault.
        pool = own.pool if pool is None else pool
        step = Step(
            self.name, self._function if pool is None else self, pool, iscoroutinefunction(self._function)
        )
        run = self._run_workflow if is_workflow else partial(self._run_task, step)
        return Registration(run, rate or own.rate, backoff or own.backoff)

    def _load_arguments(self, job: Job) -> tuple[Sequence[Any], dict[str, Any]]:
        try:
            return self._definition.signature.load_arguments(job.data)
        except TypeError as error:
            raise Fail(f"The job's data does not fit {self.name}(): {error}") from None

    def _dump_result(self, value: Any) -> Any:
        try:
            return self._definition.signature.result_converter.dump(value, "the result", False)
        except TypeError as error:
            raise SerializationError(str(error)) from None

    async def _run_task(self, step: Step, runner: HandlerRunner, attempt: Attempt, job: Job) -> Any:
        return self._dump_result(await runner.call(attempt, step, *self._load_arguments(job)))

    async def _run_workflow(self, runner: HandlerRunner, attempt: Attempt, job: Job) -> Any:
        def create_coroutine() -> Coroutine[Any, Any, Any]:
            args, kwargs = self._load_arguments(job)
            return self._function(*args, **kwargs)  # type: ignore[no-any-return]

        depth = job.headers.get(DEPTH_HEADER)
        parent = WorkflowJob(attempt.record, attempt.client, self._client, depth if type(depth) is int else 0)
        value = await WorkflowRun(runner, attempt).run(parent, create_coroutine)
        return None if attempt.suspension else self._dump_result(value)


class AsyncTask(Task[P, R]):
    """A task whose function is async. It differs only for type checkers."""

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, R]:  # type: ignore[override]
        return self._function(*args, **kwargs)  # type: ignore[no-any-return]
