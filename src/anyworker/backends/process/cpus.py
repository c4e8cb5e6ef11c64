"""How many CPUs this process may really use, and how workers share them."""

import math
import os
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

THREAD_SETTINGS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
)


def count_usable(root: Path = Path("/")) -> int:
    if override := _get_cpu_count_override():
        return override
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([allowed, *_known_quotas(root)])


def _get_cpu_count_override() -> int | None:
    """The settings of Python 3.13, applied on every version. "default" means no override."""
    variable = "" if sys.flags.ignore_environment else os.environ.get("PYTHON_CPU_COUNT", "")
    setting = str(sys._xoptions.get("cpu_count", variable)).strip()
    return int(setting) if setting.isdecimal() else None


@cache
def _known_quotas(root: Path) -> list[int]:
    return list(_quotas(root))


def _quotas(root: Path) -> Iterator[int]:
    """A quota on any control group above this process binds it too."""
    groups = root / "sys/fs/cgroup"
    for line in _read(root / "proc/self/cgroup").splitlines() or ["0::/"]:
        controllers, _, path = line.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        own = Path(path.lstrip("/"))
        for group in own, *own.parents:
            version1 = groups / "cpu" / group
            words = _read(groups / group / "cpu.max").split() or [
                *_read(version1 / "cpu.cfs_quota_us").split(),
                *_read(version1 / "cpu.cfs_period_us").split(),
            ]
            if len(words) == 2 and words[0].isdigit():
                yield math.ceil(int(words[0]) / int(words[1]))


def _read(file: Path) -> str:
    try:
        return os.fsdecode(file.read_bytes())
    except OSError:
        return ""


def get_thread_limits(workers: int) -> dict[str, str]:
    """Without these, numpy in each worker would start a thread for every core."""
    if "OMP_NUM_THREADS" in os.environ:  # The others fall back on it, so setting them would overrule it.
        return {}
    share = str(max(1, count_usable() // workers))
    return {name: share for name in THREAD_SETTINGS if name not in os.environ}
