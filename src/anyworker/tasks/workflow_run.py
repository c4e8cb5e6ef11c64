"""One attempt at a workflow: it commits records and runs steps until the workflow ends or has to wait."""

import asyncio
from collections import OrderedDict, deque
from collections.abc import Callable, Coroutine, Sequence
from itertools import islice
from math import ceil, inf
from time import monotonic
from typing import Any, NamedTuple

from anyworker.errors import Drop, Fail, Retry, SerializationError, WorkflowError
from anyworker.promise.executors import log
from anyworker.queue import lifecycle
from anyworker.queue.attempt import Attempt, compute_delay_ms, describe_error
from anyworker.queue.client import create_token
from anyworker.queue.execution import HandlerRunner, PoolClosed, apply_timeout
from anyworker.queue.history import History
from anyworker.queue.steps import Outcome, StepRecord
from anyworker.queue.wakeup import Wakeup
from anyworker.stores import codec
from anyworker.stores.records import HistoryEntry, Settlement
from anyworker.stores.requests import Children
from anyworker.stores.store import POLL_SECONDS
from anyworker.tasks.arguments import copy_data
from anyworker.tasks.program import OperationResolver, Program, WorkflowJob, running_step
from anyworker.tasks.replay import Operation, Replay, find_reopenings

MAX_RUNNING_STEPS = 32  # In one workflow.
MAX_CACHED_COUNT = 1000
MAX_CACHED_BYTES = 128 * 2**20  # Of their data and histories.
REPLAY_SLICE_LENGTH = 500  # Entries, after which other tasks get a turn.


class SuspendedWorkflow(NamedTuple):
    program: Program
    history: History
    size: int


class WorkflowCache:
    """Suspended workflows, so that they resume without a replay. The least recently used leave first."""

    def __init__(self) -> None:
        self._workflows: OrderedDict[object, SuspendedWorkflow] = OrderedDict()
        self._size = 0
        self.abandoned_steps: set[asyncio.Task[None]] = set()  # A loop holds its tasks only weakly.

    def take(self, key: object) -> SuspendedWorkflow | None:
        if workflow := self._workflows.pop(key, None):
            self._size -= workflow.size
        return workflow

    def put(self, key: object, workflow: SuspendedWorkflow) -> None:
        self._evict(key)
        self._workflows[key] = workflow
        self._size += workflow.size
        while len(self._workflows) > MAX_CACHED_COUNT or (
            self._size > MAX_CACHED_BYTES and len(self._workflows) > 1
        ):
            self._evict(next(iter(self._workflows)))

    def _evict(self, key: object) -> None:
        if workflow := self.take(key):
            workflow.program.close()

    def close(self) -> None:
        for key in list(self._workflows):
            self._evict(key)


