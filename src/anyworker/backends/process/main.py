"""A worker process, from its start to its end."""

import atexit
import multiprocessing
import os
import select
import socket
import struct
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from anyworker.backends.process import memory, sockets
from anyworker.backends.process.trees import bind_descendants
from anyworker.serialization.buffers import LARGE_BYTES, Body, Received
from anyworker.worker.port import Port
from anyworker.worker.protocol import FLUSH, HEADER, Frame, FrameReader
from anyworker.worker.runner import Runner

BACKGROUND_INTERVAL_SECONDS = 0.01
TOKEN = struct.Struct("Q")


class SocketPort(Port):
    def __init__(self, sock: socket.socket, pipes: list[Connection]) -> None:
        self._sock = sock
        self._reader = FrameReader()
        self._send_lock = threading.RLock()  # A job's threads may print.
        self._background_calls: deque[Callable[[], bool]] = deque()
        self._has_background_calls = threading.Event()
        self._background_thread: threading.Thread | None = None
        self._token = 0  # The last that was read. It may be for a batch that has not arrived yet.
        self._is_busy = False  # Whether the last frames came soon after the reply before them.
        self._spin_seconds = sockets.get_spin_seconds()
        self._has_piped_results = False
        if pipes:
            self._claim_pipe, self._result_pipe = descriptors = [pipe.fileno() for pipe in pipes]
            for descriptor in descriptors:
                os.set_inheritable(descriptor, False)
            self.can_be_revoked = True
        if sys.platform == "linux":
            self._poller = select.poll()
            self._poller.register(sock, select.POLLIN)

    def claim(self, delivery_id: int) -> bool:
        try:
            while self._token < delivery_id and self.can_be_revoked:  # Lower ones are of returned jobs.
                self._token = TOKEN.unpack(os.read(self._claim_pipe, TOKEN.size))[0]
        except (BlockingIOError, struct.error):  # It is revoked, or the caller has closed the pipe.
            is_claimed = False
        else:
            is_claimed = self._token <= delivery_id
        if not is_claimed and self._has_piped_results:
            self.send(FLUSH)
        return is_claimed

    def send_quietly(self, kind: int, body: bytes, seconds: float) -> None:
        """A pipe's write of up to `PIPE_BUF` bytes is atomic, so a frame is never cut."""
        with self._send_lock:
            if self.is_quiet and len(body) <= select.PIPE_BUF - HEADER.size:
                try:
                    os.write(
                        self._result_pipe, HEADER.pack(kind, len(body), self.delivery_id, seconds) + body
                    )
                except OSError:  # It is full, or the caller has closed it.
                    pass
                else:
                    self._has_piped_results = True
                    return
            self.send(kind, body, seconds)

    def attach(self, pieces: Sequence[Received]) -> Body:
        return memory.attach(pieces)

    def send(self, kind: int, body: Body = b"", seconds: float = 0) -> None:
        with self._send_lock:
            self.is_quiet = self._has_piped_results = False  # The caller reads the pipe before the socket.
            try:
                if type(body) is bytes and len(body) < LARGE_BYTES:
                    self._sock.sendall(HEADER.pack(kind, len(body), self.delivery_id, seconds) + body)
                    return
                for segment in sockets.split_frame(kind, body, self.delivery_id, seconds):
                    if rest := sockets.write_segment(self._sock, segment):
                        self._sock.sendall(rest[0])
            except ConnectionError:
                pass  # The caller has disconnected, as the next read will show.

    def receive(self) -> list[Frame]:
        spin_deadline = time.perf_counter() + self._spin_seconds
        while self._is_busy and not self._poller.poll(0) and time.perf_counter() < spin_deadline:
            os.sched_yield()
        data, descriptors = sockets.read_data(self._sock)
        self._is_busy = time.perf_counter() < spin_deadline + self._spin_seconds
        if not data:
            raise ConnectionAbortedError
        for descriptor in descriptors:
            self._reader.attachments.append(memory.map_descriptor(descriptor))
        return self._reader.feed(data)

    def call_in_background(self, callback: Callable[[], bool]) -> bool:
        self._background_calls.append(callback)
        self._has_background_calls.set()
        if not self._background_thread:
            self._background_thread = threading.Thread(target=self._run_background_calls, daemon=True)
            self._background_thread.start()
        return True

    def _run_background_calls(self) -> None:
        while self._has_background_calls.wait():
            time.sleep(BACKGROUND_INTERVAL_SECONDS)
            self._has_background_calls.clear()
            for _ in range(len(self._background_calls)):
                if (callback := self._background_calls.popleft())():
                    self.call_in_background(callback)
                del callback


class EventLoop:
    """One for all jobs, so that an initializer's connections stay usable. asyncio is slow to import."""

    def __init__(self) -> None:
        import asyncio
        from concurrent.futures import ThreadPoolExecutor

        self._loop = asyncio.new_event_loop()
        self._get_tasks = asyncio.all_tasks
        self._executor = ThreadPoolExecutor(1)
        self.close = self._loop.close

    def run(self, coroutine: Coroutine[Any, Any, None]) -> None:
        self._loop.run_until_complete(coroutine)

    def run_until_readable(self, sock: socket.socket) -> None:
        """Tasks continue between jobs, as in a browser. Windows' loop cannot watch a socket itself."""
        if self._get_tasks(self._loop):
            self._loop.run_until_complete(
                self._loop.run_in_executor(self._executor, sockets.has_input, sock, True)
            )


def run_worker(
    sock: socket.socket,
    pipes: list[Connection],
    inherited: tuple[socket.socket, list[int]] | None,
    argv: list[str],
) -> None:
    """`inherited` is what a fork has copied: the server's socket, and other workers' descriptors."""
    if sys.platform != "win32":
        os.setsid()  # So that one signal ends all that a job has started.
    if inherited:
        inherited[0].close()
        for descriptor in inherited[1]:
            os.close(descriptor)
    sys.argv = argv
    with bind_descendants():
        _run_jobs(sock, pipes)


def _run_jobs(sock: socket.socket, pipes: list[Connection]) -> None:
    multiprocessing.set_start_method(None, force=True)  # A job's own pool gets the platform's default.
    sock.set_inheritable(False)
    sock.setblocking(True)
    port = SocketPort(sock, pipes)
    runner = Runner(port)
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=runner.stop_forwarding)
        os.register_at_fork(after_in_child=sock.close)
    loop: EventLoop | None = None
    with suppress(ConnectionError):
        while True:
            if loop:
                loop.run_until_readable(sock)
            runner.inbox += port.receive()
            while coroutine := runner.advance():
                loop = loop or EventLoop()
                loop.run(coroutine)
    runner.stop_forwarding()
    atexit._run_exitfuncs()  # Before 3.13, multiprocessing skips them.
    if loop:
        loop.close()
    sock.close()
