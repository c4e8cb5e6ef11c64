"""One workflow's running code: it turns calls into operations, and deliveries into settled promises."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from contextvars import ContextVar, copy_context
from typing import Any, NamedTuple

from anyworker.errors import AllFailed, AnyworkerError, Cancelled, JobFailed, WorkflowError
from anyworker.promise.dispatch import get_private_loop
from anyworker.promise.promise import LoopResolver, Promise, has_consumers, is_handled
from anyworker.queue.attempt import Backoff
from anyworker.queue.client import QueueClient
from anyworker.queue.compose import Step
from anyworker.queue.options import to_milliseconds
from anyworker.queue.steps import StepRecord
from anyworker.stores import codec
from anyworker.stores.records import HistoryEntry, JobOptions, JobRecord
from anyworker.tasks.arguments import compute_digest
from anyworker.tasks.conversion import PLAIN_CONVERTER, Converter
from anyworker.tasks.loop import WorkflowLoop
from anyworker.tasks.replay import Delivery, Failure, Operation, Replay
from anyworker.worker import progress

Report = tuple[float, float | None, str]

running_step: ContextVar[str | None] = ContextVar("running_step", default=None)  # Its name.


class StepOptions(NamedTuple):
    attempts: int = 3
    backoff: Backoff | None = None
    timeout: float | None = None
    pool: Any = None


class StepCall(NamedTuple):
    step: Step
    args: Sequence[Any]
    kwargs: dict[str, Any]
    options: StepOptions


class ChildrenCall(NamedTuple):
    options: JobOptions
    data_texts: Sequence[str]
    is_map: bool
    requested_id: str | None  # Encoded.


class OperationResolver(LoopResolver[Any]):
    step_call: StepCall
    children_call: ChildrenCall
    on_addition: Callable[[], object] | None = None

    def __init__(self, program: "Program", operation: Operation, converter: Converter) -> None:
        super().__init__(program.loop)
        self.operation, self.converter, self._program = operation, converter, program

    def handle_cancel(self, error: BaseException) -> None:
        self._program.abandon(self.operation)


class WorkflowJob(NamedTuple):
    """What the operations need to know about the job that they belong to."""

    record: JobRecord
    client: QueueClient  # Its worker's.
    declaring_client: QueueClient  # That of the queue on which the workflow is declared.
    depth: int  # The number of workflows above it that wait for their children.


class Program:
    def __init__(self, job: WorkflowJob, replay: Replay, coroutine: Coroutine[Any, Any, Any]) -> None:
        self.job, self.replay = job, replay
        self.loop = WorkflowLoop(self.sleep)  # type: ignore[abstract] # It has no I/O methods.
        self.resolvers: dict[str, OperationResolver] = {}  # Of the pending operations, by key.
        self.children_calls: dict[str, ChildrenCall] = {}  # Of those that may have children to add.
        self.report: Report | None = None  # The latest from `aw.progress`.
        self._requested_ids: set[str] = set()
        self._failure_positions: dict[int, tuple[BaseException, int]] = {}  # By the id of the error.
        self._failed_promises: dict[str, Promise[Any]] = {}  # By key.
        self._fired_timer: Operation | None = None  # While it is being delivered.
        self._deadline: tuple[str, int] | None = (
            None  # The last timer that cancelled an operation, and its entry.
        )
        context = copy_context()
        context.run(progress.sink.set, self._keep_report)
        context.run(running_step.set, None)
        context.run(_current_program.set, self)
        self.main = self.loop.create_task(coroutine, context=context)
        self.main.add_done_callback(self._handle_end)

    def _handle_end(self, main: asyncio.Task[Any]) -> None:
        if not main.cancelled() and not main.exception():  # After a failure, a retry resumes the other tasks.
            self.loop.cancel_tasks()

    def _keep_report(self, report: Report) -> None:
        self.report = report

    def close(self) -> None:
        """Its `finally` blocks run, but nothing commits the operations that they call."""
        self.loop.close()

    @property
    def is_finished(self) -> bool:
        """After a return, its steps still have to end, unless they have lost a race."""
        if not self.main.done():
            return False
        if self.main.cancelled() or self.main.exception():
            return True
        return not any(
            each.kind == "step" and self._is_awaited(each) for each in self.replay.pending.values()
        )

    # Operations

    def _start(self, operation: Operation, converter: Converter = PLAIN_CONVERTER) -> OperationResolver:
        self.resolvers[operation.key] = resolver = OperationResolver(self, operation, converter)
        return resolver

    def abandon(self, operation: Operation) -> None:
        self.replay.abandon(operation)
        self.resolvers.pop(operation.key, None)
        if self._fired_timer:
            self._deadline = self._fired_timer.key, self.replay.position - 1

    def create_id(self) -> str:
        """It is unique among all jobs of the queue, and the same in every replay."""
        record = self.job.record
        return compute_digest((record.id, record.sequence, record.created_at, self.replay.create_key("id")))

    def run_step(self, call: StepCall, digest: str, converter: Converter) -> Promise[Any]:
        name = call.step.name
        resolver = self._start(self.replay.call("step", name, digest), converter)
        resolver.step_call = call
        return resolver.promise

    def sleep(self, duration: Any) -> Promise[None]:
        duration_ms = to_milliseconds("duration", duration)
        digest = compute_digest(("sleep", duration_ms))
        return self._start(self.replay.call("sleep", "sleep", digest, duration_ms)).promise

    def wait_for_signal(self, name: str, timeout_ms: int | None) -> Promise[Any]:
        digest = compute_digest(("signal", name, timeout_ms))
        return self._start(self.replay.call("signal", name, digest, timeout_ms)).promise

    def add_children(
        self, call: ChildrenCall, arguments_digest: str, converter: Converter, stops_at_failure: bool = True
    ) -> OperationResolver:
        name = codec.decode_name(call.options.type)
        digest = compute_digest(
            ("map" if call.is_map else "child", name, call.requested_id, arguments_digest)
        )
        if call.requested_id is not None:
            if call.requested_id in self._requested_ids:
                raise WorkflowError(
                    f"The workflow has used the id {codec.decode_name(call.requested_id)!r} twice"
                )
            self._requested_ids.add(call.requested_id)
        sizes = list(map(len, call.data_texts))
        resolver = self._start(
            self.replay.call("children", name, digest, None, sizes, stops_at_failure), converter
        )
        resolver.children_call = self.children_calls[resolver.operation.key] = call
        return resolver

    # Deliveries

    def apply(self, entries: Sequence[HistoryEntry]) -> None:
        self._run_until_idle()
        for entry in entries:
            self.replay.apply(entry)
            self._run_until_idle()

    def _run_until_idle(self) -> None:
        self.loop.run_until_idle()
        while delivery := self.replay.take_delivery(self._is_awaited):
            self._fired_timer = delivery.operation if delivery.operation.kind == "sleep" else None
            self._deliver(delivery)
            self.loop.run_until_idle()

    def _is_awaited(self, operation: Operation) -> bool:
        promise = self.resolvers[operation.key].promise
        return has_consumers(promise) or not is_handled(promise)

    def _deliver(self, delivery: Delivery) -> None:
        operation = delivery.operation
        resolver = self.resolvers[operation.key]
        if resolver.on_addition:
            resolver.on_addition()
            resolver.on_addition = None
        if not delivery.is_final:
            return
        del self.resolvers[operation.key]
        if operation.failure and operation.stops_at_failure:
            self._failed_promises[operation.key] = resolver.promise
            resolver.reject(self._create_error(operation, operation.failure))
            return
        self.children_calls.pop(operation.key, None)
        results, operation.results = operation.results, dict.fromkeys([0])  # Frees the texts.
        values = [self._load(resolver, results[index]) for index in range(len(results))]
        is_map = operation.kind == "children" and resolver.children_call.is_map
        resolver.fulfill(values if is_map else values[0])

    def _load(self, resolver: OperationResolver, result: str | Failure | None) -> Any:
        if isinstance(result, Failure):
            return self._create_error(resolver.operation, result)
        try:
            return resolver.converter.load(None if result is None else codec.decode(result), "the result")
        except (RecursionError, TypeError, ValueError) as error:
            raise WorkflowError(
                f"What is stored for {resolver.operation.name!r} cannot be used: {error}"
            ) from None

    def _create_error(self, operation: Operation, failure: Failure) -> Exception:
        name, child_id = operation.name, codec.decode_name(failure.child_id)
        error: Exception
        if failure.state == "timeout":
            seconds = (operation.duration_ms or 0) / 1000
            error = TimeoutError(f"The signal {name!r} did not arrive within {seconds:g} s")
        elif failure.state == "cancelled":
            error = Cancelled(f"Job {child_id!r} of type {name!r} was cancelled")
        elif failure.state == "taken":
            error = AnyworkerError(f"The id {child_id!r} belongs to an unfinished job outside this workflow")
        else:
            subject = f"Job {child_id!r} of type {name!r}" if child_id else f"Step {name!r}"
            error = JobFailed(f"{subject} failed. {''.join(failure.errors[-1:])}")
            error.errors = list(failure.errors)
        self._failure_positions[id(error)] = error, failure.position
        return error

    def describe_failure(self, error: BaseException) -> StepRecord | None:
        """What a retry has to undo. None if no operation's failure has led to `error`."""
        causes = _list_causes(error)
        positions = [self._failure_positions[key][1] for key in causes if key in self._failure_positions]
        keys = [key for key, promise in self._failed_promises.items() if not is_handled(promise)]
        if self._deadline and any(map(_is_asyncio_timeout, causes.values())):
            timer_key, position = self._deadline
            keys.append(timer_key)
            positions.append(position)
        return StepRecord(failed_from=min(positions), failed_keys=keys) if positions else None


