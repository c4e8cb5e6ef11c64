"""What files in the caller's working directory cost a job that opens none of them."""

import os
from contextlib import aclosing
from functools import partial
from pathlib import Path

from benchmarks.contestants.page_pools import anyworker_pool
from benchmarks.row import OURS, Row
from benchmarks.rows.pool_browser import one_more_worker, round_trip

FILE_COUNT, FILE_BYTES, DIRECTORY_COUNT = 2000, 100_000, 20


async def time_jobs(file_count):
    from pyodide.ffi import to_js

    for index in range(file_count):
        path = Path(f"data_{index % DIRECTORY_COUNT}", f"part_{index}.csv")
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(os.urandom(FILE_BYTES))
    async with (
        aclosing(round_trip(anyworker_pool)) as round_trips,
        aclosing(one_more_worker(anyworker_pool)) as worker_starts,
    ):
        while True:
            yield to_js([await anext(round_trips), await anext(worker_starts)])


ROWS = [
    Row(
        "unopened-files",
        "browser",
        "a job that opens no file, with 2,000 files and 200 MB in the caller",
        "µs",
        {OURS: partial(time_jobs, FILE_COUNT), "anyworker with no files": partial(time_jobs, 0)},
        0.91,  # Within 10%.
        on_disk=True,
        second=("a new worker's first result, with those files", "ms"),
    )
]
