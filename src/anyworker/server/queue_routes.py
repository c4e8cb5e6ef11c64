"""`Queue`, over HTTP."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response
from starlette.concurrency import run_in_threadpool

from anyworker.promise.promise import Promise
from anyworker.queue.job import Job
from anyworker.queue.queue import JobQueue
from anyworker.server.dependencies import (
    CurrentManager,
    Name,
    describe_body,
    process_body,
    process_json_value,
    require_queue,
)
from anyworker.server.responses import create_response, format_job, format_job_summary
from anyworker.stores.codec import MAX_NAME_LENGTH, encode_name
from anyworker.stores.records import Position, State
from anyworker.stores.requests import ListJobs
from anyworker.stores.store import RequestRefused

MAX_PAGE_SIZE = 100
JOB_FIELDS = {
    "type": {"type": "string", "minLength": 1, "examples": ["notify"]},
    "data": {"examples": [{"order": 123}]},
    "id": {"type": ["string", "null"], "examples": [None]},
    "delay": {"type": "number", "minimum": 0, "default": 0},
    "priority": {"type": "integer", "default": 0},
    "attempts": {"type": "integer", "minimum": 1, "default": 3},
    "timeout": {"type": ["number", "null"], "examples": [None]},
    "concurrency_key": {"type": ["string", "null"], "examples": [None]},
    "headers": {"type": ["object", "null"], "examples": [None]},
}
NEW_JOB_SCHEMA = {"properties": JOB_FIELDS, "required": ["type"], "additionalProperties": False}
SIGNAL_BODY = {"requestBody": {"content": {"application/json": {"schema": {"examples": [True]}}}}}

AddableQueue = Annotated[JobQueue, require_queue("add")]
ReadableQueue = Annotated[JobQueue, require_queue("add", "work")]
SignalableQueue = Annotated[JobQueue, require_queue("signal")]
AdminQueue = Annotated[JobQueue, require_queue("admin")]

router = APIRouter(prefix="/api/queues/{queue}", tags=["Queues"])


@router.get("")
async def count_jobs(queue: ReadableQueue) -> Response:
    return create_response(await queue.counts())


@router.post("/jobs", openapi_extra=describe_body(NEW_JOB_SCHEMA))
async def add_job(queue: AddableQueue, request: Request) -> Response:
    """Responds once the job is committed. If its id is unfinished or completed, that job is returned."""

    def add(fields: dict[str, Any]) -> Promise[Job]:
        if "type" not in fields or fields.keys() - JOB_FIELDS:
            raise ValueError(f"A job must have a type, and no fields but {', '.join(JOB_FIELDS)}")
        return queue.add(**fields)

    return await _create_job_response(await (await process_body(request, add)))


@router.get("/jobs")
async def list_jobs(
    queue: AdminQueue,
    manager: CurrentManager,
    state: State = "failed",
    limit: Annotated[int, Query(ge=1, le=MAX_PAGE_SIZE)] = 50,
    after: Annotated[str | None, Query(pattern=r"^[0-9]{1,15}-[0-9]{1,15}$")] = None,
    job_type: Annotated[str | None, Query(alias="type", min_length=1, max_length=MAX_NAME_LENGTH)] = None,
    order: Literal["oldest", "newest"] = "oldest",
) -> Response:
    """Without data or results. For the following page, pass this one's `next` as `after`."""
    request = ListJobs(
        encode_name("queue", queue.name),
        state,
        limit,
        after=Position._make(map(int, after.split("-"))) if after else None,
        type=job_type and encode_name("type", job_type),
        is_descending=order == "newest",
        parts=["errors"],
    )
    page = await manager.store.submit(request)
    # Unlike an id, a position stays valid when that job changes its state.
    position = page.jobs[-1].position if page.is_truncated or len(page.jobs) == limit else None
    summaries = [format_job_summary(Job.from_record(record)) for record in page.jobs]
    return create_response({"jobs": summaries, "next": position and f"{position.rank}-{position.sequence}"})


@router.delete("/jobs")
async def purge_jobs(queue: AdminQueue, state: State) -> Response:
    """Deletes every job in that state, and returns their count."""
    return create_response(await queue.purge(state))


@router.get("/jobs/{id}")
async def get_job(queue: ReadableQueue, id: Name) -> Response:
    return await _create_job_response(await _get_existing_job(queue, id))


@router.delete("/jobs/{id}")
async def remove_job(queue: AdminQueue, id: Name) -> Response:
    return await _create_change_response(await queue.remove(id), queue, id)


@router.post("/jobs/{id}/cancel")
async def cancel_job(queue: AdminQueue, id: Name) -> Response:
    """409 if it has finished."""
    return await _create_change_response(await queue.cancel(id), queue, id)


@router.post("/jobs/{id}/retry")
async def retry_job(queue: AdminQueue, id: Name) -> Response:
    """409 unless it is failed or cancelled."""
    return await _create_change_response(await queue.retry(id), queue, id)


@router.post("/jobs/{id}/signals/{name}", openapi_extra=SIGNAL_BODY)
async def send_signal(queue: SignalableQueue, id: Name, name: Name, request: Request) -> Response:
    """The body is the signal's value: any JSON, or empty for null. 409 if the job has finished."""
    sent = await process_json_value(request, lambda value: queue.send_signal(id, name, value))
    return await _create_change_response(await sent, queue, id)


@router.post("/pause")
async def pause_queue(queue: AdminQueue) -> Response:
    await queue.pause()
    return create_response(None)


@router.post("/resume")
async def resume_queue(queue: AdminQueue) -> Response:
    await queue.resume()
    return create_response(None)


async def _get_existing_job(queue: JobQueue, id: str) -> Job:
    if job := await queue.get(id):
        return job
    raise RequestRefused(f"The queue {queue.name!r:.80} has no job {id!r:.80}", 404)


async def _create_job_response(job: Job) -> Response:
    return await run_in_threadpool(lambda: create_response(format_job(job)))  # It may be large.


async def _create_change_response(is_changed: bool, queue: JobQueue, id: str) -> Response:
    if not is_changed:
        raise RequestRefused(f"The job is {(await _get_existing_job(queue, id)).state}", 409)
    return create_response(None)
