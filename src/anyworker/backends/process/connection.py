"""The caller's side of a worker process."""

import errno
import os
import select
import signal
import socket
import sys
import threading
from abc import ABC, abstractmethod
from array import array
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count
from selectors import EVENT_READ, EVENT_WRITE
from time import perf_counter
from typing import Protocol

from anyworker.backends.interface import Connection, Listener
from anyworker.backends.process import memory, sockets
from anyworker.backends.process.pipes import HAS_PIPES, PIPE_CAPACITY, Pipes, create_pipes
from anyworker.backends.process.reactor import Reactor
from anyworker.serialization.buffers import LARGE_BYTES, Body
from anyworker.worker.protocol import HEADER, RESULT, Frame, FrameReader

MAX_DRAIN_BYTES = 4 * 2**20  # More than a socket holds.
# The I/O thread ignores a socket that a caller reads itself, until there has been no such read for this long.
PAUSE_SECONDS = 0.002
EXIT_TIMEOUT_SECONDS = 5.0  # For a worker's exit handlers.

_numbers = count(1)


class FrameSocket(ABC):
    """The caller's end of a socket. Any thread may send, and none has to wait."""

    def __init__(self, reactor: Reactor, sock: socket.socket) -> None:
        self.sock = sock
        self._reactor = reactor
        self._reader = FrameReader()
        self._write_lock = threading.RLock()
        self._read_lock = threading.RLock()
        self._outbox: deque[sockets.Segment] = deque()
        self._is_open = True
        self._is_paused = self._was_read_directly = False
        self._spin_seconds = 0.0
        self._poll: Callable[[float], object] | None = None
        sock.setblocking(False)
        reactor.call_soon(self._register)

    @abstractmethod
    def handle_frames(self, frames: list[Frame]) -> None: ...

    @abstractmethod
    def handle_disconnect(self, error: Exception | None) -> None: ...

    def send(self, kind: int, body: Body, delivery_id: int = 0, may_transfer: bool = False) -> None:
        with self._write_lock:
            if not self._is_open:
                return
            if self._outbox:
                self._outbox += sockets.split_frame(kind, body, delivery_id)
                return
            if type(body) is bytes and len(body) < LARGE_BYTES:
                data = HEADER.pack(kind, len(body), delivery_id, 0) + body
                try:
                    if (size := self.sock.send(data)) == len(data):
                        return
                except OSError:  # `_write` meets it again, and handles it.
                    size = 0
                self._outbox.append((data[size:], None))
            else:
                self._outbox += sockets.split_frame(kind, body, delivery_id)
            if not self._write():
                self._reactor.call_soon(self.flush)

    def _write(self) -> bool:
        """Returns whether nothing is left to write."""
        outbox = self._outbox
        try:
            while outbox:
                if rest := sockets.write_segment(self.sock, outbox[0]):
                    outbox[0] = rest
                else:
                    outbox.popleft()
        except BlockingIOError:
            return False
        except OSError as error:
            if error.errno == errno.EMSGSIZE:  # How macOS says that there is no room for a descriptor yet.
                return False
            outbox.clear()
            self._reactor.call_soon(lambda error=error: self._abort(error))  # type: ignore[misc]
        return True

    def read_result(
        self,
        delivery_id: int,
        timeout: float,
        is_pending: Callable[[], bool],
        handle: Callable[[Frame], bool],
    ) -> bool:
        """The frame is consumed only after `handle`, so that an interrupt leaves it to the I/O thread."""
        if not (poll := self._poll):
            return False
        self._was_read_directly = True
        if not self._is_paused:
            self._schedule_resumption()  # In case an interrupt skips the second call.
            self._is_paused = True
            self._update_events()
            self._schedule_resumption()  # The first timer may have fired before the pause.
            with self._read_lock:  # The I/O thread may have read the frame already.
                timeout = timeout if is_pending() else 0
        try:
            spin_deadline = perf_counter() + min(timeout, self._spin_seconds)
            while not poll(0):
                if perf_counter() > spin_deadline and not poll(timeout * 1000):
                    return False
                os.sched_yield()
        except RuntimeError:  # Another thread waits for the same job.
            return False
        with self._read_lock:
            try:
                data = self.sock.recv(sockets.READ_SIZE, socket.MSG_PEEK)
            except OSError:
                return False
            if len(data) < HEADER.size or self._reader.missing_bytes:
                return False
            kind, size, frame_id, seconds = HEADER.unpack_from(data)
            if kind != RESULT or frame_id != delivery_id or len(data) != HEADER.size + size:
                return False
            if not handle(tuple.__new__(Frame, (kind, data[HEADER.size :], frame_id, seconds))):
                return False
            self.sock.recv(len(data))
        return True

    def resume_reading(self) -> None:
        if self._is_paused:
            self._is_paused = False
            self._update_events()

    def _schedule_resumption(self) -> None:
        self._reactor.set_timer(self._resume_if_unused, perf_counter() + PAUSE_SECONDS)

    def _update_events(self) -> None:
        """From any thread, which epoll allows and a selector does not."""
        if sys.platform == "linux":
            with self._write_lock:
                if self._is_open:
                    events = (0 if self._is_paused else select.EPOLLIN) | (
                        select.EPOLLOUT if self._outbox else 0
                    )
                    self._reactor.epoll.modify(self.sock, events)

    # The rest runs on the I/O thread.

    def _register(self) -> None:
        self._reactor.selector.register(self.sock, EVENT_READ, self)
        if sys.platform == "linux":
            poller = select.poll()
            poller.register(self.sock, select.POLLIN)
            self._poll, self._spin_seconds = poller.poll, sockets.get_spin_seconds()

    def _resume_if_unused(self) -> None:
        if self._is_paused and self._was_read_directly:
            self._was_read_directly = False
            self._schedule_resumption()
        else:  # Even if it seems resumed, since an interrupt may have cut that short.
            self._is_paused = False
            self._update_events()

    def flush(self) -> None:
        with self._write_lock:
            if self._is_open:
                events = EVENT_READ if self._write() else EVENT_READ | EVENT_WRITE
                self._reactor.selector.modify(self.sock, events, self)
                self._is_paused = False
                self._update_events()

    def read(self, is_forced: bool = False) -> int:
        with self._read_lock:
            if not self._is_open or (self._is_paused and not is_forced):
                return 0
            try:
                data, descriptors = sockets.read_data(self.sock)
                for descriptor in descriptors:
                    self._reader.attachments.append(memory.map_descriptor(descriptor))
                frames = self._reader.feed(data)
            except BlockingIOError:
                return 0
            except Exception as error:
                self._disconnect(error)
                return 0
            if frames:
                self.handle_frames(frames)
            elif not data:
                self._disconnect(None)
        return len(data)

    def drain(self) -> None:
        """Read all that has been sent so far, even from a sender that never stops."""
        remaining_bytes = MAX_DRAIN_BYTES
        while remaining_bytes > 0 and (size := self.read(is_forced=True)):
            remaining_bytes -= size

    def close(self) -> None:
        with self._read_lock, self._write_lock:
            if self._is_open:
                self._is_open, self._poll = False, None
                self._outbox.clear()
                self._reactor.selector.unregister(self.sock)
                self.sock.close()

    def _abort(self, error: Exception) -> None:
        self.drain()
        self._disconnect(error)

    def _disconnect(self, error: Exception | None) -> None:
        if self._is_open:
            self.close()
            self.handle_disconnect(error)


