"""Frames, and the descriptors that go with them, over a stream socket."""

import select
import socket
import sys
from array import array
from contextlib import suppress

from anyworker.backends.process import cpus
from anyworker.backends.process.memory import LOST, Descriptor
from anyworker.serialization.buffers import LARGE_BYTES, Body
from anyworker.worker.protocol import ATTACHED, HEADER

READ_SIZE = 64 * 1024  # Larger buffers come straight from the kernel, which is slow for small messages.
# macOS defaults to 8 KiB, which costs a context switch for every 8 KiB of a value. Linux's default suffices.
MIN_BUFFER_SIZE, ENLARGED_BUFFER_SIZE = 128 * 1024, 512 * 1024
SPIN_SECONDS = 100e-6

Segment = tuple[bytes | memoryview, Descriptor | None]


def configure_socket(sock: socket.socket) -> None:
    for option in socket.SO_SNDBUF, socket.SO_RCVBUF:
        if sock.getsockopt(socket.SOL_SOCKET, option) < MIN_BUFFER_SIZE:
            with suppress(OSError):  # The system's limit is lower.
                sock.setsockopt(socket.SOL_SOCKET, option, ENLARGED_BUFFER_SIZE)
    if sys.platform == "win32":  # There it is TCP, which would hold back a result to join it with the next.
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)


def split_frame(kind: int, body: Body, delivery_id: int = 0, seconds: float = 0) -> list[Segment]:
    if isinstance(body, bytes):
        header = HEADER.pack(kind, len(body), delivery_id, seconds)
        return [(header + body, None)] if len(body) < LARGE_BYTES else [(header, None), (body, None)]
    assert isinstance(body, Descriptor)
    return [(HEADER.pack(kind | ATTACHED, 0, delivery_id, seconds), body)]


def write_segment(sock: socket.socket, segment: Segment) -> Segment | None:
    """Returns what is left to write."""
    data, descriptor = segment
    sent = sock.send(data) if descriptor is None else socket.send_fds(sock, [data], [descriptor.number])
    return (memoryview(data)[sent:], None) if sent < len(data) else None


if sys.platform == "win32":

    def read_data(sock: socket.socket) -> tuple[bytes, list[int]]:
        return sock.recv(READ_SIZE), []

else:
    _ANCILLARY_SIZE = socket.CMSG_SPACE(64)
    _FLAGS = int(getattr(socket, "MSG_CMSG_CLOEXEC", 0))
    _TRUNCATED = int(socket.MSG_CTRUNC)

    def read_data(sock: socket.socket) -> tuple[bytes, list[int]]:
        data, extras, flags, _ = sock.recvmsg(READ_SIZE, _ANCILLARY_SIZE, _FLAGS)
        if flags & _TRUNCATED:
            return data, [LOST]  # Only that one value is, so the frames around it still count.
        return data, [number for *_, numbers in extras for number in array("i", numbers)] if extras else []


def has_input(sock: socket.socket, wait: bool = False) -> bool:
    if sys.platform == "win32":
        return bool(select.select([sock], [], [], None if wait else 0)[0])
    poller = select.poll()  # `select` cannot take a descriptor above 1023.
    poller.register(sock, select.POLLIN)
    return bool(poller.poll(None if wait else 0))


def get_spin_seconds() -> float:
    """How long to poll before sleeping, since waking a core takes longer than a short job."""
    return SPIN_SECONDS if sys.platform == "linux" and cpus.count_usable() > 1 else 0
