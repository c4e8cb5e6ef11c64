"""Decodes and validates the requests of a WebSocket. Stores trust what this returns."""

from collections.abc import Sequence
from dataclasses import MISSING, dataclass, fields, is_dataclass
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, ConfigDict, Field, Strict, TypeAdapter, ValidationError, create_model

from anyworker.bus.bus import LIMITS
from anyworker.queue.client import MAX_DELETE_COUNT, MAX_SIGNAL_BYTES
from anyworker.queue.options import MAX_HEADER_BYTES
from anyworker.stores import requests
from anyworker.stores.codec import MAX_NAME_LENGTH
from anyworker.stores.records import (
    MAX_DURATION_MS,
    MAX_PRIORITY,
    Claim,
    Event,
    Feed,
    JobOptions,
    Lease,
    Outcome,
    Part,
    Position,
    Rate,
    Settlement,
    State,
)
from anyworker.stores.remote.protocol import MAX_JOB_COUNT, MAX_MESSAGE_BYTES, MAX_TYPE_COUNT, MAX_VALUE_BYTES
from anyworker.stores.store import RequestRefused

MAX_PROGRESS_BYTES = 2**15
MAX_SIGNAL_TEXT_BYTES = 2 * MAX_SIGNAL_BYTES + 2**15  # The value as a JSON string, with a name and an id.
MAX_CHILD_GROUP_COUNT = 1000
MAX_INTEGER = 2**53 - 1  # Lua and JavaScript have only doubles.


@dataclass(slots=True)
class Subscribe:
    feed: Feed


@dataclass(slots=True)
class Unsubscribe:
    feed: Feed


ClientRequest = requests.Request[Any] | Subscribe | Unsubscribe

# The language of `codec.is_encoded_name`, which takes seconds for a message that is full of escapes.
_TAIL = "(?:%[89AB][0-9A-F])"
_CHARACTER = "|".join(
    [
        "[A-Za-z0-9_.~-]",
        "%(?:[01][0-9A-F]|2[0-9A-CF]|3[A-F]|[46]0|5[B-E]|7[B-DF])",
        f"%(?:C[2-9A-F]|D[0-9A-F]){_TAIL}",
        f"%(?:E0%[AB][0-9A-F]|E[1-9A-F]{_TAIL}){_TAIL}",
        f"%(?:F0%[9AB][0-9A-F]|F[1-3]{_TAIL}|F4%8[0-9A-F]){_TAIL}{_TAIL}",
    ]
)
_NAME_PATTERN = f"^(?:{_CHARACTER})+$"


def _validate_name_length(name: str) -> str:
    if len(name) > MAX_NAME_LENGTH and (byte_count := len(name) - 2 * name.count("%")) > MAX_NAME_LENGTH:
        tail_count = sum(map(name.count, ("%8", "%9", "%A", "%B")))
        if byte_count - tail_count > MAX_NAME_LENGTH:
            raise ValueError(f"a name must have at most {MAX_NAME_LENGTH} characters")
    return name


def _validate_text(text: str, max_bytes: int) -> str:
    if not text.isascii() or "\0" in text:
        raise ValueError("a text must be ASCII, with no NUL")
    if len(text) > max_bytes:
        raise ValueError(f"it may have {max_bytes:,} bytes, and has {len(text):,}")
    return text


def _validate_distinct(items: list[Any]) -> list[Any]:
    if len(set(items)) < len(items):
        raise ValueError("the list has duplicates")
    return items


def _validate_options(options: JobOptions) -> JobOptions:
    if options.is_count_exempt and options.keep_ms is None:
        raise ValueError("is_count_exempt requires keep_ms")
    return options


def _validate_new_jobs(groups: Sequence[requests.AddJobs | requests.Children]) -> None:
    job_count = options_size = 0
    for group in groups:
        job_count += len(group.data_by_id)
        options_size += len(group.data_by_id) * sum(
            len(each) for each in group.options if isinstance(each, str)
        )
    if job_count > MAX_JOB_COUNT:
        raise ValueError(f"it may add {MAX_JOB_COUNT:,} jobs, and adds {job_count:,}")
    if options_size > MAX_MESSAGE_BYTES:
        raise ValueError(f"the options, once for each job, may have {MAX_MESSAGE_BYTES:,} bytes in all")


