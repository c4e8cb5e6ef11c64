"""The handles of queues and their workers. The other half is queues.mjs."""

from collections.abc import Callable
from datetime import datetime
from functools import cache, partial
from math import inf
from types import ModuleType
from typing import Any

from anyworker.bridge.bus import BusHandle
from anyworker.bridge.project import Project, annotate_import_errors
from anyworker.bus.bus import Bus
from anyworker.errors import Cancelled, Closed
from anyworker.promise.promise import Promise, Resolver, abort, add_listener
from anyworker.queue.job import Job
from anyworker.queue.worker import Worker
from anyworker.tasks.queue import Queue
from anyworker.tasks.signatures import TypedSignature

Fields = dict[str, Any]


class QueueFactory:
    def __init__(self, project: Project, register: Callable[[object], int]) -> None:
        self._project = project
        self._register = register

    def open_queue(self, name: str, /, **options: Any) -> Fields:
        if options.get("keep") == inf:  # JavaScript's null means that an option was not given.
            options["keep"] = None
        return self._register_queue(Queue(name, **options))

    def open_bus(self, **options: Any) -> int:
        return self._register(BusHandle(Bus(**options), self._register))

    async def start_worker(self, name: str, url: str, /, queue: str | None = None, **options: Any) -> Fields:
        worker = Worker(**options)
        path = await self._project.locate_file(name, url)
        await self._project.load_package("pydantic", "pydantic")
        with annotate_import_errors(url):
            declared = _find_queue(self._project.import_file(path), queue)
        worker.register_tasks(declared)
        await worker.start(declared)
        return {"handleId": self._register(WorkerHandle(worker)), "queue": self._register_queue(declared)}

    def close(self) -> None:
        """What it has created stays open."""

    def _register_queue(self, queue: Queue) -> Fields:
        return {"handleId": self._register(QueueHandle(queue)), "name": queue.name, "store": queue.store}


class WorkerHandle:
    def __init__(self, worker: Worker) -> None:
        self.close, self.join = worker.stop, worker.join


class QueueHandle:
    """JavaScript sends a task's arguments, and receives its result, in their stored form."""

    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._get_signature = cache(lambda name: TypedSignature(queue.tasks[name], name))
        self._waits: set[Promise[Any]] = set()
        self.count_jobs = queue.counts
        self.cancel, self.retry, self.remove = queue.cancel, queue.retry, queue.remove

    def add(self, job_type: str, data: Any, /, **options: Any) -> Promise[Fields]:
        if not (isinstance(job_type, str) and job_type in self._queue.tasks):
            return self._queue.add(job_type, data, **options).then(self._get_job_fields)
        try:
            args, kwargs = self._get_signature(job_type).load_arguments(data)
        except TypeError as error:
            raise TypeError(f"data does not fit {job_type}(): {error}") from None
        submitter = self._queue.tasks[job_type].options(**options)
        return submitter.enqueue(*args, **kwargs).then(self._get_job_fields)

    def get(self, job_id: str) -> Promise[Fields | None]:
        return self._queue.get(job_id).then(lambda job: self._get_job_fields(job) if job else None)

    def list_jobs(self, state: str, /, **options: Any) -> Promise[list[Fields]]:
        return self._queue.jobs(state, **options).then(lambda jobs: [*map(self._get_job_fields, jobs)])

    def wait(self, job_id: str) -> Promise[Any]:
        def wait_for_job(job: Job | None) -> Promise[Any]:
            if job is None:
                raise Cancelled(f"Job {job_id!r} has been removed from its store")
            return job.wait().on_progress(result.report_progress).then(partial(self._dump_result, job))

        result: Resolver[Any] = Resolver()
        result.resolve(self._queue.get(job_id).then(wait_for_job))
        self._waits.add(result.promise)
        add_listener(result.promise, self._waits.discard)
        return result.promise

    def send_signal(self, name: str, value: Any, job_id: str) -> Promise[bool]:
        return self._queue.send_signal(job_id, name, value)

    def close(self) -> Promise[None] | None:
        for promise in self._waits.copy():
            abort(promise, Closed("The queue was closed. The job is still in its store."))
        return None if self._queue.tasks else self._queue.close()  # A file's workers still use its queue.

    def _dump_result(self, job: Job, value: Any) -> Any:
        if value is None or job.type not in self._queue.tasks:
            return value
        return self._get_signature(job.type).result_converter.dump(value, "the result", False)

    def _get_job_fields(self, job: Job) -> Fields:
        return {
            "id": job.id,
            "type": job.type,
            "data": job.data,
            "state": job.state,
            "attempts": job.attempts,
            "errors": job.errors,
            "progress": job.progress and job.progress._asdict(),
            "value": self._dump_result(job, job.value),
            "priority": job.priority,
            "headers": job.headers,
            "concurrencyKey": job.concurrency_key,
            "parentId": job.parent_id,
            "createdAt": _to_milliseconds(job.created_at),
            "dueAt": _to_milliseconds(job.due_at),
            "startedAt": _to_milliseconds(job.started_at),
            "finishedAt": _to_milliseconds(job.finished_at),
        }


def _find_queue(module: ModuleType, name: str | None) -> Queue:
    queues = {each.name: each for each in vars(module).values() if isinstance(each, Queue) and each.tasks}
    filename = str(module.__file__).rpartition("/")[2]
    if not queues:
        raise ValueError(f"{filename} has no global aw.Queue with a task or a workflow")
    if name is None and len(queues) == 1:
        (name,) = queues
    if name not in queues:
        raise ValueError(f"queue must name one of the queues of {filename}, {[*queues]}, not {name!r}")
    return queues[name]


def _to_milliseconds(time: datetime | None) -> int | None:
    return None if time is None else round(time.timestamp() * 1000)
