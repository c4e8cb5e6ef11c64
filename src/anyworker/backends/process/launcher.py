"""Launching the fork server's process, and passing it a socket."""

import os
import pickle
import socket
import subprocess
import sys
from contextlib import suppress
from multiprocessing import spawn
from typing import Any

from anyworker.backends.process import forkserver

# It binds no name, since this `__main__` becomes that of the jobs.
SERVER_CODE = (
    "__import__('sys').path[:] = __import__('sys').argv[2:];"
    f"__import__('importlib').import_module('{forkserver.__name__}').main(int(__import__('sys').argv[1]))"
)


class ServerBootstrap:
    """What `multiprocessing.spawn.spawn_main` unpickles and runs instead of a `Process`."""

    def __init__(self, socket_handle: int | bytes) -> None:
        self._socket_handle = socket_handle

    def _bootstrap(self, _parent_sentinel: int | None) -> int:
        forkserver.main(self._socket_handle)
        return 0


def launch_server(sock: socket.socket) -> "subprocess.Popen[bytes]":
    is_frozen = getattr(sys, "frozen", False)
    if is_frozen and spawn.is_forking(sys.argv):  # Otherwise each copy of the program would launch another.
        raise RuntimeError("a frozen program must call multiprocessing.freeze_support() before using a pool")
    if is_frozen or sys.platform == "win32":
        return _launch_through_spawn_main(sock)
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    command = [sys.executable, *flags, "-c", SERVER_CODE, str(sock.fileno()), *map(str, sys.path)]
    return subprocess.Popen(
        command, stdin=subprocess.DEVNULL, pass_fds=[sock.fileno()], start_new_session=True
    )


def _launch_through_spawn_main(sock: socket.socket) -> "subprocess.Popen[bytes]":
    """A frozen program has no `-c` option, but `freeze_support()` recognises this command line.

    Windows needs the pipe too: a socket cannot be inherited reliably, and `share` needs the child's pid.
    `multiprocessing.Process` is unsuitable, since it runs the caller's script again and is joined at exit.
    """
    read_descriptor, write_descriptor = os.pipe()
    with open(write_descriptor, "wb", buffering=0) as pipe:
        try:
            process = _create_process(sock, read_descriptor)
        finally:
            os.close(read_descriptor)
        with suppress(OSError):  # The child has exited, which the caller detects as the end of the socket.
            if sys.platform == "win32":
                socket_handle = sock.share(process.pid)
            else:
                socket_handle = sock.fileno()
            preparation = {"sys_path": [*map(str, sys.path)]}
            pipe.write(pickle.dumps(preparation) + pickle.dumps(ServerBootstrap(socket_handle)))
    return process


def _create_process(sock: socket.socket, read_descriptor: int) -> "subprocess.Popen[bytes]":
    executable = sys.executable
    options: dict[str, Any]
    if sys.platform == "win32":
        import msvcrt

        pipe_handle = msvcrt.get_osfhandle(read_descriptor)
        os.set_handle_inheritable(pipe_handle, True)
        options = {
            "startupinfo": subprocess.STARTUPINFO(lpAttributeList={"handle_list": [pipe_handle]}),
            "creationflags": subprocess.CREATE_NEW_PROCESS_GROUP,
        }
        if sys.prefix != sys.base_prefix:  # A venv's python.exe starts another process, with another pid.
            executable = sys._base_executable
            options["env"] = os.environ | {"__PYVENV_LAUNCHER__": sys.executable}
    else:
        pipe_handle = read_descriptor
        options = {"pass_fds": [sock.fileno(), read_descriptor], "start_new_session": True}
    command = [executable, *spawn.get_command_line(pipe_handle=pipe_handle)[1:]]
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, **options)