def _define_integer(minimum: int, maximum: int = MAX_INTEGER) -> Any:
    return Annotated[int, Field(ge=minimum, le=maximum)]


def _define_text(max_bytes: int) -> Any:
    return Annotated[str, AfterValidator(lambda text: _validate_text(text, max_bytes))]


def _define_list(item: Any, max_length: int) -> Any:
    return Annotated[list[item], Field(max_length=max_length, fail_fast=True)]


def _define_set(item: Any, max_length: int) -> Any:
    return Annotated[_define_list(item, max_length), AfterValidator(_validate_distinct)]


def _define_array(record_class: Any, *field_types: Any) -> Any:
    """A JSON array that becomes a `record_class`."""
    return Annotated[tuple[field_types], Strict(False), AfterValidator(record_class._make)]  # type: ignore[valid-type]


def _define_object(record_class: Any, /, **field_types: Any) -> Any:
    """A JSON object that becomes a `record_class`. An absent field has its default, or else is null."""
    defaults: Any
    if is_dataclass(record_class):
        defaults = {each.name: each.default for each in fields(record_class) if each.default is not MISSING}
    else:
        defaults = record_class._field_defaults
    definitions: dict[str, Any] = {
        name: (field_type, Field(default=defaults.get(name), validate_default=name not in defaults))
        for name, field_type in field_types.items()
    }
    model = create_model(record_class.__name__, __config__=ConfigDict(strict=True), **definitions)
    return Annotated[model, AfterValidator(lambda instance: record_class(**instance.__dict__))]


_NAME: Any = Annotated[
    str, Field(max_length=12 * MAX_NAME_LENGTH, pattern=_NAME_PATTERN), AfterValidator(_validate_name_length)
]
_TOKEN: Any = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.~%-]{1,200}$")]
_EMPTY: Any = Literal[""]
_TEXT = _define_text(MAX_MESSAGE_BYTES)
_DURATION = _define_integer(0, MAX_DURATION_MS)
_COUNT = _define_integer(0)
_DELETE_LIMIT = _define_integer(0, MAX_DELETE_COUNT)
_PARTS = _define_set(Part, 4)
_FEED = _define_array(Feed, Literal["jobs", "work", "bus"], _NAME)
_LEASE = _define_object(Lease, id=_NAME, token=_TOKEN)
_OPTIONS = _define_object(
    JobOptions,
    type=_NAME,
    priority=_define_integer(-MAX_PRIORITY, MAX_PRIORITY),
    delay_ms=_DURATION,
    max_attempts=_define_integer(1),
    timeout_ms=_DURATION | None,
    keep_ms=_DURATION | None,
    is_count_exempt=bool,
    concurrency_key=_NAME | None,
    headers=_define_text(MAX_HEADER_BYTES) | None,
)
_VALID_OPTIONS: Any = Annotated[_OPTIONS, AfterValidator(_validate_options)]
_DATA_BY_ID: Any = Annotated[
    dict[_NAME, _define_text(MAX_VALUE_BYTES)],  # type: ignore[misc]
    Field(max_length=MAX_JOB_COUNT, fail_fast=True),
]
_CHILDREN = _define_object(requests.Children, options=_VALID_OPTIONS, data_by_id=_DATA_BY_ID)
_SETTLEMENT = _define_object(
    Settlement,
    id=_NAME,
    token=_TOKEN,
    outcome=Outcome,
    result=_TEXT | None,
    error=_TEXT | None,
    delay_ms=_DURATION | None,
    clears_history=bool,
    read_length=_COUNT | None,
    wake_length=_COUNT | None,
)
_RATE = _define_object(
    Rate, name=_NAME, type=_NAME, limit=_define_integer(1), period_ms=_define_integer(1, MAX_DURATION_MS)
)
_CLAIM = _define_object(
    Claim,
    token=_TOKEN,
    types=_define_set(_NAME, MAX_TYPE_COUNT) | None,
    limit=_COUNT,
    lease_ms=_DURATION,
    rates=_define_list(_RATE, MAX_TYPE_COUNT),
    is_repeat=bool,
)
_MESSAGE = _define_array(Event, Literal["message"], _NAME, _EMPTY, _define_text(6 * LIMITS.max_bytes))

