"""One API for work off the main thread: Web Workers under Pyodide, processes under CPython."""

from importlib import import_module
from typing import TYPE_CHECKING

from anyworker.errors import (
    AllFailed,
    AnyworkerError,
    Cancelled,
    Closed,
    Drop,
    Fail,
    JobFailed,
    JobTimeout,
    RemoteError,
    Retry,
    SerializationError,
    StartupError,
    StoreError,
    StoreUnavailable,
    Superseded,
    Terminated,
    Unauthorized,
    WorkerLost,
    WorkflowError,
)
from anyworker.pool.pool import Pool
from anyworker.pool.stats import PoolStats, WorkerStats
from anyworker.pool.stream import Stream
from anyworker.promise.progress import Progress
from anyworker.promise.promise import Promise, Settled
from anyworker.worker.progress import progress

if TYPE_CHECKING:
    from anyworker.bus.bus import Bus
    from anyworker.bus.messages import Message, Messages
    from anyworker.compat.patching import patch
    from anyworker.pool.start_workers import Workers, start_workers
    from anyworker.queue.job import Job
    from anyworker.queue.schedules import Schedule
    from anyworker.queue.watcher import Subscription
    from anyworker.queue.worker import Worker
    from anyworker.state.coordinator import StateStats
    from anyworker.state.decorators import command, query
    from anyworker.state.release import release
    from anyworker.state.state_worker import StateWorker
    from anyworker.task_queue import TaskQueue, TaskStatus
    from anyworker.tasks.operations import run_step, sleep, wait_for_signal
    from anyworker.tasks.queue import Queue
    from anyworker.tasks.task import Task
else:
    # Imported on first use, which keeps `import anyworker` quick, and so a worker's start.
    _MODULES = {
        "Bus": "bus.bus",
        "Message": "bus.messages",
        "Messages": "bus.messages",
        "patch": "compat.patching",
        "Job": "queue.job",
        "Queue": "tasks.queue",
        "Schedule": "queue.schedules",
        "Task": "tasks.task",
        "run_step": "tasks.operations",
        "sleep": "tasks.operations",
        "wait_for_signal": "tasks.operations",
        "TaskQueue": "task_queue",
        "TaskStatus": "task_queue",
        "Subscription": "queue.watcher",
        "Worker": "queue.worker",
        "Workers": "pool.start_workers",
        "start_workers": "pool.start_workers",
        "command": "state.decorators",
        "query": "state.decorators",
        "release": "state.release",
        "StateStats": "state.coordinator",
        "StateWorker": "state.state_worker",
    }

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module 'anyworker' has no attribute {name!r}")
        globals()[name] = value = getattr(import_module(f"anyworker.{_MODULES[name]}"), name)
        return value

    def __dir__():
        return [*globals(), *_MODULES]


__all__ = [
    "AllFailed",
    "AnyworkerError",
    "Bus",
    "Cancelled",
    "Closed",
    "Drop",
    "Fail",
    "Job",
    "JobFailed",
    "JobTimeout",
    "Message",
    "Messages",
    "Pool",
    "PoolStats",
    "Progress",
    "Promise",
    "Queue",
    "RemoteError",
    "Retry",
    "Schedule",
    "SerializationError",
    "Settled",
    "StartupError",
    "StateStats",
    "StateWorker",
    "StoreError",
    "StoreUnavailable",
    "Stream",
    "Subscription",
    "Superseded",
    "Task",
    "TaskQueue",
    "TaskStatus",
    "Terminated",
    "Unauthorized",
    "Worker",
    "WorkerLost",
    "WorkerStats",
    "Workers",
    "WorkflowError",
    "command",
    "patch",
    "progress",
    "query",
    "release",
    "run_step",
    "sleep",
    "start_workers",
    "wait_for_signal",
]
