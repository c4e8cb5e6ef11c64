"""The pool against other ways to run Python in Web Workers."""

import asyncio
from contextlib import AsyncExitStack
from functools import partial

from benchmarks.contestants.page_pools import POOLS, peer_pool
from benchmarks.jobs import echo, increment, mark
from benchmarks.row import CEILING, OURS, WORKERS, Row, check, for_each
from benchmarks.rows.payloads import KINDS
from benchmarks.rows.pool_cpython import ARRAY_BYTES, CALLS, SUBMITS, TRIPS
from benchmarks.stopwatch import Stopwatch

ITEMS = 10**6
PAYLOAD_BYTES, PAYLOAD_TRIPS = 2**20, 20


async def round_trip(open_pool):
    async with open_pool() as pool:
        while True:
            with Stopwatch() as watch:
                results = [await pool.submit(increment, number) for number in range(CALLS)]
            check(results == list(range(1, CALLS + 1)))
            yield watch.seconds / CALLS * 1e6


async def submits(open_pool):
    async with open_pool() as pool:
        while True:
            with Stopwatch() as watch:
                pending = [pool.submit(increment, number) for number in range(SUBMITS)]
                results = [await job for job in pending]
            check(results == list(range(1, SUBMITS + 1)))
            yield SUBMITS / watch.seconds


async def bare_submits():
    """One message of requests for each worker, and one message for each result, which JavaScript collects."""
    async with peer_pool("bare") as pool:
        while True:
            with Stopwatch() as watch:
                results = await pool.map(increment, range(SUBMITS))
            check(results == list(range(1, SUBMITS + 1)))
            yield SUBMITS / watch.seconds


async def tiny_map(open_pool):
    async with open_pool() as pool:
        while True:
            with Stopwatch() as watch:
                results = await pool.map(increment, range(ITEMS))
            check(results == list(range(1, ITEMS + 1)))
            yield ITEMS / watch.seconds


async def array_trips(open_pool):
    import pyodide_js

    await pyodide_js.loadPackage("numpy")
    import numpy as np

    array = np.arange(ARRAY_BYTES // 8, dtype=np.float64)
    expected = mark(array.copy())
    async with open_pool(packages=["numpy"]) as pool:
        await asyncio.gather(*(pool.submit_array(mark, array) for _ in range(WORKERS)))  # Each imports numpy.
        while True:
            with Stopwatch() as watch:
                for _ in range(TRIPS):
                    result = None
                    result = await pool.submit_array(mark, array)
                    check(result[-1] == expected[-1])
            check(np.array_equal(result, expected))
            del result
            yield watch.seconds / TRIPS * 1e3


async def payload_trips(kind, open_pool):
    payload, _ = KINDS[kind](PAYLOAD_BYTES)
    async with open_pool() as pool:
        while True:
            with Stopwatch() as watch:
                results = [await pool.submit_payload(echo, payload) for _ in range(PAYLOAD_TRIPS)]
            check(all(result == payload for result in results))
            del results
            yield watch.seconds / PAYLOAD_TRIPS * 1e3


async def one_more_worker(open_pool):
    """From nothing to a first result, while another worker is up, so that one-off costs are paid."""
    async with open_pool(1) as first:
        check(await first.submit(increment, 1) == 2)
        while True:
            async with AsyncExitStack() as stack:
                with Stopwatch() as watch:
                    pool = await stack.enter_async_context(open_pool(1))
                    result = await pool.submit(increment, 1)
            check(result == 2)
            yield watch.seconds * 1e3


WITH_BARE = POOLS | {CEILING: partial(peer_pool, "bare")}
AWAITED = for_each(round_trip, WITH_BARE)
SUBMITTED = for_each(submits, POOLS) | {CEILING: bare_submits}
MAPS = for_each(tiny_map, POOLS)
ITEM_BY_ITEM = for_each(submits, POOLS) | {OURS: MAPS[OURS]}
ROWS = [
    Row("await", "browser", "one call's round trip, awaited", "µs", AWAITED, 1.5),
    Row("submit", "browser", "many tiny `submit`s", "jobs/s", SUBMITTED, 5),
    Row("await-isolated", "browser", "one awaited call, with COOP and COEP", "µs", AWAITED, is_isolated=True),
    Row(
        "submit-isolated",
        "browser",
        "tiny `submit`s, with COOP and COEP",
        "jobs/s",
        SUBMITTED,
        is_isolated=True,
    ),
    *(
        Row(
            f"{kind}-1mb",
            "browser",
            f"1 MB of {kind} there and back",
            "ms",
            for_each(partial(payload_trips, kind), POOLS),
            1,
        )
        for kind in ("bytes", "string", "records")
    ),
    Row("map", "browser", "`map` of tiny items (peers: item by item)", "items/s", ITEM_BY_ITEM, 20),
    Row("map-split", "browser", "`map` of a million tiny items (peers: split by hand)", "items/s", MAPS),
    Row("array", "browser", "64 MB array there and back", "ms", for_each(array_trips, WITH_BARE), 2),
    Row("start", "browser", "starting one more worker", "ms", for_each(one_more_worker, POOLS), 4),
]
