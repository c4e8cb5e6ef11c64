"""Requests, results and events as JSON, for a JavaScript worker and for a manager.

A request is an object with the fields of its class, and the class's name as "operation". Every record is an
object with its field names, from which a sender may omit those that are null or have their default. Only
events and feeds are arrays, in field order.
"""

import json
from collections.abc import Callable
from dataclasses import fields
from typing import Any

from anyworker.stores.records import GAP, Event, HistoryEntry, JobRecord, Settlement
from anyworker.stores.requests import (
    AddJobs,
    AddResult,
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

_EMPTY_RECORD: dict[str, Any] = dict.fromkeys(JobRecord._fields) | JobRecord._field_defaults
_SCALAR_FIELDS = JobRecord._fields[: JobRecord._fields.index("errors")]


def to_json_value(value: Any) -> Any:
    """Converts a request or a result into dicts, lists and scalars."""
    if type(value) is JobRecord and not value.errors and not value.history:  # The bulk of a reply.
        return {name: item for name, item in zip(_SCALAR_FIELDS, value, strict=False) if item is not None}
    if type(value) is Settlement:
        return {name: item for name, item in zip(value._fields, value, strict=True) if item is not None}
    if isinstance(value, Request):
        converted = {field.name: to_json_value(getattr(value, field.name)) for field in fields(value)}
        return converted | {"operation": type(value).__name__}
    if not isinstance(value, tuple | list) or isinstance(value, Event):
        return value
    if (names := getattr(value, "_fields", None)) is None:
        return [to_json_value(item) for item in value]
    defaults = _EMPTY_RECORD if type(value) is JobRecord else value._field_defaults  # type: ignore[union-attr]
    return {
        name: to_json_value(item) if isinstance(item, tuple | list) else item
        for name, item in zip(names, value, strict=True)
        if item != defaults.get(name, ...)
    }


def _decode_record(values: dict[str, Any]) -> JobRecord:
    if history := values.get("history"):
        values["history"] = [HistoryEntry(**entry) for entry in history]
    return JobRecord._make((_EMPTY_RECORD | values).values())


def _decode_jobs(values: dict[str, Any]) -> dict[str, Any]:
    return values | {"jobs": [_decode_record(job) for job in values["jobs"]]}


def _decode_history(values: dict[str, Any]) -> HistoryPage:
    return HistoryPage([HistoryEntry(**entry) for entry in values["entries"]], values["length"])


_RESULT_DECODERS: dict[type, Callable[[Any], Any]] = {
    AddJobs: lambda values: AddResult(**values),
    SettleAndClaim: lambda values: ClaimResult(**_decode_jobs(values)),
    GetJobs: lambda jobs: [job and _decode_record(job) for job in jobs],
    ListJobs: lambda values: JobPage(**_decode_jobs(values)),
    SyncHistory: lambda values: values and _decode_history(values),
    CountJobs: lambda values: QueueStatus(**values),
}


def decode_result(request: Request[Any], value: Any) -> Any:
    decode = _RESULT_DECODERS.get(type(request))
    return decode(value) if decode else value


def decode_events(text: str | bytes) -> list[Event]:
    """Malformed text, which another program may have published, counts as a gap."""
    try:
        return [Event._make(values) for values in json.loads(text)]
    except (TypeError, ValueError, RecursionError):
        return [Event(GAP)]
