"""A pickle and its large buffers as one block, so that arrays are used in place where they arrive."""

import pickle
from array import array
from collections.abc import Callable, Sequence
from types import NoneType
from typing import Any, Protocol

PROTOCOL = 5
LARGE_BYTES = 128 * 1024
ALIGNMENT = 64
PICKLE_START = pickle.PROTO[0]
ATOMS = frozenset({NoneType, bool, int, float, complex, str, bytes, range})


class Attachment(Protocol):
    """Bytes that a backend has put where they can be sent without another copy."""

    def __len__(self) -> int: ...


Body = bytes | Attachment
Received = bytes | bytearray | memoryview
# Copies the pieces, end to end, into something that the backend can send.
Attach = Callable[[Sequence[Received]], Body]


class ReadOnlyPieces(list[Received]):
    """The pieces of a shared value: the block is long-lived, and no receiver writes to it."""


def pack_block(pickled: Sequence[Received], buffers: Sequence[memoryview], attach: Attach) -> Body:
    """The block is a table of sizes and then the parts. Its first byte distinguishes it from a pickle."""
    size = sum(map(len, pickled))
    if size < LARGE_BYTES and not buffers:
        return b"".join(pickled)
    table = array("Q", [0, len(buffers) + 1, size, *map(len, buffers)]).tobytes()
    pieces: list[Received] = [table, _get_padding(len(table)), *pickled, _get_padding(size)]
    for buffer in buffers:
        pieces += buffer, _get_padding(len(buffer))
    return attach(pieces)


def _get_padding(size: int) -> bytes:
    return bytes(-size % ALIGNMENT)


def load_block(body: Received) -> Any:
    if not body:
        raise OSError("there were too many open files to receive a large value")
    if body[0] == PICKLE_START:
        return pickle.loads(body)
    block = memoryview(bytearray(body) if isinstance(body, bytes) else body)  # Arrays must be writable.
    offset = 16 + 8 * block[8:16].cast("Q")[0]
    parts = []
    for size in block[16:offset].cast("Q"):
        offset += -offset % ALIGNMENT
        parts.append(block[offset : offset + size])
        offset += size
    return pickle.loads(parts[0], buffers=parts[1:])
