"""A consumer for the chaos run to kill: consumer.py STORE QUEUE LEASE."""

import asyncio
import random
import sys
import time

import anyworker as aw

MAX_ATTEMPTS = 1000  # So that no series of kills can fail a job.

store, queue_name, lease = sys.argv[1:]
queue = aw.Queue(queue_name, store, lease=float(lease))


async def sleep_job(job):
    started_at = time.monotonic()
    await asyncio.sleep(job.data)
    return job.id, started_at, time.monotonic()


@queue.task(attempts=MAX_ATTEMPTS)
async def compute_square(number):
    await asyncio.sleep(0.02)
    return number**2


@queue.workflow(attempts=MAX_ATTEMPTS)
async def sum_squares(numbers, addend):
    return sum(await compute_square.map(numbers)) + addend


async def draw_number():
    await asyncio.sleep(0.02)
    return random.randrange(10**9)


@queue.workflow
async def sum_groups(groups):
    """The random numbers cancel out, unless a replay gets another outcome for a finished step."""
    addends = [await aw.run_step(draw_number) for _ in groups]
    sums, _ = await asyncio.gather(sum_squares.map(groups, addends), aw.sleep(0.05))
    offset = await aw.wait_for_signal("offset")
    return [total - addend + offset for total, addend in zip(sums, addends, strict=True)]


worker = aw.Worker(8)
worker.register("sleep", sleep_job)
worker.register_tasks(queue)
worker.run(queue)
