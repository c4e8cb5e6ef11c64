"""Helpers for tests that run on both runtimes."""

import asyncio
import os
import sys
import time

import anyworker as aw

IN_BROWSER = sys.platform == "emscripten"


async def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        await asyncio.sleep(0.005)


async def capture_exception(awaitable):
    try:
        value = await awaitable
    except BaseException as error:
        if isinstance(error, asyncio.CancelledError):
            raise
        return error
    raise AssertionError(f"expected a failure, got {value!r}")


async def wait_for_start(job):
    """Wait for a job's first progress report, which shows that its code has begun."""
    reports = []
    job.on_progress(reports.append)
    await wait_until(lambda: reports)
    return job


def get_worker_id():
    """Tells workers apart, also in a browser, where they all have one process id."""
    return _worker_ids.setdefault(os.getpid(), os.urandom(8))


def loop_forever(*_):
    aw.progress(0)
    while True:
        pass


def sleep_and_return(seconds, value=None):
    aw.progress(0)
    time.sleep(seconds)
    return value


def raise_error(message="no"):
    raise ValueError(message)


def double(number):
    return 2 * number


_worker_ids = {}
