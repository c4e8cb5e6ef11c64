import asyncio
import os
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from processes import wait_until

import anyworker as aw


def spin_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline


@pytest.mark.parametrize("wait", [wait_until, spin_until])
@pytest.mark.parametrize("on_a_loop", [False, True])
def test_work_goes_on_while_the_caller_sleeps_or_computes(tmp_path, wait, on_a_loop):
    def caller():
        with aw.Pool(1) as pool:
            lost, late = pool.submit(os._exit, 1), pool.options(timeout=0.01).submit(time.sleep, 60)
            mapped = pool.map(abs, range(5000))
            pool.submit((tmp_path / "last").write_bytes, bytes(2**21))
            wait((tmp_path / "last").exists)
            wait(mapped.done)
        return [each.catch(type).result() for each in (lost, late, mapped)]

    async def coroutine():
        return caller()

    outcomes = asyncio.run(coroutine()) if on_a_loop else caller()
    assert outcomes == [aw.WorkerLost, aw.JobTimeout, list(range(5000))]


def test_many_threads_submit_and_cancel_concurrently(tmp_path):
    def note(number, path=str(tmp_path / "runs")):
        with open(path, "a") as runs:
            runs.write(f"{number}\n")
        return number

    def use(thread):
        chance, jobs, cancelled = random.Random(thread), {}, set()
        for number in range(first := thread * 1000, first + 1000):
            jobs[number] = pool.submit(note, number)
            if chance.random() < 0.2 and jobs[victim := max(first, number - chance.randrange(20))].cancel():
                cancelled.add(victim)
            if chance.random() < 0.02:
                jobs[number].catch(str).result()
        for number, job in jobs.items():
            assert job.catch(type).result() == (aw.Cancelled if number in cancelled else number)
        return len(cancelled)

    with aw.Pool(2) as pool, ThreadPoolExecutor(8) as threads:
        assert sum(threads.map(use, range(8))) > 0
    assert set(Counter((tmp_path / "runs").read_text().split()).values()) == {1}


def test_a_waiting_thread_gets_its_results_while_another_computes_and_submits():
    deadline = time.monotonic() + 1.5

    def submit_and_wait():
        while time.monotonic() < deadline:
            assert pool.submit(abs, -1).result(timeout=20) == 1

    pool = aw.Pool(1)
    pool.start().result()
    try:
        with ThreadPoolExecutor(1) as threads:
            waiter = threads.submit(submit_and_wait)
            while not waiter.done():
                end_time = time.monotonic() + 0.003
                spin_until(lambda end_time=end_time: time.monotonic() > end_time)
                pool.submit(abs, -2)
                time.sleep(0.0002)
        waiter.result()
    finally:
        pool.terminate().result()
