"""A snapshot of what a pool is doing."""

from dataclasses import dataclass
from itertools import islice
from typing import Literal

from anyworker.pool.job import PoolJob
from anyworker.pool.supervisor import Scheduler, WorkerRecord
from anyworker.promise.progress import Progress


@dataclass(frozen=True, slots=True)
class WorkerStats:
    id: int
    state: Literal["starting", "idle", "busy"]
    job: str | None
    completed: int
    progress: Progress | None


@dataclass(frozen=True, slots=True)
class PoolStats:
    """Items of a map that are sent together count as one job."""

    workers: tuple[WorkerStats, ...]
    waiting: int
    running: int
    completed: int
    failed: int


def collect_stats(scheduler: Scheduler[PoolJob], completed: int, failed: int) -> PoolStats:
    workers = list(scheduler.supervisor.workers.values())
    prefetched = sum(not job.is_settled for worker in workers for job in islice(worker.jobs, 1, None))
    waiting = scheduler.supervisor.queue.count_runnable() + scheduler.count_held_jobs() + prefetched
    running = sum(bool(worker.jobs) for worker in workers)
    return PoolStats(tuple(map(_describe_worker, workers)), waiting, running, completed, failed)


def _describe_worker(worker: WorkerRecord[PoolJob]) -> WorkerStats:
    if worker.jobs:
        job = worker.jobs[0]
        return WorkerStats(worker.id, "busy", job.name, worker.completed_count, job.progress)
    return WorkerStats(
        worker.id, "idle" if worker.is_ready else "starting", None, worker.completed_count, None
    )
