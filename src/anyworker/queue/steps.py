"""The texts of a history's "step" and "signal" entries, which are part of the stored format."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from anyworker.stores.codec import decode, to_json


class Call(NamedTuple):
    """An operation has started."""

    key: str  # Unique within the job.
    name: str
    due_at: int | None = None  # The end of its timer.
    child_id: str | None = None  # For a map, what precedes ".{index}".


class Outcome(NamedTuple):
    """An operation has ended, or with `retry_at`, one attempt at it."""

    key: str
    value: str | None = None  # As `codec.encode` returns it.
    error: str | None = None
    traceback: str | None = None
    retry_at: int | None = None


class Addition(NamedTuple):
    """An operation's children with the indexes in `range(start, stop)` have been added or retried."""

    key: str
    start: int
    stop: int


class StepRecord(NamedTuple):
    calls: Sequence[Call] = ()
    outcomes: Sequence[Outcome] = ()
    additions: Sequence[Addition] = ()
    position: int | None = None  # With this record, all calls caused by that many entries are recorded.
    failed_from: int | None = None  # The job is failing because of the entry with this index.
    failed_keys: Sequence[str] = ()  # Further operations that a retry has to undo.


class Signal(NamedTuple):
    id: str  # Tells a second signal from a repeated request.
    name: str
    value: str


_LIST_TYPES = {"calls": Call, "outcomes": Outcome, "additions": Addition}


def _to_object(value: Any) -> dict[str, Any]:
    return {name: item for name, item in zip(value._fields, value, strict=True) if item not in (None, (), [])}


def encode_record(record: StepRecord) -> str:
    values = _to_object(record)
    return to_json(
        values | {name: [*map(_to_object, values[name])] for name in _LIST_TYPES if name in values}
    )


def decode_record(text: str) -> StepRecord:
    """Raises `TypeError` or `ValueError` for a damaged text."""
    values = dict(json.loads(text))
    for name, item_type in _LIST_TYPES.items():
        if name in values:
            values[name] = [item_type(**item) for item in values[name]]
    return StepRecord(**values)


def encode_signal(signal: Signal) -> str:
    return to_json(signal._asdict())


def decode_signal(text: str) -> Signal:
    """Raises `TypeError` or `ValueError` for a damaged text."""
    signal = Signal(**json.loads(text))
    if not all(isinstance(field, str) for field in signal):
        raise TypeError("the fields of a signal must be strings")
    decode(signal.value)
    return signal