class Server(Protocol):
    def stop_worker(self, number: int, timeout: float) -> None: ...


class ProcessConnection(FrameSocket, Connection):
    """Claims are atomic through a pipe that holds one token, a delivery id, for each job that may start.

    The worker reads a job's token before it starts the job, and the caller revokes jobs by reading their
    tokens. The kernel gives each token to exactly one of them.

    Results of short jobs in the middle of a batch go through a second pipe, which wakes nobody and outlives
    the worker. It is read before any frame from the socket, after a revocation, and after a death.

    Except on Linux, the worker's end of the socket stays open here too. macOS may drop a socket that is
    closed on its way to another process, and Windows drops a dead worker's last results if its end closes.
    """

    def __init__(
        self,
        reactor: Reactor,
        listener: Listener,
        worker_id: int,
        socket_pair: tuple[socket.socket, socket.socket],
        start_process: Callable[["ProcessConnection"], Server],
    ) -> None:
        Connection.__init__(self, listener, worker_id)
        self.number = next(_numbers)
        self.pid = 0
        self._server: Server | None = None
        self._error: Exception | None = None
        self._has_exited = False
        self._on_exit: Callable[[], object] | None = None
        ours, self.worker_socket = socket_pair
        self._pipes: Pipes | None = None
        self.worker_pipes: list[memory.Descriptor] = []
        if HAS_PIPES:
            self._pipes, self.worker_pipes = create_pipes()
            poller = select.poll()
            poller.register(self._pipes.result_reader.number, select.POLLIN)
            self._poll_results = poller.poll
        self._pipe_reader = FrameReader()
        FrameSocket.__init__(self, reactor, ours)
        try:
            reactor.call_soon(partial(self._start, start_process))
        except BaseException:  # Ctrl-C. Nobody else knows of this worker yet.
            self.stop(True, bool)
            raise

    def allow_claims(self, first_id: int, count: int) -> None:
        if self._pipes:
            os.write(self._pipes.claim_writer.number, array("Q", range(first_id, first_id + count)))

    def revoke(self) -> int:
        assert self._pipes
        try:
            return array("Q", os.read(self._pipes.claim_reader.number, PIPE_CAPACITY))[0]
        except BlockingIOError:
            return self.next_delivery_id
        finally:  # The results of the claimed jobs must not wait for the last of them.
            self._reactor.call_soon(partial(self.handle_frames, []))

    def get_first_unclaimed_id(self) -> int | None:
        return self.revoke() if self._pipes else None

    def kill(self) -> None:
        """Directly, since asking the server would let the job run on meanwhile."""
        if pid := self.pid:
            with suppress(OSError):
                if sys.platform == "win32":
                    os.kill(pid, signal.SIGTERM)
                else:
                    os.killpg(pid, signal.SIGKILL)

    def stop(self, is_forced: bool, on_exit: Callable[[], object]) -> None:
        if is_forced:
            self.kill()
        self._reactor.call_soon(partial(self._stop, is_forced, on_exit))

    # The rest runs on the I/O thread.

    def _start(self, start_process: Callable[["ProcessConnection"], Server]) -> None:
        try:
            self._server = start_process(self)
            self.worker_pipes = []
            if sys.platform == "linux":
                self.worker_socket.close()
        except Exception as error:
            self.handle_exit(f"was refused by the system ({error})")

    def _stop(self, is_forced: bool, on_exit: Callable[[], object]) -> None:
        self._pipes = None  # Only now, since the engine uses them until it calls `stop`.
        if self._has_exited or not self._server:
            on_exit()
        else:
            self._on_exit = on_exit
            self._server.stop_worker(self.number, 0 if is_forced else EXIT_TIMEOUT_SECONDS)
            self.close()

    def handle_frames(self, frames: list[Frame]) -> None:
        if self._pipes and self._poll_results(0):  # Those were sent before any of these frames.
            frames = self._pipe_reader.feed(os.read(self._pipes.result_reader.number, PIPE_CAPACITY)) + frames
        if frames:
            self.listener.handle_frames(self, frames)

    def handle_disconnect(self, error: Exception | None) -> None:
        self._error = None if isinstance(error, ConnectionError) else error
        if self._server:
            self._server.stop_worker(self.number, 0)

    def handle_exit(self, cause: str) -> None:
        self.pid = 0
        self.drain()
        self.handle_frames([])
        self.close()
        self.worker_socket.close()
        self.worker_pipes = []
        self._has_exited = True
        if self._on_exit:
            self._on_exit()
        else:
            self.listener.handle_death(
                self, f"could not be reached ({self._error!r})" if self._error else cause
            )
