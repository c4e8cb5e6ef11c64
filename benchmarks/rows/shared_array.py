"""How much memory four workers use for one large array that each of them reads in full."""

import os
import sys
import time
from functools import partial

from benchmarks.row import OURS, Row, check

WORKER_COUNT = 4
ARRAY_BYTES = 2**30
DISPATCH_SECONDS = 1  # Each job holds its worker for this long, so that every worker gets one.

arrays = []


def keep_array(array):
    arrays.append(array)


def sum_array(array=None):
    time.sleep(DISPATCH_SECONDS)
    return os.getpid(), (arrays[0] if array is None else array).sum()


def measure_workers(results):
    """The proportional set size divides each shared page among the processes that map it."""
    import psutil

    totals = dict(results)
    check([*totals.values()] == [ARRAY_BYTES // 8] * WORKER_COUNT)
    return sum(psutil.Process(pid).memory_full_info().pss for pid in totals) / 2**20


def measure_pool():
    import numpy as np

    import anyworker as aw

    with aw.Pool(WORKER_COUNT) as pool:
        pool.start().result()
        handle = pool.share(np.ones(ARRAY_BYTES // 8))
        jobs = [pool.submit(sum_array, handle) for _ in range(WORKER_COUNT)]
        yield measure_workers(job.result() for job in jobs)


def measure_standard_pool(method):
    import multiprocessing

    import numpy as np

    context = multiprocessing.get_context(method)
    with context.Pool(WORKER_COUNT, keep_array, (np.ones(ARRAY_BYTES // 8),)) as pool:
        time.sleep(DISPATCH_SECONDS)  # The last worker is still unpickling its array.
        yield measure_workers(pool.map(sum_array, [None] * WORKER_COUNT, chunksize=1))


TITLE = "four workers' memory (PSS) with a shared 1 GB array"
TRIALS = {
    OURS: measure_pool,
    "multiprocessing.Pool (forkserver)": partial(measure_standard_pool, "forkserver"),
}
BUDGET_MB = 1.25 * ARRAY_BYTES / 2**20
ROW = Row("shared-array", "cpython", TITLE, "MB", TRIALS, repeat=False, budget=BUDGET_MB)
ROWS = [ROW] if sys.platform == "linux" else []
