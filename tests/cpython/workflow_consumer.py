"""workflow_consumer.py STORE: a worker that kills itself in three children, and after each step's commit.

Each run of a child or a step is a line in the file `runs` of the working directory.
"""

import os
import signal
import sys
from pathlib import Path

import anyworker as aw
from anyworker.stores.requests import SyncHistory
from anyworker.stores.store import PendingRequest

queue = aw.Queue("test", sys.argv[1], lease=0.2)
log_descriptor = os.open("runs", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
settle = PendingRequest.settle


def log_run(name):
    os.write(log_descriptor, f"{name}\n".encode())


def kill_self():
    os.kill(os.getpid(), signal.SIGKILL)


def settle_or_kill(pending, outcome):
    if isinstance(pending.request, SyncHistory) and pending.request.step is not None:
        kill_self()
    settle(pending, outcome)


@queue.task
async def compute_square(number):
    log_run(number)
    if number in (0, 500, 999) and Path("runs").read_text().split().count(str(number)) == 1:
        kill_self()
    return number**2


def compute_weighted_sum(values):
    log_run("step")
    return sum(index * value for index, value in enumerate(values))


@queue.workflow
async def sum_cubes(count):
    squares = await compute_square.map(range(count))
    total = await aw.run_step(compute_weighted_sum, squares)
    await aw.sleep(0.3)
    return total + await aw.wait_for_signal("offset")


PendingRequest.settle = settle_or_kill
worker = aw.Worker(concurrency=1)
worker.register_tasks(queue)
worker.run(queue)
