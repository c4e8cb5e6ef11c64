"""`TaskBackend`: enqueues Django's tasks as jobs, and reads their results."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache
from typing import Any
from weakref import WeakValueDictionary

from django.apps import apps
from django.core import checks
from django.db import connections
from django.tasks import DEFAULT_TASK_QUEUE_NAME, Task, TaskResult, TaskResultStatus
from django.tasks.backends.base import BaseTaskBackend
from django.tasks.exceptions import InvalidTask, InvalidTaskBackend, TaskResultDoesNotExist
from django.tasks.signals import task_enqueued
from django.utils import timezone

from anyworker import Job, Queue, StoreError
from anyworker.django import results
from anyworker.django.databases import build_store_url, is_test_database
from anyworker.django.options import BackendOptions, parse_options
from anyworker.django.registry import declared_tasks, discover_tasks, register_task
from anyworker.stores import codec

# Django creates a backend for each thread and context, so they share their queues here.
_get_shared_queue = lru_cache(128)(Queue)


class _CommitCallback:
    def __init__(self, result: TaskResult, function: Callable[[], None]) -> None:
        self.result, self._function = result, function

    def __call__(self) -> None:
        self._function()


# By result id. Django holds the only strong reference, which it drops when the transaction ends.
_commit_callbacks: WeakValueDictionary[str, _CommitCallback] = WeakValueDictionary()


class TaskBackend(BaseTaskBackend):
    supports_async_task = True
    supports_defer = True
    supports_get_result = True
    supports_priority = True

    @cached_property
    def parsed_options(self) -> BackendOptions:
        """Not in the constructor, so that a system check can report the error."""
        try:
            return parse_options(self.options)
        except (TypeError, ValueError) as error:
            raise InvalidTaskBackend(f"TASKS[{self.alias!r}]['OPTIONS']: {error}") from None

    def validate_task(self, task: Task) -> None:
        super().validate_task(task)
        if not 0 < len(task.queue_name) <= results.MAX_QUEUE_NAME_LENGTH:
            raise InvalidTask(
                f"queue_name must have 1 to {results.MAX_QUEUE_NAME_LENGTH} characters, "
                f"not {task.queue_name!r:.80}"
            )
        register_task(task)

    def open_queue(self, name: str = DEFAULT_TASK_QUEUE_NAME) -> Queue:
        """A new `Queue` for the jobs of this backend. The caller closes it."""
        return self._create_queue(Queue, name)

    def _create_queue(self, factory: Callable[..., Queue], name: str) -> Queue:
        options = self.parsed_options
        url = options.store
        if options.uses_database:
            url = build_store_url(connections[options.database], options.url_parameters)
        return factory(name, url, keep=options.keep, lease=options.lease)

    @contextmanager
    def _use_queue(self, name: str) -> Iterator[Queue]:
        if is_test_database(connections[self.parsed_options.database]):
            with self.open_queue(name) as queue:
                yield queue
        else:
            yield self._create_queue(_get_shared_queue, name)

    def enqueue(self, task: Task, args: Any, kwargs: Any) -> TaskResult:
        self.validate_task(task)
        options = self.parsed_options
        connection, uses_database = connections[options.database], options.uses_database
        data = results.build_job_data(task, args, kwargs)
        result = TaskResult(
            task=task,
            id=results.create_result_id(task.queue_name),
            status=TaskResultStatus.READY,
            enqueued_at=None,
            started_at=None,
            last_attempted_at=None,
            finished_at=None,
            args=data["args"],
            kwargs=data["kwargs"],
            backend=self.alias,
            errors=[],
            worker_ids=[],
        )

        def finish_enqueue() -> None:
            if not uses_database:
                self._add_job(result, data, None)
            # An exception would make Django skip the later callbacks, and so lose their jobs.
            task_enqueued.send_robust(type(self), task_result=result)

        if uses_database:
            self._add_job(result, data, connection)
        else:
            codec.encode(data, "data", codec.Limits())  # Raises while the caller can still roll back.
        # With autocommit off, `on_commit` raises, which is right unless the job is in the transaction.
        is_manual_transaction = not (
            connection.settings_dict["AUTOCOMMIT"] if connection.connection is None else connection.autocommit
        )
        if connection.in_atomic_block or (is_manual_transaction and not uses_database):
            _commit_callbacks[result.id] = callback = _CommitCallback(result, finish_enqueue)
            connection.on_commit(callback)
        else:
            finish_enqueue()
        return result

    def _add_job(self, result: TaskResult, data: Any, connection: Any) -> None:
        task = result.task
        with self._use_queue(task.queue_name) as queue:
            queue.add(
                task.module_path,
                data,
                result.id,
                delay=max(0, task.run_after.timestamp() - time.time()) if task.run_after else 0,
                priority=int(task.priority),
                attempts=self.parsed_options.attempts,
                connection=connection,
            ).result()
        results.update_result(result, enqueued_at=timezone.now())

    def get_result(self, result_id: str) -> TaskResult:
        uncommitted = _commit_callbacks.get(result_id)  # First, as it may be committed during the read.
        if (job := self._read_job(str(result_id))) is None:
            if uncommitted is None:
                raise TaskResultDoesNotExist(result_id)
            return uncommitted.result
        if job.type not in declared_tasks:
            discover_tasks(self.parsed_options.imports)
        if job.type not in declared_tasks:
            raise TaskResultDoesNotExist(
                f"Job {job.id!r} has the type {job.type!r}, which is not a declared task. "
                "If it is one, add its module to the option `imports`."
            )
        return results.build_result(declared_tasks[job.type], job, self.alias)

    def _read_job(self, result_id: str) -> Job[Any] | None:
        queue_name = results.get_queue_name(result_id)
        is_served = queue_name in self.queues if self.queues else bool(queue_name)
        if not is_served or len(result_id) >= 64:
            return None
        with self._use_queue(queue_name) as queue:
            return queue.get(result_id).result()

    def check(self, **kwargs: Any) -> Iterator[checks.CheckMessage]:
        """It connects to nothing."""
        try:
            self._create_queue(Queue, DEFAULT_TASK_QUEUE_NAME)
        except InvalidTaskBackend as error:
            yield checks.Error(str(error), id="anyworker.E001")
        except (StoreError, TypeError, ValueError) as error:
            yield checks.Error(f"TASKS[{self.alias!r}]['OPTIONS']: {error}", id="anyworker.E001")
        if not apps.is_installed("anyworker.django"):
            yield checks.Warning(
                "The command `manage.py anyworker`, which runs the tasks, is not available.",
                hint="Add 'anyworker.django' to INSTALLED_APPS.",
                id="anyworker.W001",
            )
