"""Decides where queries and commands run, and which version of the state each worker holds.

Its supervisor starts and stops workers as for a pool. Besides the invariants there:

- Queries and commands wait in one queue. Whatever is behind a command gets its version once that has ended.
- A call goes only to a worker that holds its version. A worker changes version only while it is idle and has
  no released query.
- A query may have changed its worker's copy undetected. So a state is encoded only by a worker that is
  *clean*: one that has run no query since it loaded a checkpoint.
- No command is removed from the log. After a replay has diverged, no call starts until a worker that has that
  command's effect has sent its copy, clean or not. If there is none, every call fails.
"""

from collections import deque
from collections.abc import Callable
from enum import Enum, auto
from heapq import heappop, heappush
from itertools import count
from math import inf
from typing import Any, Generic, TypeVar

from anyworker.errors import StartupError, Superseded, WorkerLost
from anyworker.pool.priority_queue import ScheduledJob
from anyworker.pool.supervisor import FailJob, Outcome, Supervisor, WorkerRecord
from anyworker.state.history import NO_STATE, Divergence, Encoded, History, Version
from anyworker.worker.protocol import Capabilities

MAX_RESTORE_ATTEMPTS = 3
CLEANUP_GRACE_SECONDS = 1.0


class Step(Enum):
    QUERY = auto()
    COMMAND = auto()
    # A query that has been released continues with one of these.
    RESUME = auto()
    CANCEL = auto()
    # Maintenance, which the scheduler creates itself.
    LOAD = auto()
    RELOAD = auto()  # A load that keeps the previous copy as a backup, until a replay has succeeded.
    REPLAY = auto()
    CHECKPOINT = auto()
    RECOVER = auto()  # A checkpoint after a divergence. Its argument is whether to use the backup.


MAINTENANCE_STEPS = (Step.LOAD, Step.RELOAD, Step.REPLAY, Step.CHECKPOINT, Step.RECOVER)


class Epoch:
    """The queries between two commands, or one command."""

    version: Version | None = None


class ScheduledCall(ScheduledJob):
    step = Step.QUERY
    is_supersedable = True
    log_entry: Encoded | None = None  # Of a command that is replayed.
    new_state: Encoded | None = None  # What the worker has sent ahead of the outcome.
    handle = 0  # The worker's id for it, once it has been released.
    released_on: int | None = None  # A worker's id.
    grace = 0.0  # Of a settled query: how long it may continue.
    target_version: Version | None = None  # Of maintenance.
    needed_by: Any = None  # Of maintenance: the call that waits for it.
    divergence: Divergence | None = None  # Of a replay: what the worker has sent ahead of the failure.
    restore_failure_count = 0

    def set_step(self, step: Step) -> None:
        self.step, self.is_revocable = step, step is Step.QUERY or step is Step.COMMAND


C = TypeVar("C", bound=ScheduledCall)


class Replica(Generic[C]):
    """A worker's copy of the state."""

    def __init__(self) -> None:
        self.version = NO_STATE
        self.backup_version = NO_STATE
        self.is_clean = True
        self.released: dict[int, C] = {}  # By handle, which rises with each query that starts.
        self.resumable: list[int] = []  # A heap of the handles to resume or cancel. Some may have ended.

    def can_reach(self, version: Version, must_be_clean: bool) -> bool:
        """Whether it can get to the version without loading a checkpoint."""
        return version.segment.base <= self.version <= version.number and (self.is_clean or not must_be_clean)


