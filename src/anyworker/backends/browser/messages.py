"""Frames as messages, in both directions.

A short frame is a string of one character per byte, which crosses into JavaScript without a proxy. A longer
body goes ahead of its header as a buffer.
"""

from collections.abc import Callable, Sequence
from typing import Any

from pyodide.ffi import to_js

from anyworker.serialization.buffers import Body, Received
from anyworker.worker.protocol import ATTACHED, HEADER, Frame, FrameReader

MAX_STRING_BYTES = 2048


class Buffer:
    """Bytes in JavaScript's memory."""

    def __init__(self, pieces: Sequence[Received]) -> None:
        import js

        self._size = sum(map(len, pieces))
        self.array = js.Uint8Array.new(self._size)
        offset = 0
        for piece in filter(len, pieces):
            self.array.subarray(offset, offset := offset + len(piece)).assign(piece)

    def __len__(self) -> int:
        return self._size


def post_frame(
    post_message: Callable[..., None],
    kind: int,
    body: Body,
    delivery_id: int,
    seconds: float,
    may_transfer: bool,
) -> None:
    if isinstance(body, bytes) and len(body) <= MAX_STRING_BYTES:
        post_message((HEADER.pack(kind, len(body), delivery_id, seconds) + body).decode("latin-1"))
        return
    if isinstance(body, bytes):
        array, may_transfer = to_js(body), True
    else:
        assert isinstance(body, Buffer)
        array = body.array
    post_message(array, to_js([array.buffer] if may_transfer else []))
    post_message(HEADER.pack(kind | ATTACHED, 0, delivery_id, seconds).decode("latin-1"))


def read_frames(reader: FrameReader, data: Any) -> list[Frame]:
    if isinstance(data, str):
        return reader.feed(data.encode("latin-1"))
    reader.attachments.append(data.to_memoryview())
    return []
