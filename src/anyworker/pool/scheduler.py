"""A pool's scheduler: any job goes to any idle worker, by priority and then in order."""

from math import inf
from typing import Generic

from anyworker.pool.priority_queue import J, PriorityQueue
from anyworker.pool.supervisor import Outcome, Supervisor, WorkerRecord
from anyworker.worker.protocol import Capabilities

RAISED = Outcome.RAISED


class PoolScheduler(Generic[J]):
    creates_jobs = False

    def __init__(
        self, limit: int, capabilities: Capabilities, max_jobs: float = inf, idle_timeout: float = inf
    ) -> None:
        self.supervisor: Supervisor[J] = Supervisor(self, limit, capabilities, max_jobs, idle_timeout)
        self.paused_after: float = inf  # Jobs with a higher sequence number are held.
        self._held: PriorityQueue[J] = PriorityQueue()
        self._queue = self.supervisor.queue

    def submit(self, job: J, now: float) -> bool:
        supervisor = self.supervisor
        if job.sequence_number > self.paused_after:
            self._held.add(job)
        elif supervisor.idle_workers and not job.index and not (self._queue.ordered or self._queue.heap):
            supervisor.send_jobs(supervisor.idle_workers[-1], [job], now)
            return True
        else:
            self._queue.add(job)
        return bool(supervisor.idle_workers) or len(supervisor.workers) < supervisor.limit

    def cancel(self, job: J, now: float, grace: float) -> None:
        if not job.is_settled:
            self.supervisor.cancel(job, now, grace)

    def pause(self, last_sequence_number: int) -> None:
        self.paused_after = min(self.paused_after, last_sequence_number)

    def resume(self) -> None:
        self.paused_after = inf
        for job in self._held.remove_all():
            self._queue.add(job)

    def complete(self, worker: WorkerRecord[J], job: J, outcome: Outcome, seconds: float) -> J | None:
        if job.is_settled or (outcome is RAISED and self._retry(job)):
            return None
        job.is_settled = True
        return job

    def handle_lost_job(self, job: J, error: Exception) -> None:
        if not job.is_settled and not self._retry(job):
            self.supervisor.fail_job(job, error)

    def handle_worker_removal(self, worker: WorkerRecord[J], cause: str | None) -> None:
        """A pool keeps nothing for each worker."""

    def dispatch(self, now: float) -> None:
        supervisor = self.supervisor
        while supervisor.idle_workers and (job := self._queue.peek()):
            supervisor.send_batch(supervisor.idle_workers[-1], job, now)

    def count_needed_workers(self) -> int:
        supervisor = self.supervisor
        if not self._queue.peek():
            return supervisor.target_count
        ready_count = sum(worker.is_ready for worker in supervisor.workers.values())
        return max(
            supervisor.target_count, ready_count + self._queue.count_runnable(supervisor.limit - ready_count)
        )

    def count_held_jobs(self) -> int:
        return self._held.count_runnable()

    def clear(self) -> None:
        self._held.remove_all()

    def _retry(self, job: J) -> bool:
        job.failure_count += 1
        if job.failure_count > job.options.retries:
            return False
        self._queue.add(job)
        return True
