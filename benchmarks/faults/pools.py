"""Faults for pools. Each yields what it saw, while the pool is still open."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from functools import partial

import psutil

from benchmarks.row import WORKERS

JOBS = 100
BAD_JOB = 7
PATIENCE_SECONDS = 10
SECONDS_TO_STOP = 2


class TwoPartError(Exception):
    def __init__(self, what, where):
        super().__init__(f"{what} in {where}")


class Unreadable:
    def __reduce__(self):
        return int, ("not a number",)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def raise_two_part_error():
    raise TwoPartError("a gap", "the data")


def job(misbehave, number):
    time.sleep(0.005)
    return misbehave() if number == BAD_JOB else number


def one_bad_job(misbehave, open_pool):
    def settle(number, pending):
        try:
            outcomes[number] = "right" if pool.result(pending) == number else "wrong"
        except BaseException:
            outcomes[number] = "failed"

    outcomes, waiters = dict.fromkeys(range(JOBS), "hung"), []
    with open_pool() as pool:
        for number in range(JOBS):
            try:
                pending = pool.submit(partial(job, misbehave), number)
            except RuntimeError:  # The pool is broken already.
                outcomes[number] = "failed"
            else:
                waiters.append(threading.Thread(target=settle, args=(number, pending), daemon=True))
        for waiter in waiters:
            waiter.start()
        deadline = time.monotonic() + PATIENCE_SECONDS
        for waiter in waiters:
            waiter.join(deadline - time.monotonic())
        counts = Counter(outcomes.values())
        yield ", ".join(f"{count} {name}" for name, count in counts.items() if name != "right")


def report_and_sleep(pids):
    pids.put(os.getpid())
    time.sleep(3600)


def count_alive(processes):
    time.sleep(SECONDS_TO_STOP)
    alive = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            alive += process.status() != psutil.STATUS_ZOMBIE
    return alive


def cancelled_while_running(open_pool):
    with multiprocessing.Manager() as manager, open_pool() as pool:
        pending = pool.submit(report_and_sleep, pids := manager.Queue())
        worker = psutil.Process(pids.get())
        if not hasattr(pending, "cancel"):
            yield "has no cancel"
        else:
            pending.cancel()
            yield "runs on" if count_alive([worker]) else "stops"


def keep_workers_busy(open_pool, pids):
    with open_pool() as pool:
        for pending in [pool.submit(report_and_sleep, pids) for _ in range(WORKERS)]:
            pool.result(pending)


def caller_killed(open_pool):
    with multiprocessing.Manager() as manager:
        caller = multiprocessing.Process(target=keep_workers_busy, args=(open_pool, pids := manager.Queue()))
        caller.start()
        workers = [psutil.Process(pids.get()) for _ in range(WORKERS)]
        family = psutil.Process(caller.pid).children(recursive=True)
        caller.kill()
        alive = count_alive(workers)
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        yield f"{alive} stay" if alive else "all end"


BAD_JOBS = {
    "kills its worker": die,
    "calls `sys.exit`": sys.exit,
    "raises an error that takes two arguments": raise_two_part_error,
    "returns what cannot be pickled": threading.Lock,
    "returns what cannot be unpickled": Unreadable,
}
FAULTS = {
    **{f"One job of {JOBS} {what}": partial(one_bad_job, how) for what, how in BAD_JOBS.items()},
    "A running job is cancelled": cancelled_while_running,
    "The caller of busy workers is killed": caller_killed,
}
