"""How much memory a process or page has used."""

import re
import sys
from contextlib import suppress
from pathlib import Path


def peak_bytes() -> int:
    if sys.platform == "emscripten":
        import pyodide_js

        return pyodide_js._module.HEAP8.length  # WebAssembly memory never shrinks.
    if sys.platform == "linux":  # There, ru_maxrss starts at the parent's peak.
        return _linux_peak("self")
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def family_peak_mb(pid: int) -> float | None:
    """The sum of the peaks of a process and its living descendants. Pages that they share count in each."""
    import psutil

    if sys.platform != "linux":
        return None
    total = _linux_peak(pid)
    for child in psutil.Process(pid).children(recursive=True):
        with suppress(OSError, IndexError):  # It has just ended.
            total += _linux_peak(child.pid)
    return total / 2**20


def measure_chromium_pss_mb(profile_directory: str) -> float:
    """The PSS of all processes of the Chromium that uses `profile_directory`, on Linux.

    File-backed pages are excluded, since their share changes whenever another Chromium starts or exits.
    """
    import psutil

    argument = f"--user-data-dir={profile_directory}"
    root = next(each for each in psutil.Process().children(recursive=True) if argument in each.cmdline())
    kilobytes = 0
    for process in root, *root.children(recursive=True):
        with suppress(OSError):  # It has just exited.
            rollup = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
            kilobytes += sum(map(int, re.findall(r"Pss_(?:Anon|Shmem):\s*(\d+)", rollup)))
    return kilobytes / 1024


def _linux_peak(pid: int | str) -> int:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) * 1024
