"""Feeds events to a scheduler, one at a time, and carries out its supervisor's actions."""

import marshal
import threading
import weakref
from collections import deque
from collections.abc import Callable, Hashable
from functools import partial
from itertools import count
from math import inf
from time import perf_counter
from typing import Any, Generic, TypeVar

from anyworker.backends.interface import Backend, Connection, Setup
from anyworker.errors import Closed, StartupError, Superseded, Terminated, WorkerTraceback
from anyworker.pool.job import PoolJob
from anyworker.pool.stats import PoolStats, collect_stats
from anyworker.pool.supervisor import (
    KillWorker,
    Outcome,
    RevokeJobs,
    Scheduler,
    SendJobs,
    StartWorker,
    StopWorker,
    WorkerRecord,
)
from anyworker.promise.barrier import wait_for_all
from anyworker.promise.executors import internal_executor, log_warning
from anyworker.promise.progress import Progress
from anyworker.promise.promise import Promise, Resolver, add_listener
from anyworker.serialization import results
from anyworker.serialization.buffers import Body
from anyworker.serialization.shared import Shared
from anyworker.worker import protocol
from anyworker.worker.protocol import Frame

S = TypeVar("S", bound=Scheduler[Any])
Call = tuple[Callable[..., object], tuple[Any, ...]]

RETURNED = Outcome.RETURNED
OUTCOMES = {
    protocol.RESULT: Outcome.RETURNED,
    protocol.RAISED: Outcome.RAISED,
    protocol.NOT_SERIALIZABLE: Outcome.NOT_SERIALIZABLE,
}

engines: weakref.WeakSet["Engine[Any]"] = weakref.WeakSet()


def track_share(share: Shared) -> None:
    """Free the workers' copies when this handle is collected."""
    weakref.finalize(share, internal_executor.post, Shared, partial(_unshare, share.number)).atexit = False


def _unshare(number: int) -> None:
    for engine in list(engines):
        engine.unshare(number)


