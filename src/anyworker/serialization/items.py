"""Capturing the items and results of a `map` one by one, although they are sent in chunks."""

import pickle
from collections.abc import Callable
from typing import Any

from anyworker.serialization.buffers import ATOMS, LARGE_BYTES, load_block

MAX_FLAT_LENGTH = 64
# No captured value has one of these types unless it is a pickle.
PICKLED_TYPES = frozenset({bytearray, memoryview, pickle.PickleBuffer})


def capture_value(value: Any, encode: Callable[[Any], bytes]) -> Any:
    """The value itself if it is immutable, a copy if it is small and flat, or else its pickle."""
    kind = type(value)
    if kind in ATOMS:
        return value
    is_small = (kind is tuple or kind is list or kind is dict) and len(value) <= MAX_FLAT_LENGTH
    if is_small and ATOMS.issuperset(map(type, (*value, *value.values()) if kind is dict else value)):
        return kind(value)
    pickled = bytearray(encode(value))
    return pickled if len(pickled) < LARGE_BYTES else pickle.PickleBuffer(pickled)


def restore_value(captured: Any) -> Any:
    return load_block(captured) if type(captured) in PICKLED_TYPES else captured
