"""Values as JSON, with tags for what JSON lacks and buffers on the side. The other half is values.mjs."""

import json
from array import array
from collections.abc import Callable, Mapping
from functools import partial
from math import isfinite
from typing import Any

from pyodide.ffi import to_js

from anyworker.errors import SerializationError

TAG = "\0"
MAX_DEPTH = 100
MAX_SAFE_INTEGER = 2**53 - 1
TYPE_CODES = {code: code for code in "bBhHiIqQfd"} | {"l": "i", "L": "I"}  # A long has 32 bits here.
_DECODERS: dict[str, Callable[[Any], object]] = {
    "int": partial(int, base=16),
    "float": float,
    "map": dict,
    "set": set,
}


def decode(text: str, attachments: Any, handles: Mapping[int, object]) -> Any:
    """`attachments` is a JavaScript array of buffers and Blobs. `handles` has the shared values."""

    def decode_object(fields: dict[str, Any]) -> object:
        if TAG not in fields:
            return fields
        kind, content = fields[TAG]
        if kind in _DECODERS:
            return _DECODERS[kind](content)
        if kind == "shared":
            return handles[content]
        if kind == "blob":
            return attachments[content]
        data = attachments[content].to_bytes()
        return data if kind == "B" else array(kind, data)

    return json.loads(text, object_hook=decode_object if '{"\\u0000":' in text else None)


def encode(value: Any, buffers: Any, path: tuple[object, ...] = ()) -> object:
    """What JSON can hold. Binary parts are pushed to `buffers`, a JavaScript array."""
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, int):
        return value if abs(value) <= MAX_SAFE_INTEGER else {TAG: ("int", hex(value))}
    if isinstance(value, float):
        return value if isfinite(value) else {TAG: ("float", json.dumps(value))}
    if len(path) > MAX_DEPTH:
        raise _create_error(path[:3], f"it contains itself, or is over {MAX_DEPTH} deep")
    if isinstance(value, list | tuple):
        return [encode(each, buffers, (*path, index)) for index, each in enumerate(value)]
    if isinstance(value, set | frozenset):
        return {TAG: ("set", encode(list(value), buffers, path))}
    if isinstance(value, dict):
        parts = {key: encode(each, buffers, (*path, key)) for key, each in value.items()}
        if TAG not in parts and all(isinstance(key, str) for key in parts):
            return parts
        return {TAG: ("map", [(encode(key, buffers, path), each) for key, each in parts.items()])}
    return _encode_array(value, buffers, path)


def _encode_array(value: Any, buffers: Any, path: tuple[object, ...]) -> object:
    is_numpy = hasattr(value, "__array_interface__") and hasattr(value, "tolist")
    if is_numpy and value.ndim > 1:
        return encode(list(value), buffers, path)
    try:
        view = memoryview(value)
    except (TypeError, ValueError):
        pass
    else:
        if view.ndim == getattr(value, "ndim", 1) == 1 and view.format in TYPE_CODES:
            return {TAG: (TYPE_CODES[view.format], buffers.push(to_js(view.tobytes())) - 1)}
        if is_numpy and type(plain := value.tolist()) is not type(value):
            return encode(plain, buffers, path)
    raise _create_error(path, f"a Python {type(value).__name__} is not plain data")


def _create_error(path: tuple[object, ...], reason: str) -> SerializationError:
    where = "".join(f"[{step!r:.40}]" for step in path)
    return SerializationError(f"Cannot send the result{where and ' at '}{where} to JavaScript: {reason}")
