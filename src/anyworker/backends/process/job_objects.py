"""Windows job objects, which take the role of process groups there."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager

assert sys.platform == "win32"

EXTENDED_LIMIT_INFORMATION = 9
BREAKAWAY_OK, KILL_ON_JOB_CLOSE = 0x800, 0x2000
CURRENT_PROCESS = ctypes.c_void_p(-1)


class ExtendedLimits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION, of which only LimitFlags is used."""

    _fields_ = (
        ("time_limits", ctypes.c_int64 * 2),
        ("limit_flags", ctypes.c_uint32),
        ("other_limits", ctypes.c_byte * (124 if sys.maxsize > 2**32 else 92)),
    )


@contextmanager
def bind_descendants() -> Iterator[None]:
    """If this process dies inside the block, the system kills all of its descendants."""
    kernel32 = ctypes.WinDLL("kernel32")
    kernel32.CreateJobObjectW.restype = ctypes.c_void_p
    job_handle = ctypes.c_void_p(kernel32.CreateJobObjectW(None, None))

    def set_limit_flags(flags: int) -> None:
        limits = ExtendedLimits(limit_flags=flags)
        kernel32.SetInformationJobObject(
            job_handle, EXTENDED_LIMIT_INFORMATION, ctypes.byref(limits), ctypes.sizeof(limits)
        )

    # A sandbox may refuse these calls. Pools then still work, but a kill reaches only the worker itself.
    set_limit_flags(BREAKAWAY_OK | KILL_ON_JOB_CLOSE)
    kernel32.AssignProcessToJobObject(job_handle, CURRENT_PROCESS)
    yield
    set_limit_flags(BREAKAWAY_OK)
