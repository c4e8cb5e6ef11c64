"""Tracks which jobs each worker has, and decides when workers start and stop. Events go in, actions come out.

Invariants, which hold whatever the clocks show and however long a message takes:

- An unsettled job is in exactly one place: the queue, a scheduler's own list, or one worker.
- Only an idle worker is sent a batch. Its jobs get consecutive delivery ids, and every result has one.
- A worker claims each job before it starts it, and reports it before it claims the next. Where the backend
  can revoke, a claim and a revocation are atomic, so each job is either claimed or revoked.
- A job leaves a worker only with its result, or because it is known not to have started. Any other fails.

Time decides only when a revocation, a kill or a start is attempted.
"""

from collections import deque
from enum import Enum, auto
from math import inf
from typing import Generic, NamedTuple, Protocol

from anyworker.errors import JobTimeout, StartupError, WorkerLost
from anyworker.pool.priority_queue import J, PriorityQueue
from anyworker.worker.protocol import MAX_BATCH_OVERRUN_SECONDS, Capabilities

MAX_BATCH_SECONDS = 0.01
MAX_BATCH_SIZE = 512
MAX_BATCH_BYTES = 256 * 1024
# Without revocation, a kill also fails the jobs behind its target. So the target gets this long to finish.
BYSTANDER_GRACE_SECONDS = 0.1
# After this many consecutive failures to start a worker, none is tried for a while.
MAX_START_ATTEMPTS = 3
START_BACKOFF_SECONDS = 5.0


class Outcome(Enum):
    RETURNED = auto()
    RAISED = auto()
    NOT_SERIALIZABLE = auto()  # A retry would fail in the same way.
    SUSPENDED = auto()  # It will continue in a later job on the same worker.


class StartWorker(NamedTuple):
    worker_id: int


class SendJobs(NamedTuple, Generic[J]):
    worker_id: int
    jobs: list[J]
    first_id: int


class RevokeJobs(NamedTuple):
    """Take back what the worker has not claimed, and report the result to `handle_revocation`."""

    worker_id: int


class KillWorker(NamedTuple):
    """Kill it now, but keep delivering the results that it has sent."""

    worker_id: int


class StopWorker(NamedTuple):
    worker_id: int
    is_forced: bool


class FailJob(NamedTuple, Generic[J]):
    job: J
    error: Exception


class WorkerRecord(Generic[J]):
    def __init__(self, worker_id: int) -> None:
        self.id = worker_id
        self.is_ready = self.is_killed = False
        self.jobs: deque[J] = deque()
        self.first_id = 0  # The delivery id of `jobs[0]`.
        self.batch_id = 0  # The first delivery id of the latest batch.
        self.next_id = 1
        self.is_final = True  # Whether none of its jobs can be revoked.
        self.completed_count = 0
        self.last_event_time = 0.0
        self.revoke_time = self.timeout_time = inf
        self.stop_times: dict[J, float] = {}  # For settled jobs that it still has.


class Scheduler(Protocol[J]):
    """Decides which job goes to which idle worker. It calls its supervisor, which calls these."""

    supervisor: "Supervisor[J]"
    creates_jobs: bool  # Whether it may have work for an idle worker although no job waits.

    def submit(self, job: J, now: float) -> bool:
        """Returns False if `plan` would certainly have no actions."""

    def cancel(self, job: J, now: float, grace: float) -> None: ...

    def complete(self, worker: WorkerRecord[J], job: J, outcome: Outcome, seconds: float) -> J | None:
        """Returns the job that gets this outcome, if any."""

    def handle_lost_job(self, job: J, error: Exception) -> None: ...

    def handle_worker_removal(self, worker: WorkerRecord[J], cause: str | None) -> None:
        """`cause` is given if it died while it had no job."""

    def dispatch(self, now: float) -> None: ...

    def count_needed_workers(self) -> int: ...

    def count_held_jobs(self) -> int: ...

    def resume(self) -> None:
        """Release the held jobs."""

    def clear(self) -> None: ...


