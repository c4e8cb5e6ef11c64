"""What pickling must allow for under Pyodide: JavaScript's values, and its small stack."""

import re
import sys
import weakref
from array import array
from collections import deque
from collections.abc import Callable
from functools import cache
from importlib import import_module
from operator import getitem
from typing import Any

from pyodide.ffi import JsNull, JsProxy

from anyworker.serialization.shared import Packet, Shared

FROM_JAVASCRIPT = (JsProxy, JsNull, memoryview)
STACK_BYTES = 256 * 1024  # Enough for over 1,000 nested lists, or 300 nested objects.
C_CALLS = 1000  # Enough for about 500 nested lists, or 300 nested objects.
C_RECURSION_REMAINING = 36  # That field's offset in the PyThreadState of Python 3.13, on wasm32.
BLOB_DIRECTORY = "/dev/blobs"

blob_changes: deque[tuple[str, Any]] = (
    deque()
)  # For the backend: each path with its Blob, or None once freed.
_guarding = False


def reduce_proxy(pickler: Any, value: Any) -> Any:
    for name in "js", "pyodide_js":
        if value is sys.modules.get(name):
            return import_module, (name,)
    plain: Any
    if isinstance(value, JsNull):
        plain = None
    elif isinstance(value, memoryview):  # What `to_py` makes of a typed array.
        plain = value.tobytes() if value.format == "B" else array(value.format, value.tobytes())
    elif isinstance(plain := value.to_py(), JsProxy):
        if _is_blob(value) and (reduced := _reduce_blob(pickler, value)):
            return reduced
        kind = getattr(getattr(value, "constructor", None), "name", value.typeof)
        raise TypeError(f"a JavaScript {kind} is not plain data, and exists only where it was made")
    return getitem, ((plain,), 0)


def _is_blob(value: Any) -> bool:
    import js

    return bool(js.Object.prototype.isPrototypeOf.call(js.Blob.prototype, value))


def _reduce_blob(pickler: Any, blob: Any) -> Any:
    """It becomes a file in the workers, for as long as a job holds its handle. None if it is a result."""
    name = re.sub(r"[/\0]|^\.{0,2}$", "_", getattr(blob, "name", "blob"))
    handle = Shared(Packet((), b"", ()))
    path = f"{BLOB_DIRECTORY}/{handle.number}/{name}"
    if pickler.reduce_shared(handle) is NotImplemented:
        return None
    blob_changes.append((path, blob))
    weakref.finalize(handle, blob_changes.append, (path, None))
    return open, (path, "rb")


def dump_within_stack(dump: Callable[[object], None], value: object) -> None:
    """JavaScript's stack would run out before Python's own check trips, which ends the interpreter."""
    global _guarding
    if _guarding:
        dump(value)
        return
    _guarding = True
    try:
        (_dump_within_bytes if sys.version_info >= (3, 14) else _dump_within_calls)(dump, value)
    finally:
        _guarding = False


def _dump_within_bytes(dump: Callable[[object], None], value: object) -> None:
    thread, stack_pointer, protect, reset = _c_functions(
        "_PyThreadState_Get",
        "_emscripten_stack_get_current",
        "_PyUnstable_ThreadState_SetStackProtection",
        "_PyUnstable_ThreadState_ResetStackProtection",
    )
    state = thread()
    protect(state, stack_pointer() - STACK_BYTES, STACK_BYTES)
    try:
        dump(value)
    finally:
        reset(state)


def _dump_within_calls(dump: Callable[[object], None], value: object) -> None:
    """Python 3.13 counts nested C calls instead, and has no function that sets their limit."""
    thread, read, write = _c_functions("_PyThreadState_Get", "getValue", "setValue")
    address = thread() + C_RECURSION_REMAINING
    remaining = read(address, "i32")
    write(address, min(remaining, C_CALLS), "i32")
    try:
        dump(value)
    finally:
        write(address, remaining, "i32")


@cache
def _c_functions(*names: str) -> list[Callable[..., int]]:
    from pyodide_js import _module

    return [getattr(_module, name) for name in names]
