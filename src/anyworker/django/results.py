"""How a task's call is stored in a job, and how a job becomes a `TaskResult`.

The job's type is the task's `module_path`, and its data has `args`, `kwargs` and `run_after`. A job has no
field for the workers that ran it, so they are in its progress message.
"""

import json
import secrets
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any, NamedTuple

from django.conf import settings
from django.tasks import Task, TaskResult, TaskResultStatus
from django.utils import timezone
from django.utils.json import normalize_json

from anyworker import Job
from anyworker.django.errors import read_errors

MAX_QUEUE_NAME_LENGTH = 40  # Django specifies that a result's id has fewer than 64 characters.
MAX_WORKER_ID_COUNT = 20  # A progress message has at most 2,000 characters.
UNKNOWN_WORKER_ID = "unknown"
STATUS_BY_STATE = {
    "delayed": TaskResultStatus.READY,
    "waiting": TaskResultStatus.READY,
    "running": TaskResultStatus.RUNNING,
    "completed": TaskResultStatus.SUCCESSFUL,
    "failed": TaskResultStatus.FAILED,
    "cancelled": TaskResultStatus.FAILED,
}


class RunLog(NamedTuple):
    first_started_at: datetime | None
    worker_ids: dict[int, str]  # By the number of the run, from 1.


def create_result_id(queue_name: str) -> str:
    """It is also the job's id. It has the queue's name because `get_result` is given nothing else."""
    return f"{secrets.token_hex(11)}-{queue_name}"


def get_queue_name(result_id: str) -> str:
    return result_id.partition("-")[2]


def to_json_value(value: Any) -> Any:
    """As in a `JSONField`, keys become strings, and choices become their values."""
    return json.loads(json.dumps(normalize_json(value)))


def build_job_data(task: Task, args: Any, kwargs: Any) -> Any:
    run_after = task.run_after and task.run_after.astimezone(UTC).isoformat()
    return to_json_value({"args": args, "kwargs": kwargs, "run_after": run_after})


def read_run_log(job: Job[Any]) -> RunLog:
    try:
        fields = json.loads(job.progress.message if job.progress else "")
        worker_ids = {int(number): str(each) for number, each in fields["worker_ids"].items()}
        return RunLog(datetime.fromisoformat(fields["started_at"]), worker_ids)
    except (AttributeError, KeyError, TypeError, ValueError):  # No worker has written it.
        return RunLog(job.started_at, {})


def encode_run_log(job: Job[Any], worker_id: str) -> str:
    """With `worker_id` for the current run."""
    started_at, worker_ids = read_run_log(job)
    latest_ids = [*worker_ids.items(), (job.run_count, worker_id)][-MAX_WORKER_ID_COUNT:]
    return json.dumps({"started_at": str(started_at), "worker_ids": dict(latest_ids)})


def build_result(task: Task, job: Job[Any], backend_alias: str) -> TaskResult:
    data = job.data if isinstance(job.data, dict) else {}
    if not isinstance(data.get("args"), list) or not isinstance(data.get("kwargs"), dict):
        raise ValueError(f"The data of job {job.id!r} must have a list 'args' and a dict 'kwargs'")
    run_after = datetime.fromisoformat(data["run_after"]) if data.get("run_after") else None
    run_log = read_run_log(job)
    result = TaskResult(
        task=replace(
            task,
            priority=job.priority,
            queue_name=job.queue_name,
            run_after=_convert_time(run_after),
            backend=backend_alias,
        ),
        id=job.id,
        status=STATUS_BY_STATE[job.state],
        enqueued_at=_convert_time(job.created_at),
        started_at=_convert_time(run_log.first_started_at),
        last_attempted_at=_convert_time(job.started_at),
        finished_at=_convert_time(job.finished_at),
        args=data["args"],
        kwargs=data["kwargs"],
        backend=backend_alias,
        errors=read_errors(job),
        worker_ids=[run_log.worker_ids.get(index + 1, UNKNOWN_WORKER_ID) for index in range(job.run_count)],
    )
    update_result(result, _return_value=job.value)
    return result


def update_result(result: TaskResult, **fields: Any) -> None:
    """`TaskResult` is frozen. Django's own backends set its fields like this."""
    for name, value in fields.items():
        object.__setattr__(result, name, value)


def _convert_time(time: datetime | None) -> Any:
    if time is None or settings.USE_TZ:
        return time
    return timezone.make_naive(time, timezone.get_default_timezone())