_FIELD_TYPES: dict[type, dict[str, Any]] = {
    requests.AddJobs: {"options": _VALID_OPTIONS, "data_by_id": _DATA_BY_ID, "may_replace": bool},
    requests.SettleAndClaim: {
        "settlements": _define_list(_SETTLEMENT, MAX_JOB_COUNT),
        "claim": _CLAIM | None,
    },
    requests.UpdateJob: {
        "lease": _LEASE,
        "progress": _define_text(MAX_PROGRESS_BYTES) | None,
        "permille": _define_integer(0, 1000) | None,
        "is_isolated": bool,
    },
    requests.SyncHistory: {
        "lease": _LEASE,
        "start": _COUNT,
        "step": _TEXT | None,
        "step_count": _COUNT,
        "children": _define_list(_CHILDREN, MAX_CHILD_GROUP_COUNT),
    },
    requests.SendSignal: {"id": _NAME, "text": _define_text(MAX_SIGNAL_TEXT_BYTES)},
    requests.RenewLeases: {"leases": _define_list(_LEASE, MAX_JOB_COUNT), "lease_ms": _DURATION},
    requests.GetJobs: {"ids": _define_list(_NAME, MAX_JOB_COUNT), "parts": _PARTS},
    requests.ListJobs: {
        "state": State,
        "limit": _COUNT,
        "after": _define_object(Position, rank=_COUNT, sequence=_COUNT) | None,
        "type": _NAME | None,
        "is_descending": bool,
        "parts": _PARTS,
    },
    requests.CountJobs: {},
    requests.CancelJob: {"id": _NAME},
    requests.RetryJob: {"id": _NAME},
    requests.RemoveJob: {"id": _NAME},
    requests.PurgeJobs: {"state": State, "limit": _DELETE_LIMIT},
    requests.PruneJobs: {"keep_ms": _DURATION | None, "keep_count": _COUNT | None, "limit": _DELETE_LIMIT},
    requests.SetPaused: {"is_paused": bool},
    requests.ListQueues: {"queue": _EMPTY},
    requests.SwapMetadata: {
        "kind": requests.MetadataKind,
        "name": _NAME,
        "expected": _TEXT | None,
        "value": _TEXT | None,
    },
    requests.Publish: {"queue": _EMPTY, "message": _MESSAGE},
}
_ADAPTERS: dict[str, TypeAdapter[Any]] = {
    request_class.__name__: TypeAdapter(_define_object(request_class, **{"queue": _NAME} | field_types))
    for request_class, field_types in _FIELD_TYPES.items()
} | {each.__name__: TypeAdapter(_define_object(each, feed=_FEED)) for each in (Subscribe, Unsubscribe)}


def decode_request(value: Any) -> ClientRequest:
    """Raises `RequestRefused`."""
    operation = value.get("operation") if isinstance(value, dict) else None
    if not isinstance(operation, str) or operation not in _ADAPTERS:
        raise RequestRefused(f"A request must be an object whose operation is one of {', '.join(_ADAPTERS)}")
    try:
        request: ClientRequest = _ADAPTERS[operation].validate_python(value)
        if isinstance(request, requests.AddJobs):
            _validate_new_jobs([request])
        elif isinstance(request, requests.SyncHistory):
            _validate_new_jobs(request.children)
    except ValidationError as error:
        first = error.errors(include_input=False, include_url=False)[0]
        path = ".".join(f"{part!s:.40}" for part in first["loc"])
        reason = first["msg"].replace(f"match pattern '{_NAME_PATTERN}'", "be a percent-encoded name")
        raise RequestRefused(f"Invalid {operation}.{path}: {reason}") from None
    except ValueError as error:
        raise RequestRefused(f"Invalid {operation}: {error}") from None
    return request
