"""How close to the ideal schedule a pool comes, with jobs of known lengths."""

import asyncio
import os
from functools import partial

from benchmarks.contestants import page_pools
from benchmarks.contestants.process_pools import FASTEST
from benchmarks.jobs import spin
from benchmarks.row import OURS, WORKERS, Row, check, for_each
from benchmarks.rows.pool_cpython import submits
from benchmarks.stopwatch import Stopwatch

# The long jobs come together, and after short ones: the worst case for chunks, fixed or measured.
SKEWED = [10e-6] * 1000 + [0.1] * 4 + [1e-3] * 200
EVEN = {"10us": ("10 µs", [10e-6] * 2000), "1ms": ("1 ms", [1e-3] * 300), "100ms": ("100 ms", [0.1] * 4)}
UNIT = "% of ideal"
CROWD = 4 * (os.cpu_count() or 1)


def share_of_ideal(seconds, lengths):
    return 100 * seconds / (sum(lengths) / WORKERS)


def schedules(run, lengths, open_pool):
    with open_pool() as pool:
        while True:
            with Stopwatch() as watch:
                results = run(pool, lengths)
            check(results == lengths)
            yield share_of_ideal(watch.seconds, lengths)


def mapped(pool, lengths, **options):
    return pool.map(spin, lengths, **options)


def submitted(pool, lengths):
    return [pool.result(job) for job in [pool.submit(spin, length) for length in lengths]]


async def page_schedules(run, open_pool):
    async with open_pool() as pool:
        while True:
            with Stopwatch() as watch:
                results = await run(pool)
            check(results == SKEWED)
            yield share_of_ideal(watch.seconds, SKEWED)


async def each_to_a_free_worker(pool):
    async def feed(call):
        for index, length in rest:
            results[index] = await call(spin.__name__, length)

    rest, results = enumerate(SKEWED), [None] * len(SKEWED)
    await asyncio.gather(*map(feed, pool.calls))
    return results


def even_row(name, label, lengths):
    trials = for_each(partial(schedules, submitted, lengths), FASTEST)
    return Row(f"jobs-{name}", "cpython", f"`submit`s of {label} each", UNIT, trials)


SKEWS = for_each(partial(schedules, partial(mapped, chunksize=1), SKEWED), FASTEST)
SKEWS[OURS] = partial(schedules, mapped, SKEWED, FASTEST[OURS])
PAGE_SKEWS = for_each(partial(page_schedules, each_to_a_free_worker), page_pools.POOLS)
PAGE_SKEWS[OURS] = partial(page_schedules, partial(mapped, lengths=SKEWED), page_pools.POOLS[OURS])
CROWDS = {name: partial(submits, partial(open_pool, CROWD)) for name, open_pool in FASTEST.items()}
ROWS = [
    Row("skew", "cpython", "skewed `map` (peers: chunks of one)", UNIT, SKEWS, budget=110),
    Row("skew", "browser", "skewed `map` (peers: each item to a free worker)", UNIT, PAGE_SKEWS, budget=110),
    *(even_row(name, *jobs) for name, jobs in EVEN.items()),
    Row("crowd", "cpython", "many tiny `submit`s, four workers to a core", "jobs/s", CROWDS),
]
