"""Requests as the JSON that the SQL functions take, and their results from the JSON that those return."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from anyworker.stores.codec import to_json
from anyworker.stores.messages import to_json_value
from anyworker.stores.records import STATES, HistoryEntry, JobOptions, JobRecord
from anyworker.stores.requests import (
    AddJobs,
    AddResult,
    Children,
    ClaimResult,
    CountJobs,
    GetJobs,
    HistoryPage,
    JobPage,
    ListJobs,
    QueueStatus,
    Request,
    SettleAndClaim,
    SyncHistory,
)

_ERRORS_INDEX = JobRecord._fields.index("errors")


def encode_jobs(jobs: AddJobs | Children) -> dict[str, Any]:
    """With two arrays, since jsonb does not keep the order of an object's keys."""
    data_by_id = jobs.data_by_id
    return {"options": jobs.options._asdict(), "ids": list(data_by_id), "texts": list(data_by_id.values())}


@lru_cache(256)
def encode_options(options: JobOptions) -> bytes:
    """As a literal of the SQL type job_options, in which NULL is an empty field."""
    texts = ["" if value is None else str(value) for value in options]
    fields = [text and '"' + text.replace("\\", "\\\\").replace('"', '""') + '"' for text in texts]
    return f"({','.join(fields)})".encode()


def encode_request(request: Request[Any]) -> str:
    if type(request) is AddJobs:
        return to_json(encode_jobs(request) | {"operation": "AddJobs", "may_replace": request.may_replace})
    values = to_json_value(request)
    if type(request) is SyncHistory:
        values["children"] = [encode_jobs(children) for children in request.children]
    return to_json(values)


def _decode_entries(entries: list[list[str]]) -> list[HistoryEntry]:
    return list(map(HistoryEntry._make, entries))


def _decode_record(values: list[Any]) -> JobRecord:
    """`values` are its fields in order, of which the history may be missing."""
    errors, *history = values[_ERRORS_INDEX:]
    values[_ERRORS_INDEX:] = errors or (), _decode_entries(*history) if history else ()
    return JobRecord._make(values)


def _decode_claim(refused_ids: list[str], jobs: list[Any], *timing: Any) -> ClaimResult:
    return ClaimResult(refused_ids, list(map(_decode_record, jobs)), *timing)


# Each takes the items of a JSON array.
_DECODERS: dict[type, Callable[..., Any]] = {
    AddJobs: AddResult,
    CountJobs: lambda counts, is_paused: QueueStatus(
        {each: counts.get(each, 0) for each in STATES}, is_paused
    ),
    GetJobs: lambda *jobs: [job and _decode_record(job) for job in jobs],
    ListJobs: lambda jobs, is_truncated: JobPage(list(map(_decode_record, jobs)), is_truncated),
    SettleAndClaim: _decode_claim,
    SyncHistory: lambda entries, length: HistoryPage(_decode_entries(entries), length),
}


def decode_result(request: Request[Any], value: Any) -> Any:
    decode = _DECODERS.get(type(request))
    return decode(*value) if decode and value is not None else value
