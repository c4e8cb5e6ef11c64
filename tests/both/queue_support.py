"""Helpers for the tests of queues and their workers."""

import asyncio
import time

import anyworker as aw


async def start_worker(queue, concurrency=8, **handlers):
    """A handler that is a list is composed."""
    worker = aw.Worker(concurrency)
    for name, handler in handlers.items():
        worker.register(name, worker.compose(handler) if isinstance(handler, list) else handler)
    await worker.start(queue)
    return worker


async def run_job(queue, *arguments, **options):
    """Adds a job, and returns its record once it has finished."""
    job = await queue.add(*arguments, **options)
    await job.wait().catch(bool)
    return await queue.get(job.id)


async def wait_for_count(queue, state, expected_count):
    deadline = time.monotonic() + 20
    while (counts := await queue.counts())[state] != expected_count:
        assert time.monotonic() < deadline, counts
        await asyncio.sleep(0.01)


async def start_tasks(queue, concurrency=8):
    worker = aw.Worker(concurrency)
    worker.register_tasks(queue)
    await worker.start()
    return worker