class StateScheduler(Generic[C]):
    creates_jobs = True

    def __init__(
        self,
        limit: int,
        capabilities: Capabilities,
        is_graceful: bool,
        history: History,
        create_maintenance: Callable[[Step, Any], C],
    ) -> None:
        self.supervisor: Supervisor[C] = Supervisor(self, limit, capabilities)
        self.history = history
        self._replicas: dict[int, Replica[C]] = {}
        self._queue = self.supervisor.queue
        self._is_graceful = is_graceful
        self._create_maintenance = create_maintenance
        self._sequence_numbers = (
            count()
        )  # A call's own was drawn outside the lock, so it may be out of order.
        self._epoch = Epoch()
        self._supersedable: dict[C, None] = {}
        self._commands: deque[C] = deque()
        self._checkpoint: tuple[WorkerRecord[C], Version] | None = None  # The one in progress.
        self._divergence: Divergence | None = None

    def get_replica(self, worker_id: int) -> Replica[C]:
        return self._replicas.get(worker_id) or self._replicas.setdefault(worker_id, Replica())

    # Events from the caller

    def submit(self, job: C, now: float) -> bool:
        if self.history.failure:
            self.supervisor.fail_job(job, StartupError(self.history.failure))
            return True
        job.sequence_number = next(self._sequence_numbers)
        if job.step is Step.COMMAND:
            self._supersede_queries(job, now)
            job.group, self._epoch = Epoch(), Epoch()
            self._commands.append(job)
            self._queue.add(job)
            return True
        job.group = self._epoch
        if job.is_supersedable:
            self._supersedable[job] = None
        self._queue.add(job)
        return bool(self.supervisor.idle_workers) or len(self.supervisor.workers) < self.supervisor.limit

    def _supersede_queries(self, command: C, now: float) -> None:
        superseded, self._supersedable = self._supersedable, {}  # An emptied dict stays slow to iterate.
        for query in superseded:
            self.supervisor.actions.append(
                FailJob(query, Superseded(f"The command {command.name} superseded {query.name}"))
            )
        for query in reversed(superseded):  # Last first, so that a batch has no unsettled query behind one.
            self.cancel(query, now, inf if self._is_graceful else 0)

    def cancel(self, job: C, now: float, grace: float) -> None:
        """Not for a command that has been sent."""
        if not job.is_settled:
            job.grace = grace
            self._supersedable.pop(job, None)
            if job.released_on in self.supervisor.workers:
                self.handle_resumable(job.released_on, job.handle)
            self.supervisor.cancel(job, now, grace)

    def resume(self) -> None:
        """No call is ever held."""

    def clear(self) -> None:
        self._replicas.clear()
        self._commands.clear()
        self._supersedable.clear()
        self._epoch, self._divergence = Epoch(), None
        self.history.discard_state()

    # Events from workers

    def handle_resumable(self, worker_id: int, handle: int) -> None:
        """This can come before the query's release does."""
        heappush(self.get_replica(worker_id).resumable, handle)

    def complete(self, worker: WorkerRecord[C], job: C, outcome: Outcome, seconds: float) -> C | None:
        if outcome is Outcome.SUSPENDED:
            job.released_on = worker.id
            job.set_step(Step.QUERY)
            self.get_replica(worker.id).released[job.handle] = job
            if job.is_settled:
                self.handle_resumable(worker.id, job.handle)
            return None
        if job.step is Step.COMMAND:
            self._complete_command(self.get_replica(worker.id), job, seconds, outcome is Outcome.RETURNED)
        elif job.step is not Step.QUERY and job.step in MAINTENANCE_STEPS:
            return self._complete_maintenance(self.get_replica(worker.id), job, outcome is Outcome.RETURNED)
        self._supersedable.pop(job, None)
        if job.is_settled:
            return None
        job.is_settled = True
        return job

    def handle_lost_job(self, job: C, error: Exception) -> None:
        if failed := self._handle_maintenance_failure(job) if job.step in MAINTENANCE_STEPS else job:
            self._supersedable.pop(failed, None)
            self.supervisor.fail_job(failed, error)

    def handle_worker_removal(self, worker: WorkerRecord[C], cause: str | None) -> None:
        """Released queries start again on another worker, unless only they can have killed this one."""
        for job in self._replicas.pop(worker.id, Replica()).released.values():
            if cause:
                self.handle_lost_job(job, WorkerLost(f"The worker {cause} while {job.name} was released"))
            else:
                self._queue.add(job)
        if self._checkpoint and self._checkpoint[0] is worker:
            self._checkpoint = None

    def _complete_command(self, replica: Replica[C], job: C, seconds: float, has_succeeded: bool) -> None:
        if not has_succeeded:
            replica.version = NO_STATE  # It may be half changed.
            return
        if job.log_entry:
            self.history.commit_call(job.log_entry._replace(seconds=seconds))
        elif job.new_state:
            self.history.commit_state(job.new_state)
        replica.version = self.history.newest.number

    def _complete_maintenance(self, replica: Replica[C], job: C, has_succeeded: bool) -> C | None:
        """Returns the call that gets the failure, if any."""
        if not has_succeeded or job.target_version is None:
            replica.version = NO_STATE
            if job.step is not Step.REPLAY:
                replica.backup_version = NO_STATE
            if failed := self._handle_maintenance_failure(job):
                failed.is_settled = True
                self._supersedable.pop(failed, None)
            return failed
        previous_version, replica.version = replica.version, job.target_version.number
        replica.backup_version = previous_version if job.step is Step.RELOAD else NO_STATE
        if job.step is Step.RECOVER:
            for other in self._replicas.values():  # They may differ from the new checkpoint.
                other.is_clean = False
        replica.is_clean |= job.step is not Step.REPLAY
        if job.new_state:
            self.history.take_checkpoint(job.target_version, job.new_state)
            self._checkpoint, self._epoch = None, Epoch()  # The old epoch holds the old checkpoint.
        return None

    def _handle_maintenance_failure(self, job: C) -> C | None:
        if job.step is Step.RECOVER:
            return None
        # A version from before the latest checkpoint cannot be recovered, and only its own queries need it.
        if job.divergence and job.divergence.version_number > self.history.segment.base:
            self._divergence = max(job.divergence, self._divergence or job.divergence)
            self._checkpoint = None
            return None
        call: C | None = job.needed_by
        if call is None:
            self._checkpoint = None
            self.history.postpone_checkpoint()
            return job
        call.restore_failure_count += 1
        is_exhausted = call.restore_failure_count >= MAX_RESTORE_ATTEMPTS
        return call if is_exhausted and not call.is_settled and call is self._queue.peek() else None

    # Decisions

    def dispatch(self, now: float) -> None:
        idle_workers = self.supervisor.idle_workers
        self._remove_settled_commands()
        for worker in idle_workers[:]:
            if self.get_replica(worker.id).resumable:
                self._continue_released(worker, now)
        if self._divergence and not self._advance_recovery(self._divergence, now):
            return
        if self._checkpoint or self.history.is_checkpoint_due:
            self._advance_checkpoint(now)
        while idle_workers and (job := self._queue.peek()) and self._dispatch_call(job, now):
            pass

    def count_needed_workers(self) -> int:
        supervisor = self.supervisor
        self._remove_settled_commands()
        if self._commands:
            return max(1, len(supervisor.workers))
        query_count = self._queue.count_runnable(supervisor.limit) if self._queue.peek() else 0
        for worker in supervisor.workers.values():
            has_maintenance = bool(worker.jobs) and worker.jobs[0].step in MAINTENANCE_STEPS
            query_count += len(self.get_replica(worker.id).released) + len(worker.jobs) - has_maintenance
        return max(len(supervisor.workers), min(supervisor.limit, query_count))

    def count_held_jobs(self) -> int:
        return 0

    def _remove_settled_commands(self) -> None:
        while self._commands and self._commands[0].is_settled:
            self._commands.popleft()

    def _continue_released(self, worker: WorkerRecord[C], now: float) -> None:
        replica = self.get_replica(worker.id)
        while replica.resumable:
            if job := replica.released.pop(heappop(replica.resumable), None):
                job.released_on = None
                job.set_step(Step.CANCEL if job.is_settled else Step.RESUME)
                self.supervisor.send_jobs(worker, [job], now)
                if job.is_settled:
                    self.supervisor.cancel(job, now, max(job.grace, CLEANUP_GRACE_SECONDS))
                return

    def _advance_recovery(self, divergence: Divergence, now: float) -> bool:
        """Returns whether the state has been recovered."""
        supervisor, segment = self.supervisor, self.history.segment
        if divergence.version_number <= segment.base:
            self._divergence = self._checkpoint = None
            return True
        sources = []
        for worker in supervisor.workers.values():
            replica = self.get_replica(worker.id)
            number = max(replica.version, replica.backup_version)
            if worker.jobs and worker.jobs[0].step in MAINTENANCE_STEPS:  # Its version is about to change.
                return False
            if number >= divergence.version_number:
                is_available = worker in supervisor.idle_workers and not replica.released
                sources.append((is_available, number, worker.id))
        if not sources or self.history.failure:
            self.history.failure = f"{divergence.description} No worker can provide the state that it left."
            for job in self._queue.remove_all():
                self.handle_lost_job(job, StartupError(self.history.failure))
            return False
        is_available, number, worker_id = max(sources)
        if is_available:
            uses_backup = number != self.get_replica(worker_id).version
            worker = supervisor.workers[worker_id]
            self._send_maintenance(worker, Step.RECOVER, uses_backup, Version(number, segment), None, now)
        return False

    def _advance_checkpoint(self, now: float) -> None:
        if self._checkpoint is None:
            if not (nearest := self._find_nearest_worker(self.history.newest, must_be_clean=True)):
                return
            self._checkpoint = nearest, self.history.newest
        worker, version = self._checkpoint
        if worker in self.supervisor.idle_workers:
            replica = self.get_replica(worker.id)
            if replica.is_clean and replica.version == version.number:
                self._send_maintenance(worker, Step.CHECKPOINT, None, version, None, now)
            else:
                self._restore_version(worker, version, True, None, now)

    def _dispatch_call(self, job: C, now: float) -> bool:
        """Returns whether a worker got something to do."""
        supervisor = self.supervisor
        if (version := job.group.version) is None:
            if self._commands and self._commands[0].worker_id is not None:
                return False
            version = job.group.version = self.history.newest
        elif version.segment is not self.history.segment and version.number >= self.history.segment.base:
            version = job.group.version = Version(version.number, self.history.segment)
        is_command = job.step is Step.COMMAND
        must_be_clean = is_command and not job.log_entry
        for worker in reversed(supervisor.idle_workers):
            replica = self.get_replica(worker.id)
            is_suitable = replica.version == version.number and (replica.is_clean or not must_be_clean)
            if is_suitable and not (is_command and replica.released):
                replica.is_clean &= is_command
                if replica.released:  # Alone, since a resume would have to go before the rest of a batch.
                    self._queue.remove_first(job)
                    supervisor.send_jobs(worker, [job], now)
                else:
                    supervisor.send_batch(worker, job, now)
                return True
        if not (nearest := self._find_nearest_worker(version, must_be_clean)):
            return False
        restoring = [each for each in supervisor.workers.values() if each.jobs and each.jobs[0].needed_by]
        # With a command in the queue, its length does not tell how many calls need this version.
        if len(restoring) >= (1 if self._commands else self._queue.count_runnable(supervisor.limit)):
            return False
        self._restore_version(nearest, version, must_be_clean, job, now)
        return True

    def _find_nearest_worker(self, version: Version, must_be_clean: bool) -> WorkerRecord[C] | None:
        """Of the workers that may change version, the one with the least to do."""

        def get_usable_version(worker: WorkerRecord[C]) -> int:
            replica = self.get_replica(worker.id)
            return replica.version if replica.can_reach(version, must_be_clean) else NO_STATE

        free = [worker for worker in self.supervisor.idle_workers if not self.get_replica(worker.id).released]
        return max(free, key=get_usable_version, default=None)

    def _restore_version(
        self, worker: WorkerRecord[C], version: Version, must_be_clean: bool, call: C | None, now: float
    ) -> None:
        """Takes the worker one step towards the version."""
        segment, replica = version.segment, self.get_replica(worker.id)
        if replica.can_reach(version, must_be_clean):
            entries = segment.log[replica.version - segment.base : version.number - segment.base]
            self._send_maintenance(
                worker, Step.REPLAY, [each.payload for each in entries], version, call, now
            )
        else:
            # If the replay diverges, the copy that this replaces may be the only one with a command's effect.
            step = Step.RELOAD if replica.version > self.history.segment.base else Step.LOAD
            base = Version(segment.base, segment)
            self._send_maintenance(worker, step, segment.checkpoint.payload, base, call, now)

    def _send_maintenance(
        self, worker: WorkerRecord[C], step: Step, argument: Any, target: Version, call: C | None, now: float
    ) -> None:
        job = self._create_maintenance(step, argument)
        job.step, job.is_revocable, job.target_version, job.needed_by = step, False, target, call
        self.supervisor.send_jobs(worker, [job], now)
