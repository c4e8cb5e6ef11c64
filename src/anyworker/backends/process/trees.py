"""Ending a worker together with whatever it has started."""

import os
import signal
import subprocess
import sys
from contextlib import nullcontext, suppress

if sys.platform == "win32":
    from anyworker.backends.process.job_objects import bind_descendants as bind_descendants
else:
    bind_descendants = nullcontext


def kill_process_group(pid: int) -> None:
    """On Windows, `bind_descendants` has the same effect when the process dies."""
    if sys.platform != "win32":
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)


def kill_tree(pid: int) -> None:
    if sys.platform == "win32":
        subprocess.run(["taskkill", "/F", "/T", "/PID", str(pid)], capture_output=True, check=False)
    else:
        kill_process_group(pid)


def describe_exit(code: int) -> str:
    if code >= 0xC0000000:  # An NTSTATUS error on Windows, such as an access violation.
        return f"crashed with status 0x{code:08X}"
    if code >= 0:
        return f"exited with code {code}"
    name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
    return f"was killed by {name}" + (" (out of memory, perhaps)" if name == "SIGKILL" else "")