class Supervisor(Generic[J]):
    def __init__(
        self,
        scheduler: Scheduler[J],
        limit: int,
        capabilities: Capabilities,
        max_jobs: float = inf,
        idle_timeout: float = inf,
    ) -> None:
        self.limit = limit
        self.max_jobs = max_jobs
        self.workers: dict[int, WorkerRecord[J]] = {}
        self.idle_workers: list[WorkerRecord[J]] = []
        self.queue: PriorityQueue[J] = PriorityQueue()
        self.actions: list[StartWorker | SendJobs[J] | RevokeJobs | KillWorker | StopWorker | FailJob[J]] = []
        self.deadline = inf  # `handle_timer` is due no earlier than this.
        self.target_count = 0
        self.startup_error: StartupError | None = None  # Set while no start is attempted.
        self._scheduler = scheduler
        self._capabilities = capabilities
        self._idle_timeout = idle_timeout
        self._started_count = 0
        self._failed_start_count = 0
        self._next_start_time = -inf

    # Events from the caller

    def cancel(self, job: J, now: float, grace: float) -> None:
        """If the job has started, it gets `grace` seconds to finish."""
        job.is_settled = True
        if job.worker_id is not None:
            worker = self.workers[job.worker_id]
            worker.stop_times.setdefault(job, now + grace)
            self._enforce_deadlines(worker, now)

    def stop_all(self) -> None:
        """The caller has settled every job, or is about to."""
        self.target_count = 0
        self._scheduler.clear()
        self.queue.remove_all()
        for worker in list(self.workers.values()):
            for job in worker.jobs:
                job.is_settled = True
            self._stop_worker(worker)
        self.deadline = inf

    # Events from workers. Those from a worker that has been stopped must not be passed on.

    def handle_ready(self, worker: WorkerRecord[J], now: float) -> None:
        worker.is_ready = True
        self._failed_start_count, self._next_start_time, self.startup_error = 0, -inf, None
        self._mark_idle(worker, now)

    def handle_start(self, worker: WorkerRecord[J], delivery_id: int, now: float) -> None:
        """Only a job with a timeout reports its start."""
        if delivery_id == worker.first_id and worker.jobs:
            worker.timeout_time = now + (worker.jobs[0].options.timeout or inf)
            self.deadline = min(self.deadline, worker.timeout_time)

    def handle_result(
        self, worker: WorkerRecord[J], delivery_id: int, outcome: Outcome, seconds: float, now: float
    ) -> J | None:
        """Returns the job that gets this outcome, if any. A result that was already handled is ignored."""
        jobs = worker.jobs
        if delivery_id != worker.first_id or not jobs:
            return None
        job = jobs.popleft()
        job.worker_id = None
        estimate = job.estimate
        estimate.seconds = seconds if estimate.seconds == inf else (estimate.seconds + seconds) / 2
        worker.first_id += 1
        worker.completed_count += 1
        worker.last_event_time, worker.timeout_time = now, inf
        settled = self._scheduler.complete(worker, job, outcome, seconds)
        if not jobs:
            self._mark_idle(worker, now)
        elif worker.stop_times:
            self._enforce_deadlines(worker, now)
        return settled

    def handle_revocation(self, worker: WorkerRecord[J], first_unclaimed_id: int, now: float) -> None:
        """The worker will start no job from this id on. It has returned them, or they have been revoked."""
        if worker.jobs:
            worker.is_final, worker.revoke_time = True, inf
            self._requeue_jobs(worker, first_unclaimed_id)
            if worker.jobs:
                self._enforce_deadlines(worker, now)
            else:
                self._mark_idle(worker, now)

    def handle_return(self, worker: WorkerRecord[J], first_returned_id: int, now: float) -> None:
        if first_returned_id >= worker.batch_id:  # Otherwise they were revoked first.
            self.handle_revocation(worker, first_returned_id, now)

    def handle_startup_failure(self, worker: WorkerRecord[J], error: StartupError, now: float) -> None:
        self._stop_worker(worker)
        self._failed_start_count += 1
        if self._failed_start_count >= MAX_START_ATTEMPTS:
            self.target_count = len(self.workers)
            self._next_start_time = now + START_BACKOFF_SECONDS
            self.startup_error = error

    def handle_death(
        self, worker: WorkerRecord[J], cause: str, first_unclaimed_id: int | None, now: float
    ) -> None:
        """Comes after all its results. Without `first_unclaimed_id`, its first job counts as started."""
        if not worker.is_ready:
            self.handle_startup_failure(worker, StartupError(f"A worker {cause} while it started"), now)
            return
        if not worker.jobs:
            self.target_count -= 1  # Replacing an idle worker could go on for ever.
            self._stop_worker(worker, cause)
            return
        first = worker.jobs[0]
        # A job is sent again only once, since its shared values may be what kills workers.
        if first_unclaimed_id is None or first.was_undelivered or not first.is_revocable:
            first_unclaimed_id = worker.first_id + 1
        first.was_undelivered = first_unclaimed_id <= worker.first_id
        self._requeue_jobs(worker, first_unclaimed_id)
        for job in worker.jobs:
            self._lose_job(job, WorkerLost(f"The worker {cause} while it ran {job.name}"))
        self._stop_worker(worker)

    def handle_timer(self, now: float) -> None:
        self.deadline = inf
        for worker in list(self.workers.values()):
            if worker.jobs:
                self._enforce_deadlines(worker, now)
            elif worker.is_ready and self._is_due(worker.last_event_time + self._idle_timeout, now):
                self.target_count = len(self.workers) - 1
                self._stop_worker(worker)

    # For the scheduler

    def send_batch(self, worker: WorkerRecord[J], first: J, now: float) -> None:
        """`first` is at the front of the queue. Short jobs behind it are prefetched."""
        queue, jobs = self.queue, [first]
        queue.remove_first(first)
        can_revoke = self._capabilities.can_revoke
        max_size = min((len(queue) + 1) / self.limit, MAX_BATCH_SIZE, self.max_jobs - worker.completed_count)
        if self._capabilities.can_prefetch and (
            can_revoke or not (first.options.timeout or first.options.has_key)
        ):
            seconds, size = first.estimate.seconds, first.size
            while len(jobs) < max_size and (job := queue.peek()):
                seconds += job.estimate.seconds
                size += job.size
                if seconds > MAX_BATCH_SECONDS or size > MAX_BATCH_BYTES or job.group is not first.group:
                    break
                if not can_revoke and (job.options.timeout or job.options.has_key):
                    break
                queue.remove_first(job)
                jobs.append(job)
        self.send_jobs(worker, jobs, now)

    def send_jobs(self, worker: WorkerRecord[J], jobs: list[J], now: float) -> None:
        """The worker is idle, and the jobs are in no queue."""
        self.idle_workers.remove(worker)
        for job in jobs:
            job.worker_id = worker.id
        worker.jobs += jobs
        worker.first_id = worker.batch_id = worker.next_id
        worker.next_id += len(jobs)
        worker.last_event_time = now
        worker.is_final = not (self._capabilities.can_revoke and jobs[0].is_revocable)
        if len(jobs) > 1 and not worker.is_final:
            worker.revoke_time = now + MAX_BATCH_OVERRUN_SECONDS
            self.deadline = min(self.deadline, worker.revoke_time)
        self.actions.append(tuple.__new__(SendJobs, (worker.id, jobs, worker.first_id)))

    def fail_job(self, job: J, error: Exception) -> None:
        if not job.is_settled:
            job.is_settled = True
            self.actions.append(FailJob(job, error))

    def plan(
        self, now: float
    ) -> list[StartWorker | SendJobs[J] | RevokeJobs | KillWorker | StopWorker | FailJob[J]]:
        """The actions for the events since the last call."""
        if self.idle_workers:
            self._scheduler.dispatch(now)
        if len(self.workers) < self.limit:
            self._start_workers(now)
        actions, self.actions = self.actions, []
        return actions

    def _start_workers(self, now: float) -> None:
        if now < self._next_start_time:
            if self.startup_error and not self.workers:
                for job in self.queue.remove_all():
                    job.failure_count = job.options.retries
                    self._scheduler.handle_lost_job(job, self.startup_error)
            return
        self.target_count = self._scheduler.count_needed_workers()
        while len(self.workers) < self.target_count:
            self.startup_error = None
            self._started_count += 1
            self.workers[self._started_count] = WorkerRecord(self._started_count)
            self.actions.append(StartWorker(self._started_count))

    def _is_due(self, time: float, now: float) -> bool:
        if time > now:
            self.deadline = min(self.deadline, time)
        return time <= now

    def _enforce_deadlines(self, worker: WorkerRecord[J], now: float) -> None:
        jobs, first = worker.jobs, worker.jobs[0]
        is_timed_out = self._is_due(worker.timeout_time, now)
        if not worker.is_final:
            if is_overdue := self._is_due(worker.revoke_time, now):
                first.size = inf  # From now on it goes alone, so that a slow worker still makes progress.
            if is_overdue or is_timed_out or worker.stop_times:
                self.actions.append(RevokeJobs(worker.id))
        elif self._capabilities.can_revoke and len(jobs) > 1:  # All but the last have finished.
            is_due = self._is_due(worker.stop_times.get(jobs[-1], inf), now)
            if is_due and self._capabilities.keeps_results_on_kill and not worker.is_killed:
                worker.is_killed = True
                self.actions.append(KillWorker(worker.id))
        elif is_timed_out or self._is_due(self._get_stop_time(worker), now):
            self._lose_job(
                first, JobTimeout(f"{first.name} ran past its timeout of {first.options.timeout} s")
            )
            for job in list(jobs)[1:]:
                message = f"The worker was killed to stop {first.name}, and may have started {job.name}"
                self._lose_job(job, WorkerLost(message))
            self._stop_worker(worker)

    def _get_stop_time(self, worker: WorkerRecord[J]) -> float:
        time = worker.stop_times.get(worker.jobs[0], inf)
        has_bystanders = time < inf and not all(job.is_settled for job in worker.jobs)
        return max(time, worker.last_event_time + BYSTANDER_GRACE_SECONDS) if has_bystanders else time

    def _mark_idle(self, worker: WorkerRecord[J], now: float) -> None:
        worker.last_event_time, worker.revoke_time = now, inf
        if worker.stop_times:
            worker.stop_times.clear()
        if worker.completed_count >= self.max_jobs or worker.is_killed:
            self._stop_worker(worker)
            return
        self.idle_workers.append(worker)
        if now + self._idle_timeout < self.deadline:
            self.deadline = now + self._idle_timeout

    def _requeue_jobs(self, worker: WorkerRecord[J], first_id: int) -> None:
        while worker.jobs and worker.first_id + len(worker.jobs) > first_id:
            job = worker.jobs.pop()
            job.worker_id = None
            self.queue.add(job)

    def _lose_job(self, job: J, error: Exception) -> None:
        job.worker_id = None
        job.estimate.seconds = inf
        self._scheduler.handle_lost_job(job, error)

    def _stop_worker(self, worker: WorkerRecord[J], cause: str | None = None) -> None:
        self._scheduler.handle_worker_removal(worker, cause)
        del self.workers[worker.id]
        if worker in self.idle_workers:
            self.idle_workers.remove(worker)
        self.actions.append(
            StopWorker(worker.id, bool(worker.jobs) or worker.is_killed or not worker.is_ready)
        )