def _list_causes(error: BaseException) -> dict[int, BaseException]:
    """By id, including `error` itself."""
    pending: list[BaseException | None] = [error]
    causes = {}
    while pending:
        if (each := pending.pop()) is not None and id(each) not in causes:
            causes[id(each)] = each
            pending += [each.__cause__, each.__context__]
            if isinstance(each, BaseExceptionGroup):
                pending += each.exceptions
            elif isinstance(each, AllFailed):
                pending += each.errors
    return causes


def _is_asyncio_timeout(error: BaseException) -> bool:
    return isinstance(error, TimeoutError) and isinstance(error.__cause__, asyncio.CancelledError)


_current_program: ContextVar[Program | None] = ContextVar("current_program", default=None)


def get_current_program(operation_name: str) -> Program | None:
    """None outside a workflow. Raises `WorkflowError` inside a step."""
    if (step_name := running_step.get()) is not None:
        raise WorkflowError(
            f"The step {step_name!r} has called {operation_name}, which only a workflow's own code may call"
        )
    if (program := _current_program.get()) is not None and get_private_loop() is not program.loop:
        raise WorkflowError(f"{operation_name} has been called outside the event loop of its workflow")
    return program


def require_program(operation_name: str) -> Program:
    if (program := get_current_program(operation_name)) is None:
        raise WorkflowError(
            f"{operation_name} works only in a workflow that a worker runs. Declare the function with "
            "`@queue.workflow`, and start it with its `enqueue` or `submit`."
        )
    return program
