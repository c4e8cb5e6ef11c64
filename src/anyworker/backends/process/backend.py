"""The caller's side: the fork server starts the workers, and each has a socket of its own."""

import marshal
import os
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from multiprocessing import current_process
from typing import NamedTuple

from anyworker.backends.interface import Connection, Listener
from anyworker.backends.process import cpus, forkserver, memory, sockets
from anyworker.backends.process.connection import FrameSocket, ProcessConnection
from anyworker.backends.process.launcher import launch_server
from anyworker.backends.process.pipes import HAS_PIPES
from anyworker.backends.process.reactor import Reactor
from anyworker.backends.process.trees import describe_exit, kill_process_group
from anyworker.serialization.buffers import Body
from anyworker.worker.protocol import Capabilities, Frame


class Settings(NamedTuple):
    environment: dict[str, str]
    argv: list[str]
    authkey: bytes  # The proxies of a multiprocessing.Manager need it.


class ServerConnection(FrameSocket):
    """Only the I/O thread uses it, out of Ctrl-C's reach."""

    def __init__(self, reactor: Reactor) -> None:
        self.connections: dict[int, ProcessConnection] = {}
        self.is_alive = True
        with _lock:
            ours, theirs = _create_socket_pair()
            with theirs, ExitStack() as on_failure:
                on_failure.enter_context(ours)
                self.process = launch_server(theirs)
                on_failure.pop_all()
        super().__init__(reactor, ours)

    def start_worker(self, connection: ProcessConnection, settings: Settings) -> None:
        if sys.platform == "win32":
            self.send(forkserver.SOCKET, connection.worker_socket.share(self.process.pid))
        else:
            for descriptor in (
                memory.Descriptor(os.dup(connection.worker_socket.fileno())),
                *connection.worker_pipes,
            ):
                self.send(forkserver.SOCKET, descriptor)
        self.send(forkserver.START, marshal.dumps((connection.number, *settings)))
        self.connections[connection.number] = connection

    def stop_worker(self, number: int, timeout: float) -> None:
        self.send(forkserver.STOP, marshal.dumps((number, timeout)))

    def handle_frames(self, frames: list[Frame]) -> None:
        for frame in frames:
            number, detail = marshal.loads(frame.body)
            if frame.kind == forkserver.STARTED:
                self.connections[number].pid = detail
            else:
                self.connections.pop(number).handle_exit(detail)

    def handle_disconnect(self, error: Exception | None) -> None:
        self.is_alive = False
        for connection in self.connections.values():
            if connection.pid:
                kill_process_group(connection.pid)
        self.process.kill()
        cause = f"lost its parent process, which {describe_exit(self.process.wait())},"
        while self.connections:
            self.connections.popitem()[1].handle_exit(cause)


class FailedConnection(Connection):
    """For a worker whose socket could not be created."""

    def __init__(self, reactor: Reactor, listener: Listener, worker_id: int, error: OSError) -> None:
        super().__init__(listener, worker_id)
        self._reactor = reactor
        reactor.call_soon(partial(listener.handle_death, self, f"was refused by the system ({error})"))

    def send(self, kind: int, body: Body, delivery_id: int = 0, may_transfer: bool = False) -> None:
        """There is no receiver."""

    def stop(self, is_forced: bool, on_exit: Callable[[], object]) -> None:
        self._reactor.call_soon(on_exit)


class ProcessBackend:
    attach = staticmethod(memory.attach)
    capabilities = Capabilities(can_prefetch=HAS_PIPES, can_revoke=HAS_PIPES, keeps_results_on_kill=HAS_PIPES)

    def __init__(self, worker_count: int) -> None:
        self._worker_count = worker_count

    def start_worker(self, listener: Listener, worker_id: int) -> Connection:
        global _reactor
        environment = {**os.environ, **cpus.get_thread_limits(self._worker_count)}
        settings = Settings(environment, [*map(str, sys.argv)], bytes(current_process().authkey))
        with _lock:
            reactor = _reactor = _reactor or Reactor()
        try:
            return ProcessConnection(
                reactor,
                listener,
                worker_id,
                _create_socket_pair(),
                partial(_start_process, reactor, settings),
            )
        except OSError as error:
            return FailedConnection(reactor, listener, worker_id, error)

    def set_timer(self, callback: Callable[[], object], time: float) -> None:
        if _reactor:
            _reactor.set_timer(callback, time)


# A fork waits for this. A child's copy of a socket, or of the pipe that Popen reads, would hide its closing.
_lock = threading.RLock()
_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()
_reactor: Reactor | None = None
_servers: dict[int, ServerConnection] = {}


def _start_process(reactor: Reactor, settings: Settings, connection: ProcessConnection) -> ServerConnection:
    user = os.geteuid() if hasattr(os, "geteuid") else 0  # A worker must not keep rights that we gave up.
    if user not in _servers or not _servers[user].is_alive:
        _servers[user] = ServerConnection(reactor)
    _servers[user].start_worker(connection, settings)
    return _servers[user]


def _create_socket_pair() -> tuple[socket.socket, socket.socket]:
    with _lock:
        pair = socket.socketpair()
        _sockets.update(pair)
    for sock in pair:
        sockets.configure_socket(sock)
    return pair


def stop_servers() -> None:
    """At the program's end, so that it leaves no process behind even for a moment."""
    for server in list(_servers.values()):
        with suppress(OSError, subprocess.TimeoutExpired):
            server.sock.shutdown(socket.SHUT_WR)
            server.process.wait(1)


def _reset_after_fork() -> None:
    global _reactor
    if _reactor:
        _reactor.close_after_fork()
    for sock in list(_sockets):
        sock.close()
    for server in _servers.values():
        server.process.returncode = 0  # Otherwise dropping it would warn that it still runs.
    _reactor = None
    _servers.clear()
    _sockets.clear()
    _lock._at_fork_reinit()  # type: ignore[attr-defined]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_reset_after_fork)
