"""The PostgreSQL store against other libraries on the same server, with synced commits."""

import asyncio
from functools import partial

from benchmarks.contestants import workflows
from benchmarks.contestants.job_queues import Anyworker
from benchmarks.contestants.postgres_queues import PgQueuer, Procrastinate
from benchmarks.row import OURS, Row, check, for_each
from benchmarks.rows.queues import (
    ADD_COUNT,
    DRAIN_COUNT,
    FAST_DRAIN_COUNT,
    TIMEOUT_SECONDS,
    add_awaiting_each,
    measure_adds,
    measure_drain,
)
from benchmarks.rows.scale import BATCH_SIZE, COUNTS
from benchmarks.rows.workflows import SLOW_COUNT, STEP_COUNT, measure_rate
from benchmarks.stopwatch import Stopwatch
from benchmarks.stores import shared_store, store_url

CONCURRENCY = 64
TIMED_BATCH_COUNT = 10


def run_on_uvloop(trial, *arguments):
    """PgQueuer's own command runs its workers on uvloop."""
    import uvloop

    async def get_next_figure():
        return await anext(figures)

    figures = trial(*arguments)
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:  # It closes `figures`.
        while True:
            yield runner.run(get_next_figure())


def get_schema_bytes(url):
    import psycopg

    query = """
        SELECT sum(pg_total_relation_size(oid))::bigint FROM pg_class
        WHERE relnamespace = 'anyworker'::regnamespace AND relkind = 'r'
    """
    with psycopg.connect(url) as connection:
        return connection.execute(query).fetchone()[0]


async def measure_sustained_load(count):
    """Adds and runs `count` jobs, a batch at a time, with no manual VACUUM.

    It yields the time for each job of the last batches, and the final size of the tables and indexes.
    The queue retains one batch of finished jobs, so any growth is bloat.
    """
    import anyworker as aw

    async def run(job):
        received.append(job.data)
        if len(received) == BATCH_SIZE:
            batch_done.set()
        return job.data

    durations = []
    with shared_store("PostgreSQL"):
        async with (
            aw.Queue("bench", store_url(), keep_count=BATCH_SIZE) as queue,
            aw.Worker(CONCURRENCY) as worker,
        ):
            worker.register("job", run)
            await worker.start(queue)
            for first in range(0, count, BATCH_SIZE):
                numbers, received, batch_done = range(first, first + BATCH_SIZE), [], asyncio.Event()
                with Stopwatch() as watch:
                    await queue.add_many("job", numbers)
                    await asyncio.wait_for(batch_done.wait(), TIMEOUT_SECONDS)
                check(sorted(received) == list(numbers))
                durations.append(watch.seconds)
        size = get_schema_bytes(store_url())
    yield sum(durations[-TIMED_BATCH_COUNT:]) / (TIMED_BATCH_COUNT * BATCH_SIZE) * 1e6, size / 2**20


def create_row(name, title, unit, trials, goal):
    service = partial(shared_store, "PostgreSQL")
    return Row(f"postgres-{name}", "cpython", f"PostgreSQL: {title}", unit, trials, goal, service=service)


def create_drain_trials():
    measure_fast_drain = partial(measure_drain, CONCURRENCY, FAST_DRAIN_COUNT)
    trials = {
        OURS: partial(measure_fast_drain, Anyworker),
        "Procrastinate": partial(measure_drain, CONCURRENCY, DRAIN_COUNT, Procrastinate),
    }
    for size in (CONCURRENCY // 2, CONCURRENCY):
        open_queue = partial(PgQueuer, batch_size=size)
        trials[f"PgQueuer, batches of {size}"] = partial(run_on_uvloop, measure_fast_drain, open_queue)
    return trials


def create_add_trials():
    measure_single_adds = partial(measure_adds, add_awaiting_each, ADD_COUNT)
    trials = for_each(measure_single_adds, {OURS: Anyworker, "Procrastinate": Procrastinate})
    return trials | {"PgQueuer": partial(run_on_uvloop, measure_single_adds, PgQueuer)}


STEP_TRIALS = {
    OURS: partial(measure_rate, workflows.open_anyworker, workflows.define_steps, STEP_COUNT),
    "DBOS": partial(measure_rate, workflows.open_dbos, workflows.define_dbos_steps, SLOW_COUNT),
}

ROWS = [
    create_row("drain-64", "draining no-op jobs, 64 at once", "jobs/s", create_drain_trials(), 2),
    create_row("add", "single `add`s, awaited", "jobs/s", create_add_trials(), 1.5),
    create_row("steps", "sequential steps", "steps/s", STEP_TRIALS, 3),
    Row(
        "million-postgres",
        "cpython",
        "a million jobs through PostgreSQL: time for each of the last 100,000",
        "µs",
        for_each(measure_sustained_load, COUNTS),
        0.8,
        repeat=False,
        second=("a million jobs through PostgreSQL: final size of tables and indexes", "MB"),
    ),
]
