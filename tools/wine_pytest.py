"""Runs pytest on CPython for Windows, under Wine: wine_pytest PYTHON_DIRECTORY WINE_PREFIX [pytest args]"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT

from tools.manager_server import ONE_PER_PATH, TOKEN, ManagerServer
from tools.redis_server import RedisServer

DLL_OVERRIDES = (
    "mscoree,mshtml=",  # Otherwise Wine offers to download Mono and Gecko.
    "wbemprox=",  # Wine 8's WMI crashes Python's `platform` module.
    "ucrtbase=n,b",  # The C runtime that comes with Python. Wine's lacks functions that numpy calls.
    "winedbg.exe=",  # Otherwise a process that crashes waits for the debugger.
)


def run_pytest(python_directory, wine_prefix, *arguments):
    environment = os.environ | {
        "WINEPREFIX": wine_prefix,
        "WINEPATH": f"Z:{python_directory}/Library/bin",
        "WINEDEBUG": "-all",
        "WINEDLLOVERRIDES": ";".join(DLL_OVERRIDES),
    }
    command = ["wine", f"{python_directory}/python.exe", "-m", "pytest"]
    command += ["-o", "testpaths=tests/both tests/windows", "--ignore=tests/both/test_tasks.py", *arguments]
    # The servers run on the host: Redis has no build for Windows, and Wine 8 cannot load pydantic-core.
    with (
        tempfile.TemporaryDirectory() as data_directory,
        RedisServer(Path(data_directory)) as redis_server,
        ManagerServer(Path(data_directory), ONE_PER_PATH) as manager_server,
    ):
        environment |= {"TEST_REDIS_URL": redis_server.url, "MANAGERS": f"{manager_server.url} {TOKEN}"}
        # Through a pipe, since Python fails to start under Wine 8 when its output is a regular file.
        with subprocess.Popen(command, env=environment, stdin=DEVNULL, stdout=PIPE, stderr=STDOUT) as process:
            while output := process.stdout.read1():
                sys.stdout.buffer.write(output)
                sys.stdout.buffer.flush()
    return process.returncode


if __name__ == "__main__":
    sys.exit(run_pytest(*sys.argv[1:]))
