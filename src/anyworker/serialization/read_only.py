"""Pickling a shared value, so that its arrays and buffers arrive read-only."""

import copyreg
import sys
from collections.abc import Sequence
from pickle import PickleBuffer
from typing import Any

from anyworker.serialization.buffers import LARGE_BYTES, PROTOCOL, Attach, Body, ReadOnlyPieces, Received
from anyworker.serialization.job_pickler import JobPickler


class ReadOnlyPickler(JobPickler):
    """NumPy's own pickle gives a writable copy of strided arrays, subclasses and several dtypes."""

    allows_writable_in_band = False

    def reducer_override(self, value: Any) -> Any:
        numpy = sys.modules.get("numpy")
        if numpy and issubclass(type(value), numpy.ndarray) and type(value) not in copyreg.dispatch_table:
            return _reduce_array(numpy, value)
        return super().reducer_override(value)


def attach_read_only(attach: Attach, pieces: Sequence[Received]) -> Body:
    return b"".join(pieces) if sum(map(len, pieces)) < LARGE_BYTES else attach(ReadOnlyPieces(pieces))


def _reduce_array(numpy: Any, array: Any) -> Any:
    kind = type(array)
    has_own_reducer = any(
        getattr(kind, name) is not getattr(numpy.ndarray, name)
        for name in ("__reduce__", "__reduce_ex__", "__setstate__")
    )
    if has_own_reducer or array.dtype.hasobject or not array.nbytes:
        reduced = array.__reduce_ex__(PROTOCOL) if has_own_reducer else array.__reduce__()
        has_state = isinstance(reduced, tuple) and len(reduced) == 3
        return (*reduced, None, None, _set_state_and_freeze) if has_state else reduced
    order = "F" if array.flags.fnc else "C"
    data = memoryview(numpy.asarray(array).ravel(order).view(numpy.uint8)).toreadonly()
    return _create_array, (kind, array.shape, array.dtype, PickleBuffer(data), order)


def _create_array(kind: type, shape: tuple[int, ...], dtype: object, data: Received, order: str) -> Any:
    return sys.modules["numpy"].ndarray.__new__(kind, shape, dtype, data, order=order)


def _set_state_and_freeze(array: Any, state: object) -> None:
    array.__setstate__(state)
    array.flags.writeable = False
    if (masked := sys.modules.get("numpy.ma")) and (mask := masked.getmask(array)) is not masked.nomask:
        mask.flags.writeable = False
