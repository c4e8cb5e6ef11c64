"""A small process that starts the workers, and kills them if the caller dies.

The caller cannot safely fork, since it has threads, and `spawn` would run its script again. This process has
neither threads nor a script.
"""

import gc
import marshal
import multiprocessing
import os
import signal
import socket
import sys
from collections import deque
from contextlib import ExitStack, suppress
from math import inf
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from time import monotonic
from typing import Any

from anyworker.backends.process import main as worker_main
from anyworker.backends.process import sockets
from anyworker.backends.process.trees import bind_descendants, describe_exit, kill_process_group
from anyworker.worker.protocol import FrameReader

# From the caller. START comes after a SOCKET for the worker's socket, and one for each of its pipes.
SOCKET, START, STOP = range(3)  # STOP: (worker, seconds until it is killed)
# To the caller.
STARTED, EXITED = range(3, 5)  # (worker, pid) and (worker, cause)

START_METHOD = "fork" if sys.platform == "linux" else "spawn"  # macOS's own libraries do not survive a fork.
# A worker's own child can keep the worker's sentinel open, so an exit may have to be found by polling.
POLL_SECONDS = 0.2
MAX_SENTINELS = 60 if sys.platform == "win32" else None  # Windows can wait for no more at once.


class ForkServer:
    def __init__(self, caller: socket.socket) -> None:
        self._caller = caller
        self._context: Any = multiprocessing.get_context(START_METHOD)
        self._reader = FrameReader()
        self._handles: deque[Any] = deque()
        self._workers: dict[int, BaseProcess] = {}
        self._environment: dict[str, str] = {}
        self._kill_times: dict[int, float] = {}

    def serve(self) -> None:
        try:
            with suppress(ConnectionError):
                while self._run_once():
                    pass
        finally:
            for process in self._workers.values():
                _kill(process)

    def _run_once(self) -> bool:
        sentinels = [process.sentinel for process in self._workers.values()][:MAX_SENTINELS]
        ready = wait([self._caller, *sentinels], POLL_SECONDS if sentinels else None)
        if self._caller in ready and not self._read_requests():
            return False
        for number, process in list(self._workers.items()):
            if self._kill_times.get(number, inf) <= monotonic():
                _kill(process)
            if process.sentinel in ready:
                process.join(0.01)
            if (code := process.exitcode) is not None:
                if code and process.pid:
                    kill_process_group(process.pid)
                self._workers.pop(number).close()
                self._kill_times.pop(number, None)
                self._send_reply(EXITED, number, describe_exit(code))
        return True

    def _read_requests(self) -> bool:
        data, descriptors = sockets.read_data(self._caller)
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
            self._handles.append(descriptor)
            self._reader.attachments.append(memoryview(b""))
        for kind, body, _, _ in self._reader.feed(data):
            if kind == START:
                self._start(*marshal.loads(body))
            elif kind == STOP:
                number, seconds = marshal.loads(body)
                if number in self._workers:
                    self._kill_times[number] = monotonic() + seconds
            elif sys.platform == "win32":
                self._handles.append(socket.fromshare(bytes(body)))
        return bool(data)

    def _start(self, number: int, environment: dict[str, str], argv: list[str], key: bytes) -> None:
        multiprocessing.current_process().authkey = key
        if environment != self._environment:
            self._environment = environment
            os.environ.clear()
            os.environ.update(environment)
        with ExitStack() as own_copies:
            if sys.platform == "win32":
                sock, pipes = own_copies.enter_context(self._handles.popleft()), []
            else:  # `spawn` can pass on a descriptor that is wrapped in a `Connection`.
                sock = own_copies.enter_context(socket.socket(fileno=self._handles.popleft()))
                pipes = [own_copies.enter_context(Connection(self._handles.popleft())) for _ in range(2)]
            inherited = (self._caller, list(self._handles)) if START_METHOD == "fork" else None
            process = self._context.Process(
                target=worker_main.run_worker,
                args=(sock, pipes, inherited, argv),
                name=f"anyworker-{number}",
            )
            try:
                process.start()
            except OSError as error:
                self._send_reply(EXITED, number, f"was refused by the system ({error})")
                return
        self._workers[number] = process
        self._send_reply(STARTED, number, process.pid)

    def _send_reply(self, kind: int, *details: Any) -> None:
        for data, _ in sockets.split_frame(kind, marshal.dumps(details)):
            self._caller.sendall(data)


def _kill(process: BaseProcess) -> None:
    if process.pid:
        kill_process_group(process.pid)
    process.kill()  # It may be too young to lead a group.


def _leave_working_directory() -> None:
    """`spawn` fails once the working directory is deleted, and Windows cannot delete one that is in use."""
    with suppress(FileNotFoundError):  # It is deleted already.
        sys.path[:] = [os.path.abspath(entry) for entry in sys.path]
    sys.path[:] = [entry for entry in sys.path if os.path.isabs(entry)]
    # Not a temporary directory, since `python -c` imports from its working directory.
    os.chdir(os.environ.get("SYSTEMROOT", os.sep))


def main(socket_handle: Any) -> None:
    """`socket_handle` is a file descriptor, or on Windows the result of `socket.share`."""
    if sys.platform == "win32":
        caller = socket.fromshare(socket_handle)
    else:
        caller = socket.socket(fileno=socket_handle)
    caller.set_inheritable(False)
    caller.setblocking(True)
    if sys.platform != "win32":
        signal.signal(
            signal.SIGCHLD, signal.SIG_DFL
        )  # If the caller ignores it, we would see no worker exit.
    if START_METHOD == "spawn":
        _leave_working_directory()
    gc.freeze()  # Or each worker's first collection would copy every page.
    with caller, bind_descendants():
        ForkServer(caller).serve()
