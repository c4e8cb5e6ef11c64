"""Workflows against DBOS, against plain jobs, and against smaller workflows."""

import asyncio
from functools import partial
from statistics import median
from time import process_time

from benchmarks.contestants import workflows
from benchmarks.contestants.job_queues import Anyworker
from benchmarks.contestants.workflows import CONCURRENCY, open_anyworker, open_dbos
from benchmarks.jobs import increment
from benchmarks.memory import peak_bytes
from benchmarks.row import OURS, Row, check, for_each
from benchmarks.rows.queues import add_awaiting_each, measure_adds
from benchmarks.stopwatch import Stopwatch
from benchmarks.stores import shared_store, store_url

STEP_COUNT, CHILD_COUNT = 1_000, 5_000
SLOW_COUNT = 300  # For DBOS, and for steps on IndexedDB.
BROWSER_CHILD_COUNT = 1_000
WARM_UP_COUNT = 100
SLEEPING_COUNTS = {OURS: 100_000, "itself, 10,000": 10_000}
BATCH_SIZE = 1_000
IDLE_SECONDS = 3
TIMEOUT_SECONDS = 300


async def time_workflow(run_workflow, count):
    with Stopwatch() as watch:
        async with asyncio.timeout(TIMEOUT_SECONDS):
            results = await run_workflow(count)
    check(results == list(range(1, count + 1)))
    return watch.seconds


async def measure_rate(open_contestant, define_workflow, count):
    """From adding the workflow to having its result."""
    async with open_contestant(define_workflow, store_url()) as run_workflow:
        while True:
            yield count / await time_workflow(run_workflow, count)


async def measure_plain_jobs(count):
    """From adding the jobs to having run them all."""
    import anyworker as aw

    async def run_job(job):
        numbers.append(job.data)
        if len(numbers) == count:
            all_started.set()
        return job.data + 1

    async with aw.Queue("plain", store_url()) as queue, aw.Worker(CONCURRENCY) as worker:
        worker.register("job", run_job)
        await worker.start(queue)
        while True:
            numbers, all_started = [], asyncio.Event()
            with Stopwatch() as watch:
                await queue.add_many("job", range(count))
                await asyncio.wait_for(all_started.wait(), TIMEOUT_SECONDS)
            check(sorted(numbers) == list(range(count)))
            yield count / watch.seconds


async def measure_time_per_item(define_workflow, count, run_count):
    with shared_store("SQLite"):
        async with open_anyworker(define_workflow, store_url()) as run_workflow:
            await time_workflow(run_workflow, WARM_UP_COUNT)
            durations = [await time_workflow(run_workflow, count) for _ in range(run_count)]
    yield median(durations) / count * 1e6


async def measure_sleeping_workflows(count):
    """The worker has run each workflow up to its sleep, so its memory includes whatever it keeps of them."""
    import anyworker as aw

    with shared_store("SQLite"):
        async with aw.Queue("bench", store_url()) as queue, aw.Worker(CONCURRENCY) as worker:

            @queue.workflow
            async def sleep_for_a_day() -> None:
                await aw.sleep(24 * 3600)

            for _ in range(count // BATCH_SIZE):
                await queue.add_many(sleep_for_a_day.name, [{}] * BATCH_SIZE)
            worker.register(sleep_for_a_day)
            await worker.start(queue)
            async with asyncio.timeout(TIMEOUT_SECONDS):
                while (await queue.counts())["delayed"] < count:
                    await asyncio.sleep(0.5)
            await asyncio.sleep(1)  # Until the worker's polling has backed off.
            started_at = process_time()
            await asyncio.sleep(IDLE_SECONDS)
            cpu_seconds = process_time() - started_at
            check((await queue.counts())["delayed"] == count)
    yield cpu_seconds / IDLE_SECONDS * 100, peak_bytes() / 2**20


def create_rate_row(store, name, title, unit, trials, goal=None):
    name, title = f"{store.lower()}-{name}", f"{store}: {title}"
    if store == "IndexedDB":
        return Row(name, "browser", title, unit, trials, goal, on_disk=True)
    return Row(name, "cpython", title, unit, trials, goal, service=partial(shared_store, store))


def create_step_row(store, count, peers, goal=None):
    trials = {OURS: partial(measure_rate, open_anyworker, workflows.define_steps, count)} | peers
    return create_rate_row(store, "steps", "sequential steps", "steps/s", trials, goal)


def create_fan_out_row(store, count, peers, goal=None):
    trials = {OURS: partial(measure_rate, open_anyworker, workflows.define_fan_out, count)} | peers
    return create_rate_row(store, "fan-out", "fan-out and fan-in", "children/s", trials, goal)


def create_dbos_rows():
    def create_trial(define_workflow):
        return partial(measure_rate, open_dbos, define_workflow, SLOW_COUNT)

    step_peers = {"DBOS": create_trial(workflows.define_dbos_steps)}
    fan_out_peers = {
        "DBOS, with a queue": create_trial(workflows.define_dbos_queued_fan_out),
        "DBOS, in one process": create_trial(workflows.define_dbos_local_fan_out),
    }
    define_plain_steps = partial(workflows.define_steps, step=increment)
    plain_trials = {OURS: partial(measure_rate, open_anyworker, define_plain_steps, STEP_COUNT)} | step_peers
    return [
        create_step_row("SQLite", STEP_COUNT, step_peers, 5),
        create_rate_row(
            "SQLite", "steps-plain", "sequential steps, plain functions", "steps/s", plain_trials, 5
        ),
        create_fan_out_row("SQLite", CHILD_COUNT, fan_out_peers, 30),
    ]


def create_baseline_rows(store, step_count, child_count):
    """DBOS has no such store. A step is one commit, as an `add` is, and a child is one job."""
    measure_single_adds = partial(measure_adds, add_awaiting_each, step_count, Anyworker)
    return [
        create_step_row(store, step_count, {"itself, single `add`s": measure_single_adds}),
        create_fan_out_row(
            store, child_count, {"itself, plain jobs": partial(measure_plain_jobs, child_count)}
        ),
    ]


def create_scale_row(name, items, define_workflow, count):
    trials = {
        OURS: partial(measure_time_per_item, define_workflow, count, 1),
        f"itself, {count // 10:,}": partial(measure_time_per_item, define_workflow, count // 10, 3),
    }
    return Row(
        f"many-{name}", "cpython", f"{count:,} {items}: time for each", "µs", trials, 0.8, repeat=False
    )


ROWS = [
    *create_dbos_rows(),
    *create_baseline_rows("Redis", STEP_COUNT, CHILD_COUNT),
    *create_baseline_rows("IndexedDB", SLOW_COUNT, BROWSER_CHILD_COUNT),
    create_scale_row("steps", "sequential steps", workflows.define_steps, 10_000),
    create_scale_row(
        "sequential-children", "sequential children", workflows.define_sequential_children, 10_000
    ),
    create_scale_row("children", "children of one `map`", workflows.define_fan_out, 100_000),
    Row(
        "many-sleeping",
        "cpython",
        "100,000 sleeping workflows: the worker's CPU time",
        "% of a core",
        for_each(measure_sleeping_workflows, SLEEPING_COUNTS),
        0.8,
        repeat=False,
        second=("100,000 sleeping workflows: the worker's peak memory", "MB"),
    ),
]
