"""Validates the options of a job, and converts them to their stored form."""

from collections.abc import Callable, Mapping
from datetime import timedelta
from functools import lru_cache
from hashlib import sha256
from math import ceil, inf
from typing import Any, Protocol, runtime_checkable

from anyworker.promise.promise import Promise
from anyworker.queue.compose import RESERVED_TYPE
from anyworker.stores import codec
from anyworker.stores.records import MAX_DURATION_MS, MAX_PRIORITY, JobOptions, Rate
from anyworker.validation import validate_integer, validate_range

Duration = float | timedelta
Headers = Mapping[str, Any]

MAX_ATTEMPTS = 2**31 - 1
MAX_RATE_LIMIT = 10_000
MAX_HEADER_BYTES = 16 * 2**10


@runtime_checkable
class HandlerPool(Protocol):
    @property
    def closed(self) -> bool: ...
    @property
    def submit(self) -> Callable[..., Promise[Any]]: ...


def to_milliseconds(parameter: str, duration: Any, minimum_seconds: float = 0) -> int:
    return ceil(round(validate_range(parameter, duration, minimum_seconds, MAX_DURATION_MS / 1000) * 1000, 3))


def encode_type(job_type: str) -> str:
    if job_type == RESERVED_TYPE:
        raise ValueError(f"type cannot be {RESERVED_TYPE!r}, which is reserved for the steps of `compose`")
    return codec.encode_name("type", job_type)


def _convert_options(
    job_type: str,
    delay: Duration,
    priority: int,
    attempts: int,
    timeout: Duration | None,
    keep_ms: int | None,
    is_count_exempt: bool,
) -> JobOptions:
    return JobOptions(
        encode_type(job_type),
        validate_integer("priority", priority, -MAX_PRIORITY, MAX_PRIORITY),
        to_milliseconds("delay", delay),
        min(validate_integer("attempts", attempts, 1), MAX_ATTEMPTS),
        None if timeout is None else to_milliseconds("timeout", timeout, 0.001),
        keep_ms,
        is_count_exempt,
    )


_convert_options_cached = lru_cache(256, typed=True)(_convert_options)


def build_options(*arguments: Any) -> JobOptions:
    """Takes the arguments of `_convert_options`. Validation costs as much as the rest of an `add`."""
    try:
        return _convert_options_cached(*arguments)
    except TypeError:  # For an argument that cannot be hashed, this raises the error that names it.
        return _convert_options(*arguments)


def validate_headers(headers: Any) -> Mapping[str, Any]:
    if headers is not None and not isinstance(headers, Mapping):
        raise TypeError(f"headers must be a dict, not {headers!r:.80}")
    return headers or {}


def encode_headers(headers: dict[str, Any]) -> str | None:
    text = codec.encode(headers, "headers", codec.Limits())
    if len(text) > MAX_HEADER_BYTES:
        raise ValueError(f"headers must have at most {MAX_HEADER_BYTES:,} bytes as JSON, not {len(text):,}")
    return text if headers else None


def validate_backoff(backoff: Any) -> Callable[[int], Any] | None:
    if backoff is None or callable(backoff):
        return backoff  # type: ignore[no-any-return]
    seconds = validate_range("backoff", backoff, 0, inf)
    return lambda _: seconds


def validate_pool(pool: Any) -> None:
    if pool is not None and not isinstance(pool, HandlerPool):
        raise TypeError(f"pool must be a Pool, not {pool!r:.80}")


def build_rate(job_type: str, rate: Any) -> Rate:
    if not isinstance(rate, tuple | list) or len(rate) != 2:
        raise TypeError(f"rate must be (jobs, seconds), such as (10, 1.0), not {rate!r:.80}")
    limit = validate_integer("rate's jobs", rate[0], 1, MAX_RATE_LIMIT)
    seconds = validate_range("rate's seconds", rate[1], 0.001, 10**8)
    encoded_type = encode_type(job_type)
    # The name is stored, so this text is part of the format.
    name = sha256(f"{encoded_type} Rate(jobs={limit}, seconds={seconds})".encode()).hexdigest()[:24]
    return Rate(name, encoded_type, limit, to_milliseconds("rate's seconds", seconds))
