"""Digests and copies of a call's arguments. Both cover data, and treat any other object as opaque."""

from collections import deque
from copy import copy
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from hashlib import sha256
from pathlib import PurePath
from typing import Any
from uuid import UUID

from anyworker.errors import SerializationError
from anyworker.tasks.conversion import get_fields

_SCALAR_TYPES = frozenset({str, int, float, bool, type(None)})
DIGEST_LENGTH = 16


def compute_digest(value: Any, is_stored: bool = False) -> str:
    """It is the same in every process, runtime and version. With `is_stored`, no object is opaque."""
    try:
        return sha256(_describe(value, is_stored).encode()).hexdigest()[:DIGEST_LENGTH]
    except RecursionError:
        raise SerializationError("An argument contains itself, or is nested too deeply") from None


def _describe(value: Any, is_stored: bool) -> str:
    if type(value) in _SCALAR_TYPES:
        return ascii(value)
    if isinstance(value, list | tuple | deque):
        return f"[{','.join([_describe(item, is_stored) for item in value])}]"
    if isinstance(value, set | frozenset | dict):  # Their order may differ between processes.
        items = value.items() if isinstance(value, dict) else value
        return f"{{{','.join(sorted([_describe(item, is_stored) for item in items]))}}}"
    if isinstance(value, bytes | bytearray):
        return f"bytes({sha256(value).hexdigest()})"
    if isinstance(value, PurePath):
        return ascii(value.as_posix())
    if isinstance(value, Enum):
        return ascii(value.name)
    if (fields := get_fields(value)) is not None:
        return _describe(fields, is_stored)
    if is_stored or isinstance(value, str | int | float | Decimal | UUID | date | time | timedelta | range):
        return ascii(str(value))
    return "object"


def copy_data(value: Any) -> Any:
    """A replay skips a step, so what the step changes in its arguments must not reach the workflow."""
    kind = type(value)
    if kind in _SCALAR_TYPES:
        return value
    if kind is list or kind is tuple:
        return kind(map(copy_data, value))
    if isinstance(value, tuple) and hasattr(kind, "_make"):
        return kind._make(map(copy_data, value))
    if kind is deque:
        return deque(map(copy_data, value), value.maxlen)
    if isinstance(value, set | bytearray):
        return copy(value)
    if isinstance(value, dict):
        duplicate = copy(value)
        for key, item in value.items():
            duplicate[key] = copy_data(item)
        return duplicate
    if (fields := get_fields(value)) is None:
        return value
    duplicate = copy(value)
    for name, item in fields.items():
        object.__setattr__(duplicate, name, copy_data(item))  # Also if it is frozen.
    return duplicate
