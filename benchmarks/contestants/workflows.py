"""Workflows of `count` steps or children, each of which increments its index. They return the results.

A contestant is an async context manager that takes a store's URL, and gives a function to run a workflow.
"""

import asyncio
import sys
from contextlib import asynccontextmanager, closing

from benchmarks.contestants.job_queues import POLL_SECONDS
from benchmarks.jobs import increment

CONCURRENCY = 64


async def increment_async(number: int) -> int:
    return number + 1


def define_steps(queue, step=increment_async):
    import anyworker as aw

    @queue.workflow
    async def run_steps(count: int) -> list[int]:
        return [await aw.run_step(step, index) for index in range(count)]

    return run_steps


def define_sequential_children(queue):
    child = queue.task(increment_async)

    @queue.workflow
    async def run_children(count: int) -> list[int]:
        return [await child.submit(index) for index in range(count)]

    return run_children


def define_fan_out(queue):
    child = queue.task(increment_async)

    @queue.workflow
    async def fan_out(count: int) -> list[int]:
        return await child.map(range(count))

    return fan_out


@asynccontextmanager
async def open_anyworker(define_workflow, url):
    import anyworker as aw

    if sys.platform == "emscripten":
        import pyodide_js

        await pyodide_js.loadPackage("pydantic")
    async with aw.Queue("workflows", url) as queue, aw.Worker(CONCURRENCY) as worker:
        workflow = define_workflow(queue)
        worker.register_tasks(queue)
        await worker.start(queue)
        yield workflow.submit


def define_dbos_steps(dbos):
    step = dbos.step()(increment)  # DBOS runs plain functions faster than async ones.

    @dbos.workflow()
    def run_steps(count):
        return [step(index) for index in range(count)]

    return run_steps


def define_dbos_queued_fan_out(dbos):
    child = dbos.workflow()(increment)

    @dbos.workflow()
    def fan_out(count):
        handles = [dbos.enqueue_workflow("bench", child, index) for index in range(count)]
        return [handle.get_result(polling_interval_sec=POLL_SECONDS) for handle in handles]

    return fan_out


def define_dbos_local_fan_out(dbos):
    """With no queue there is no polling, but no other process can run a child."""
    child = dbos.workflow()(increment)

    @dbos.workflow()
    def fan_out(count):
        handles = [dbos.start_workflow(child, index) for index in range(count)]
        return [handle.get_result() for handle in handles]

    return fan_out


@asynccontextmanager
async def open_dbos(define_workflow, url):
    import sqlite3

    from dbos import DBOS

    if url.startswith("sqlite"):
        url = f"{url}-{define_workflow.__name__}"
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as connection:
            # DBOS leaves the default journal, which is slower. Each commit is still synced, as ours are.
            connection.execute("PRAGMA journal_mode = WAL")
    DBOS(config={"name": "bench", "system_database_url": url, "log_level": "WARNING"})
    workflow = define_workflow(DBOS)
    await asyncio.to_thread(DBOS.launch)
    try:
        if define_workflow is define_dbos_queued_fan_out:  # Its polling would slow the other workflows.
            await DBOS.register_queue_async(
                "bench", worker_concurrency=CONCURRENCY, polling_interval_sec=POLL_SECONDS
            )
        yield lambda count: asyncio.to_thread(workflow, count)
    finally:
        await asyncio.to_thread(DBOS.destroy)
