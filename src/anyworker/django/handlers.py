"""The job handlers that run Django's tasks, with their signals and the upkeep of their connections."""

from collections.abc import Callable
from functools import partial
from inspect import iscoroutinefunction
from traceback import format_exception
from typing import Any

from asgiref.sync import ThreadSensitiveContext, sync_to_async
from django.core.cache import close_caches
from django.db import close_old_connections, connections, reset_queries
from django.tasks import Task, TaskContext, TaskResultStatus
from django.tasks.signals import task_finished, task_started
from django.utils import timezone

from anyworker import Job, progress
from anyworker.django import results
from anyworker.django.backend import TaskBackend
from anyworker.django.databases import is_test_database
from anyworker.django.errors import StoredTaskError, add_class_note, get_class_path
from anyworker.queue import lifecycle


class TaskRun:
    """One run of a task. Its methods may use the ORM, so none is called on the event loop."""

    def __init__(self, backend: TaskBackend, worker_id: str, task: Task, job: Job[Any]) -> None:
        self._sender, self._job = type(backend), job
        self._run_log = results.encode_run_log(job, worker_id)
        self._write_run_log()
        self._result = result = results.build_result(task, job, backend.alias)
        context = [TaskContext(task_result=result)] if task.takes_context else []
        self.call_task = partial(task.func, *context, *result.args, **result.kwargs)

    def start(self) -> None:
        reset_queries()
        close_old_connections()
        task_started.send_robust(self._sender, task_result=self._result)

    def succeed(self, value: Any) -> Any:
        value = results.to_json_value(value)
        self._write_run_log()  # The task may have replaced it with a progress report.
        results.update_result(self._result, _return_value=value)
        self._finish(TaskResultStatus.SUCCESSFUL)
        return value

    def fail(self, error: BaseException) -> None:
        """Call it in the `except` block: Django's receiver logs the current exception."""
        self._write_run_log()
        outcome = lifecycle.classify_error(error)
        is_final = lifecycle.is_final_failure(error, self._job.attempts, self._job.max_attempts)
        if outcome == "drop" or (outcome == "fail" and is_final):
            path, traceback = get_class_path(type(error)), "".join(format_exception(error))
            self._result.errors.append(StoredTaskError(exception_class_path=path, traceback=traceback))
            self._finish(TaskResultStatus.FAILED)
        add_class_note(error)

    def _finish(self, status: TaskResultStatus) -> None:
        results.update_result(self._result, status=status, finished_at=timezone.now())
        task_finished.send_robust(self._sender, task_result=self._result)

    def _write_run_log(self) -> None:
        if self._job.progress is None or self._job.progress.message != self._run_log:
            progress(0, message=self._run_log)


def create_handler(backend: TaskBackend, worker_id: str, task: Task) -> Callable[[Job[Any]], Any]:
    def run_plain_task(job: Job[Any]) -> Any:
        run = TaskRun(backend, worker_id, task, job)
        try:
            run.start()
            return run.succeed(run.call_task())
        except BaseException as error:
            run.fail(error)
            raise
        finally:
            _close_connections(is_thread_reused=True)

    async def run_async_task(job: Job[Any]) -> Any:
        run = TaskRun(backend, worker_id, task, job)
        # As for an ASGI request, its ORM calls get a thread, and so a connection, of their own.
        async with ThreadSensitiveContext():
            try:
                await sync_to_async(run.start)()
                return await sync_to_async(run.succeed)(await run.call_task())
            except (Exception, SystemExit) as error:  # Not a cancellation, which is no failure of the task.
                await sync_to_async(run.fail)(error)
                raise
            finally:
                await sync_to_async(_close_connections)(is_thread_reused=False)

    return run_async_task if iscoroutinefunction(task.func) else run_plain_task


def _close_connections(is_thread_reused: bool) -> None:
    close_caches()
    for connection in connections.all(initialized_only=True):
        if is_thread_reused and not is_test_database(connection):
            connection.close_if_unusable_or_obsolete()
        else:
            connection.close()
