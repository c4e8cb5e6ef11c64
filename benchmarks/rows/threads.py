"""For comparison only: threads without a GIL copy nothing, but cannot be cancelled or survive a crash."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from benchmarks.contestants.process_pools import POOLS, futures_face
from benchmarks.row import FREE_THREADED, OURS, WORKERS, Row, check, for_each
from benchmarks.rows.pool_cpython import round_trip, submits


@contextmanager
def open_thread_pool():
    check(not sys._is_gil_enabled())
    with ThreadPoolExecutor(WORKERS) as pool:
        yield futures_face(pool.submit, pool.map)


CONTESTANTS = {OURS: POOLS[OURS], FREE_THREADED: open_thread_pool}
ALL_ROWS = [
    Row("call-threads", "cpython", "one call, beside threads", "µs", for_each(round_trip, CONTESTANTS)),
    Row(
        "submit-threads",
        "cpython",
        "tiny `submit`s, beside threads",
        "jobs/s",
        for_each(submits, CONTESTANTS),
    ),
]
ROWS = ALL_ROWS if "FREE_THREADED_PYTHON" in os.environ else []