class WorkflowRun:
    _program: Program

    def __init__(self, runner: HandlerRunner, attempt: Attempt) -> None:
        self._runner, self._attempt = runner, attempt
        self._cache = runner.get_resource(WorkflowCache)
        self._history = History()
        self._steps: dict[str, asyncio.Task[None]] = {}  # Started, and with no outcome in the history yet.
        self._outcomes: deque[Outcome] = deque()  # To be committed.
        self._job_error: BaseException | None = None  # From a step, and not for the workflow to catch.
        self._wakeup = Wakeup()
        self._read_at = monotonic() + POLL_SECONDS
        # Timers follow the store's clock, on which all workers agree.
        self._clock_offset_ms = (attempt.record.started_at or 0) - attempt.claimed_at * 1000

    def _get_time(self) -> int:
        return int(monotonic() * 1000 + self._clock_offset_ms)

    async def run(self, job: WorkflowJob, create_coroutine: Callable[[], Coroutine[Any, Any, Any]]) -> Any:
        """Returns the workflow's result, unless it sets the attempt's `suspension`."""
        attempt, record = self._attempt, self._attempt.record
        key = (attempt.client, record.id, record.sequence, record.created_at)  # An id can be reused.
        attempt.on_append, attempt.suspension = self._request_read, None
        cached = self._cache.take(key)
        program = cached and cached.program
        try:
            self._history = cached.history if cached else self._history
            entries = await self._read() if attempt.history_length > self._history.length else []
            if program and any(entry.kind == "retry" for entry in entries):  # Earlier entries are reopened.
                program.close()
                program, self._history = None, History()
                entries = await self._read()
            self._program = program = program or Program(
                job, Replay(find_reopenings(entries)), create_coroutine()
            )
            await self._apply(entries)
            if await self._advance():
                return await self._finish()
            attempt.suspension = self._create_suspension()
            size = self._history.size + len(record.data or "")
            self._cache.put(key, SuspendedWorkflow(program, self._history, size))
            program = None
            return None
        except BaseException:
            if steps := self._cancel_steps(list(self._steps)):  # A retry must not overlap a step's thread.
                await asyncio.wait(steps)
            raise
        finally:
            self._cancel_steps(list(self._steps))
            attempt.on_append = None
            if program:
                program.close()

    def _request_read(self) -> None:
        self._read_at = 0
        self._wakeup.set()

    async def _read(self) -> list[HistoryEntry]:
        self._read_at = monotonic() + POLL_SECONDS
        return await self._history.read(self._attempt)

    async def _apply(self, entries: Sequence[HistoryEntry]) -> None:
        program = self._program
        for start in range(0, len(entries) or 1, REPLAY_SLICE_LENGTH):
            if start:
                await asyncio.sleep(0)
            program.apply(entries[start : start + REPLAY_SLICE_LENGTH])
        if program.report:
            self._attempt.report_progress(program.report)
            program.report = None

    async def _advance(self) -> bool:
        """Returns True when the workflow has finished, and False when it can only wait."""
        program, replay = self._program, self._program.replay
        while True:
            self._wakeup.is_set = False
            if self._job_error:
                raise self._job_error
            now = self._get_time()
            self._outcomes += replay.fire_timers(now)
            if record := replay.plan_record(self._outcomes, now + 1, self._create_child_id):
                await self._commit(record)
            elif program.is_finished:
                return True
            elif not replay.pending:
                raise WorkflowError(
                    "The workflow waits for something that none of its operations can complete"
                )
            elif not self._update_steps():
                return False
            elif len(replay.pending) == len(replay.runnable_steps):
                await self._wakeup.wait(inf)
            elif monotonic() >= self._read_at:  # A child or a signal may decide a race with a step.
                await self._apply(await self._read())
            else:
                due_at = replay.get_next_due_time()
                timer_end = inf if due_at is None else (due_at - self._clock_offset_ms) / 1000
                await self._wakeup.wait(min(self._read_at, timer_end))

    def _create_child_id(self, operation: Operation) -> str:
        call = self._program.children_calls.get(operation.key)  # An empty map has been delivered already.
        return (call and call.requested_id) or create_token()

    async def _commit(self, record: StepRecord) -> None:
        groups: dict[object, Children] = {}
        new_ids = {call.key: call.child_id for call in record.calls}
        for key, start, stop in record.additions:
            options, data_texts, is_map, _ = self._program.children_calls[key]
            child_id = new_ids.get(key) or self._program.replay.get_child_id(key)
            data_by_id = groups.setdefault(options, Children(options, {})).data_by_id
            for index in range(start, stop):
                data_by_id[f"{child_id}.{index}" if is_map else child_id] = data_texts[index]
        self._read_at = monotonic() + POLL_SECONDS
        entries = await self._history.append(self._attempt, record, list(groups.values()))
        for outcome in record.outcomes:
            self._steps.pop(outcome.key, None)
        await self._apply(entries)

    async def _finish(self) -> Any:
        program = self._program
        try:
            return program.main.result()
        except asyncio.CancelledError as error:
            raise WorkflowError("The workflow has awaited a task that it had cancelled") from error
        except Exception as error:
            if isinstance(error, Drop | Retry) or (record := program.describe_failure(error)) is None:
                raise
            # Another attempt would only replay the stored failure. A retry of the job undoes it.
            if not program.replay.has_recorded_failure:
                await self._history.append(self._attempt, record)
            raise Fail(describe_error(error)[0]) from error

    def _create_suspension(self) -> Settlement:
        replay = self._program.replay
        due_at = self._get_time() if replay.runnable_steps else replay.get_next_due_time()
        return Settlement(
            *self._attempt.lease,
            "suspend",
            delay_ms=None if due_at is None else max(0, due_at - self._get_time()),
            read_length=replay.position,
            wake_length=replay.get_wake_length(),
        )

    # Steps

    def _update_steps(self) -> bool:
        """Returns whether any is running. A worker that is stopping leaves the next steps to another."""
        runnable = self._program.replay.runnable_steps
        self._cancel_steps([key for key in self._steps if key not in runnable])
        if not self._runner.is_stopping():
            keys = (key for key in runnable if key not in self._steps)
            for key in list(islice(keys, MAX_RUNNING_STEPS - len(self._steps))):
                self._steps[key] = asyncio.create_task(self._run_step(self._program.resolvers[key]))
        return bool(self._steps)

    def _cancel_steps(self, keys: list[str]) -> list[asyncio.Task[None]]:
        tasks = [task for key in keys if (task := self._steps.pop(key)).cancel()]
        for task in tasks:
            self._cache.abandoned_steps.add(task)
            task.add_done_callback(self._cache.abandoned_steps.discard)
        return tasks

    async def _run_step(self, resolver: OperationResolver) -> None:
        step, args, kwargs, options = resolver.step_call
        key, task = resolver.operation.key, asyncio.current_task()
        running_step.set(step.name)
        try:
            if options.attempts > 1:  # An attempt may change its arguments.
                args, kwargs = copy_data(args), copy_data(kwargs)
            running = self._runner.call(self._attempt, step, args, kwargs)
            value = await (
                running if options.timeout is None else apply_timeout(running, options.timeout, "step")
            )
            outcome = Outcome(key, self._encode_result(resolver, value))
        except (Drop, KeyboardInterrupt, PoolClosed, WorkflowError) as error:
            self._job_error = error
        except BaseException as error:
            if self._steps.get(key) is not task or (task and task.cancelling()):
                return
            self._outcomes.append(self._create_failure(resolver, error))
        else:
            self._outcomes.append(outcome)
        self._wakeup.set()

    def _encode_result(self, resolver: OperationResolver, value: Any) -> str | None:
        try:
            plain = resolver.converter.dump(value, "the result", False)
            return None if plain is None else codec.encode(plain, "the result", self._attempt.client.limits)
        except (SerializationError, TypeError) as error:
            raise SerializationError(
                f"{error}. The return annotation of a step decides what it can return."
            ) from None

    def _create_failure(self, resolver: OperationResolver, error: BaseException) -> Outcome:
        operation, options, job = resolver.operation, resolver.step_call.options, self._attempt.job
        if isinstance(error, Retry):
            return Outcome(operation.key, retry_at=self._get_time() + ceil(error.delay * 1000))
        attempts, retry_at = len(operation.errors) + 1, None
        if not lifecycle.is_final_failure(error, attempts, options.attempts):
            retry_at = self._get_time() + compute_delay_ms(options.backoff, attempts, operation.name)
        message, traceback = describe_error(error)
        log.warning(
            "Attempt %s at step %r of job %r failed%s. %s",
            *(attempts, operation.name, job.id, "" if retry_at else ", and it is not retried", message),
            exc_info=(type(error), error, error.__traceback__),
        )
        return Outcome(operation.key, None, message or type(error).__name__, traceback, retry_at)