class Engine(Generic[S]):
    """Events come from any thread. Promises are settled only after the lock has been released."""

    def __init__(
        self,
        backend: Backend,
        setup: Setup,
        create_scheduler: Callable[[], S],
        handle_custom_frame: Callable[[WorkerRecord[Any], Frame, float], None] | None = None,
    ) -> None:
        self.is_closed = False
        self.sequence_numbers = count()
        self._backend = backend
        self._setup = setup
        self._create_scheduler = create_scheduler
        self._handle_custom_frame = handle_custom_frame
        self.reset()
        engines.add(self)

    def reset(self) -> None:
        """Also after a fork, in the child: the workers and the jobs are the parent's."""
        self.lock = threading.RLock()
        self.unfinished: dict[Resolver[Any], int] = {}
        self.generator_jobs: set[PoolJob] = set()  # The unfinished ones.
        self.scheduler = self._create_scheduler()
        self.supervisor = self.scheduler.supervisor
        self._is_in_event = False
        self._nested_events: deque[Call] = deque()
        self._deferred: list[Call] = []
        self._connections: dict[int, Connection] = {}
        self._exiting: set[Connection] = set()
        self._read_by_caller: Connection | None = None
        self._by_key: dict[Hashable, Resolver[Any]] = {}
        self._start_waiters: list[Resolver[None]] = []
        self._startup_error: StartupError | None = None
        self._timer_time = inf
        self._is_stopped = False
        self._exited: Resolver[None] = Resolver()
        self._completed_count = self._failed_count = 0

    def run_event(self, event: Callable[..., object], *args: Any) -> None:
        """An event returns False if it needs no actions. One from a signal handler or a finalizer may
        interrupt another, and then runs after that.
        """
        deferred: list[Call] = []
        try:
            with self.lock:
                if self._is_in_event:
                    self._nested_events.append((event, args))
                    return
                try:
                    self._is_in_event, self._deferred = True, deferred
                    if event(*args) is not False:
                        self._perform_actions()
                    while self._nested_events:
                        event, args = self._nested_events.popleft()
                        event(*args)
                        self._perform_actions()
                except BaseException as error:  # Ctrl-C, most likely. The state may be half changed.
                    self._recover(error)
                    raise
                finally:
                    self._is_in_event = False
        finally:
            if deferred:
                _run_all(deferred)

    def defer(self, callback: Callable[..., object], *args: Any) -> None:
        """In an event: call it once the lock is free."""
        self._deferred.append((callback, args))

    # For the public classes

    def submit(self, job: PoolJob) -> None:
        try:
            self.unfinished[job] = job.sequence_number
            if job.options.has_key and job.promise.done():  # Another thread has superseded it already.
                self.unfinished.pop(job, None)
            self.run_event(self._submit, job)
        except BaseException:  # Ctrl-C. The job may never have reached the scheduler.
            job.promise.cancel()
            self.unfinished.pop(job, None)
            raise

    def read_result(self, job: PoolJob, timeout: float) -> bool:
        """Try to read the result on the waiting thread, which saves waking two threads.

        This is done only for the pool's one unfinished job, so that Ctrl-C cannot harm another.
        """
        worker = self.supervisor.workers.get(job.worker_id or 0)
        if (
            worker
            and len(self.unfinished) == 1
            and job.estimate.seconds < timeout / 4
            and job.is_readable_by_caller
        ):
            connection = self._read_by_caller = self._connections.get(worker.id)
            if connection and connection.read_result(
                worker.first_id,
                timeout,
                lambda: not job.is_settled,
                partial(self._accept_result, connection, job),
            ):
                return True
        if connection := self._read_by_caller:
            self._read_by_caller = None
            connection.resume_reading()
        return False

    def _accept_result(self, connection: Connection, job: PoolJob, frame: Frame) -> bool:
        with self.lock:
            worker, output = self.supervisor.workers.get(connection.worker_id), connection.output
            is_own = worker and worker.jobs and worker.jobs[0] is job and worker.first_id == frame.delivery_id
            if (
                not is_own
                or len(self.unfinished) != 1
                or self._is_in_event
                or output.queued_bytes != output.replayed_bytes
            ):
                return False
            try:
                job.settle(frame.kind, frame.body)  # First, since an interrupted event fails unfinished jobs.
            except BaseException:
                if job.promise.done():
                    self.unfinished.pop(job, None)
                raise
            self.run_event(self._record_result, worker, frame)
        return True

    def cancel(self, job: PoolJob, grace: float = 0) -> None:
        self.run_event(self._cancel, job, grace)

    def cancel_if_waiting(self, job: PoolJob) -> bool:
        """If it was waiting, the caller must settle its promise."""
        with self.lock:
            if is_waiting := job.worker_id is None and not job.is_settled and not self._is_stopped:
                self.cancel(job)
        return is_waiting

    def supersede(self, key: Hashable, resolver: Resolver[Any]) -> None:
        with self.lock:
            older, self._by_key[key] = self._by_key.get(key), resolver
        add_listener(
            resolver.promise, lambda _: internal_executor.post(self, partial(self._remove_key, key, resolver))
        )
        if older:
            older.abort(Superseded(f"A newer job has the key {key!r}"))

    def track(self, resolver: Resolver[Any], sequence_number: int) -> None:
        """Count work that is not one job, such as a map, among the unfinished."""
        self.unfinished[resolver] = sequence_number
        add_listener(resolver.promise, lambda _: self.unfinished.pop(resolver, None))

    def start(self) -> Promise[None]:
        started: Resolver[None] = Resolver()
        self.track(started, next(self.sequence_numbers))
        self.run_event(self._start, started)
        return started.promise

    def join(self, last_sequence_number: float = inf) -> Promise[None]:
        unfinished = self.unfinished.copy().items()
        return wait_for_all([each.promise for each, number in unfinished if number <= last_sequence_number])

    def release_held_jobs(self) -> None:
        self.run_event(self._release_held_jobs)

    def close(self) -> Promise[None]:
        if not self.is_closed:
            self.is_closed = True
            self.stop_generators()
            self.release_held_jobs()
            stop = partial(self.run_event, self._stop, Closed("The pool is closed"))
            add_listener(self.join(), lambda _: internal_executor.post(self, stop))
        return wait_for_all([self._exited.promise])

    def stop_generators(self) -> None:
        """They finish only if their streams are read, so waiting for them could hang."""
        for job in self.generator_jobs.copy():
            job.abort(Closed("The pool was closed before this stream ended"))

    def terminate(self) -> Promise[None]:
        self.is_closed = True
        self.run_event(self._stop, Terminated("The workers were terminated"))
        return wait_for_all([self._exited.promise])

    def send_to_job(self, job: PoolJob, kind: int, body: Body) -> None:
        """Send a frame to the job's worker, if the job is running."""

        def send() -> bool:
            if job.worker_id is not None and (connection := self._connections.get(job.worker_id)):
                connection.send(kind, body, self.supervisor.workers[job.worker_id].first_id)
            return False

        self.run_event(send)

    def unshare(self, number: int) -> None:
        self.run_event(self._unshare, number)

    def get_stats(self) -> PoolStats:
        with self.lock:
            return collect_stats(self.scheduler, self._completed_count, self._failed_count)

    def _remove_key(self, key: Hashable, resolver: Resolver[Any]) -> None:
        with self.lock:
            if self._by_key.get(key) is resolver:
                del self._by_key[key]

    # For connections

    def handle_frames(self, connection: Connection, frames: list[Frame]) -> None:
        self.run_event(self._handle_frames, connection, frames)

    def handle_death(self, connection: Connection, cause: str) -> None:
        self.run_event(self._handle_death, connection, cause)

    def _fire_timer(self) -> None:
        self.run_event(self._handle_timer, perf_counter())

    # Events

    def _submit(self, job: PoolJob) -> bool:
        if self._is_stopped:
            self.defer(job.reject, Closed("The pool is closed"))
            return False
        if self._read_by_caller and len(self.unfinished) > 1:
            self._read_by_caller.resume_reading()
            self._read_by_caller = None
        return not job.is_settled and self.scheduler.submit(job, perf_counter())

    def _cancel(self, job: PoolJob, grace: float) -> None:
        self.scheduler.cancel(job, perf_counter(), grace)
        job.release_request()
        if self._read_by_caller:
            self._read_by_caller.resume_reading()

    def _release_held_jobs(self) -> None:
        self.scheduler.resume()

    def _unshare(self, number: int) -> None:
        for connection in self._connections.values():
            connection.unshare(number)

    def _start(self, started: Resolver[None]) -> None:
        if self._is_stopped:
            self.defer(started.reject, Closed("The pool is closed"))
        else:
            self._start_waiters.append(started)
            self.supervisor.target_count = self.supervisor.limit

    def _stop(self, error: Exception) -> None:
        self._is_stopped = True
        self.supervisor.stop_all()
        self._reject_all(error)

    def _handle_timer(self, now: float) -> None:
        self._timer_time = inf
        self.supervisor.handle_timer(now)

    def _handle_death(self, connection: Connection, cause: str) -> None:
        if self._connections.get(connection.worker_id) is connection:
            worker = self.supervisor.workers[connection.worker_id]
            self.supervisor.handle_death(worker, cause, connection.get_first_unclaimed_id(), perf_counter())

    def _record_result(self, worker: WorkerRecord[PoolJob], frame: Frame) -> bool:
        """It was the only unfinished job, so none waits for the worker."""
        supervisor = self.supervisor
        if supervisor.handle_result(worker, frame.delivery_id, RETURNED, frame.seconds, perf_counter()):
            self._completed_count += 1
        return (
            self.scheduler.creates_jobs or bool(supervisor.actions) or supervisor.deadline < self._timer_time
        )

    def _handle_frames(self, connection: Connection, frames: list[Frame]) -> None:
        supervisor, output, deferred, now = self.supervisor, connection.output, self._deferred, perf_counter()
        workers = supervisor.workers if self._connections.get(connection.worker_id) is connection else {}
        has_output = output.is_pending
        for frame in frames:
            kind, body, delivery_id, seconds = frame
            if kind == protocol.OUTPUT:
                deferred.append((output.replay, (body,)))
                has_output = True
            elif (worker := workers.get(connection.worker_id)) is None:
                continue
            elif (outcome := OUTCOMES.get(kind)) is None or not worker.is_ready:
                self._handle_status_frame(worker, frame, now)
            elif job := supervisor.handle_result(worker, delivery_id, outcome, seconds, now):
                if kind == protocol.RESULT:
                    self._completed_count += 1
                else:
                    self._failed_count += 1
                if has_output:  # Whoever has the result has seen the job's output.
                    deferred.append((output.call_after_output, (partial(job.settle, kind, body),)))
                else:
                    deferred.append((job.settle, (kind, body)))

    def _handle_status_frame(self, worker: WorkerRecord[PoolJob], frame: Frame, now: float) -> None:
        kind, body, delivery_id, _ = frame
        job = worker.jobs[0] if worker.jobs and delivery_id == worker.first_id else None
        if kind == protocol.READY:
            self.supervisor.handle_ready(worker, now)
        elif kind == protocol.RAISED:
            summary, text = results.describe_failure(body)
            error = StartupError(f"A worker could not start: {summary}")
            error.__cause__ = WorkerTraceback(f"while it started\n{text.rstrip()}")
            self.supervisor.handle_startup_failure(worker, error, now)
        elif kind == protocol.RETURNED:
            self.supervisor.handle_return(worker, marshal.loads(body), now)
        elif kind == protocol.FLUSH:
            pass
        elif kind == protocol.STARTED:
            self.supervisor.handle_start(worker, delivery_id, now)
        elif kind == protocol.PROGRESS:
            if job:
                job.progress = Progress(*marshal.loads(body))
                self.defer(job.report_progress, job.progress)
        elif kind == protocol.YIELDED:
            if job and not job.is_settled:
                job.failure_count = job.options.retries  # A retry would repeat its values.
                job.output = self._connections[worker.id].output
                self.defer(job.handle_frame, kind, body)
        elif self._handle_custom_frame:
            self._handle_custom_frame(worker, frame, now)
        elif job:
            self.defer(job.handle_frame, kind, body)

    # After each event

    def _perform_actions(self) -> None:
        supervisor = self.supervisor
        must_plan = True
        while must_plan:
            must_plan = False
            for action in supervisor.plan(perf_counter()):
                if type(action) is SendJobs:
                    self._connections[action.worker_id].send_jobs(action.jobs, action.first_id)
                else:
                    must_plan |= self._perform_action(action)
        # A timer that fires too early costs less than moving it for every batch.
        if supervisor.deadline < self._timer_time or (self._is_stopped and self._timer_time < inf):
            self._timer_time = supervisor.deadline
            self._backend.set_timer(self._fire_timer, self._timer_time)
        if self._start_waiters or self._is_stopped or supervisor.startup_error is not self._startup_error:
            self._report_lifecycle()

    def _perform_action(self, action: Any) -> bool:
        """Returns whether it caused another event."""
        if isinstance(action, StartWorker):
            connection = self._connections[action.worker_id] = self._backend.start_worker(
                self, action.worker_id
            )
            connection.send_setup(self._setup)
        elif isinstance(action, RevokeJobs):
            worker = self.supervisor.workers.get(action.worker_id)
            if worker and not worker.is_final:
                self.supervisor.handle_revocation(
                    worker, self._connections[worker.id].revoke(), perf_counter()
                )
                return True
        elif isinstance(action, KillWorker):
            self._connections[action.worker_id].kill()
        elif isinstance(action, StopWorker):
            self._stop_worker(action.worker_id, action.is_forced)
        else:
            self._failed_count += 1
            self.defer(action.job.reject, action.error)
        return False

    def _report_lifecycle(self) -> None:
        error, workers = self.supervisor.startup_error, self.supervisor.workers.values()
        if error is not self._startup_error:
            self._startup_error = error
            if error and any(worker.is_ready for worker in workers):
                self.defer(log_warning, f"Continuing with fewer workers. {error}")
        if error or all(worker.is_ready for worker in workers):
            for started in self._start_waiters:
                self.defer(started.reject if error else started.fulfill, error)
            self._start_waiters = []
        if self._is_stopped and not self._exiting:
            self.defer(self._exited.fulfill, None)

    def _recover(self, cause: BaseException) -> None:
        error = Terminated(f"The workers were stopped, since {cause!r} interrupted the pool's bookkeeping")
        for worker in self.supervisor.workers.values():
            for job in worker.jobs:
                job.is_settled = True
        self.scheduler = self._create_scheduler()
        self.supervisor = self.scheduler.supervisor
        for worker_id in list(self._connections):
            self._stop_worker(worker_id, is_forced=True)
        self._reject_all(error)
        self._perform_actions()

    def _stop_worker(self, worker_id: int, is_forced: bool) -> None:
        connection = self._connections[worker_id]
        self._exiting.add(connection)
        connection.stop(is_forced, partial(self.run_event, self._exiting.discard, connection))
        del self._connections[worker_id]
        if connection is self._read_by_caller:
            self._read_by_caller = None

    def _reject_all(self, error: Exception) -> None:
        self._start_waiters = []
        for resolver in self.unfinished.copy():
            self.defer(resolver.reject, error)


def _run_all(calls: list[Call]) -> None:
    interruption = None
    for callback, args in calls:
        try:
            callback(*args)
        except BaseException as error:
            interruption = error
    if interruption is not None:
        raise interruption
