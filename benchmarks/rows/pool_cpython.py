"""The pool against CPython's other process pools."""

from contextlib import ExitStack
from functools import partial
from time import perf_counter, sleep

from benchmarks.contestants import bare_sockets
from benchmarks.contestants.process_pools import FASTEST, POOLS, POOLS_THAT_DO_NOT_FORK
from benchmarks.jobs import increment, mark
from benchmarks.row import CEILING, Row, check, for_each
from benchmarks.stopwatch import Stopwatch

CALLS = 1_000
SUBMITS = 5_000
ARRAY_BYTES = 64 * 2**20
TRIPS = 4
PAUSE_SECONDS = 1.5  # Longer than we keep shared memory for reuse.
# These peers pay for each item on its own, so they get fewer: a million would take them up to minutes.
SHORTER_MAPS = {"ProcessPoolExecutor": 3_000, "loky": 3_000, "pebble": 3_000, "mpire": 50_000}


def round_trip(open_pool, job=increment):
    with open_pool() as pool:
        while True:
            with Stopwatch() as watch:
                results = [pool.result(pool.submit(job, number)) for number in range(CALLS)]
            check(results == list(range(1, CALLS + 1)))
            yield watch.seconds / CALLS * 1e6


async def awaited_round_trip(open_pool):
    with open_pool() as pool:
        while True:
            with Stopwatch() as watch:
                results = [await pool.awaited(increment, number) for number in range(CALLS)]
            check(results == list(range(1, CALLS + 1)))
            yield watch.seconds / CALLS * 1e6


def submits(open_pool, job=increment):
    with open_pool() as pool:
        while True:
            with Stopwatch() as watch:
                pending = [pool.submit(job, number) for number in range(SUBMITS)]
                results = [pool.result(job) for job in pending]
            check(results == list(range(1, SUBMITS + 1)))
            yield SUBMITS / watch.seconds


def tiny_map(open_pool, count, job=increment, **options):
    with open_pool() as pool:
        while True:
            with Stopwatch() as watch:
                results = pool.map(job, range(count), **options)
            check(results == list(range(1, count + 1)))
            yield count / watch.seconds


def array_trips(open_pool, trips=TRIPS, pause=0):
    import numpy as np

    array = np.arange(ARRAY_BYTES // 8, dtype=np.float64)
    expected, rested = mark(array.copy()), 0
    with open_pool() as pool:
        while True:
            sleep(max(0, rested - perf_counter()))
            with Stopwatch() as watch:
                for _ in range(trips):
                    result = None  # As when a caller is done with one result before it asks for the next.
                    result = pool.result(pool.submit(mark, array))
                    check(result[-1] == expected[-1])
            check(np.array_equal(result, expected))
            del result
            rested = perf_counter() + pause  # The other contestants' turns count.
            yield watch.seconds / trips * 1e3


def one_more_worker(open_pool):
    """From nothing to a first result, while another worker is up, so that one-off costs are paid."""
    with open_pool(1) as first:
        check(first.result(first.submit(increment, 1)) == 2)
        while True:
            with ExitStack() as stack, Stopwatch() as watch:
                pool = stack.enter_context(open_pool(1))
                result = pool.result(pool.submit(increment, 1))
            check(result == 2)
            yield watch.seconds * 1e3


MAPS = {name: partial(tiny_map, pool, SHORTER_MAPS.get(name, 10**6)) for name, pool in POOLS.items()}
STARTS = for_each(one_more_worker, POOLS_THAT_DO_NOT_FORK)
WITH_SOCKETS = POOLS | {CEILING: bare_sockets.socket_pool}
SHARED_MEMORY = {CEILING: partial(bare_sockets.shared_memory_pool, ARRAY_BYTES)}
AWAITS = for_each(awaited_round_trip, WITH_SOCKETS)
ARRAYS = for_each(array_trips, POOLS | SHARED_MEMORY)
RESTED_ARRAYS = for_each(partial(array_trips, trips=1, pause=PAUSE_SECONDS), FASTEST)
ROWS = [
    Row("call", "cpython", "one call's round trip, blocking", "µs", for_each(round_trip, WITH_SOCKETS), 4),
    Row("await", "cpython", "one call's round trip, awaited", "µs", AWAITS, 4),
    Row("submit", "cpython", "many tiny `submit`s", "jobs/s", for_each(submits, WITH_SOCKETS), 8),
    Row("map", "cpython", "`map` of a million tiny items, no chunk size", "items/s", MAPS, 1.5),
    Row("array", "cpython", "64 MB array there and back", "ms", ARRAYS, 5),
    Row("array-rested", "cpython", "64 MB array there and back, after a pause", "ms", RESTED_ARRAYS),
    Row("start", "cpython", "starting one more worker, without `fork`", "ms", STARTS, 2),
]
