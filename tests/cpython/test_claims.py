"""Prefetched jobs run at most once, and never after a cancel, whatever the timing."""

import asyncio
import itertools
import os
import time

import psutil
import pytest
from processes import stop, wait_until

import anyworker as aw


@pytest.fixture
def record_run(tmp_path):
    path = tmp_path / "runs"
    path.touch()

    def record(label=None, seconds=0):
        if label is not None:
            with open(path, "a") as runs:
                runs.write(f"{label}\n")
        time.sleep(seconds) if seconds else None
        return label

    record.read_labels = lambda: path.read_text().split()
    return record


def submit_batch(pool, function, calls):
    """They are sent together, since the function has been measured as short."""
    for _ in range(30):
        pool.submit(function).result()
    pool.pause()
    jobs = [pool.submit(function, *call) for call in calls]
    pool.resume()
    return jobs


def test_a_job_that_is_cancelled_after_it_was_sent_never_starts_and_costs_no_worker(record_run):
    with aw.Pool(1) as pool:
        worker = psutil.Process(pool.submit(os.getpid).result())
        for _ in range(30):
            pool.submit(record_run).result()
        stop(worker)
        pool.pause()
        jobs = [pool.submit(record_run, label) for label in "abcd"]
        pool.resume()
        assert jobs.pop(2).cancel()
        assert jobs.pop(0).cancel()
        worker.resume()
        assert [job.result() for job in jobs] == ["b", "d"]
        assert pool.submit(os.getpid).result() == worker.pid
    assert record_run.read_labels() == ["b", "d"]


def test_cancelling_a_running_job_keeps_the_results_before_it_and_the_jobs_after_it(record_run):
    with aw.Pool(1) as pool:
        jobs = submit_batch(pool, record_run, [["a"], ["b"], ["slow", 60], ["c"], ["d"]])
        while "slow" not in record_run.read_labels():
            pass
        assert jobs.pop(2).cancel()
        assert [job.result() for job in jobs] == list("abcd")
    assert record_run.read_labels() == ["a", "b", "slow", "c", "d"]


def test_results_before_a_slow_job_do_not_wait_for_it(record_run):
    with aw.Pool(1) as pool:
        jobs = submit_batch(pool, record_run, [["a"], ["b"], ["slow", 600], ["c"]])
        assert [job.result(20) for job in jobs[:2]] == ["a", "b"]
        jobs[2].cancel()


def test_a_running_job_is_killed_before_cancel_returns(record_run):
    with aw.Pool(1) as pool:
        worker = psutil.Process(pool.submit(os.getpid).result())
        job = pool.submit(record_run, "slow", 600)
        wait_until(record_run.read_labels)
        stop(server := worker.parent())  # So it cannot be the server that kills it.
        try:
            job.cancel()
            wait_until(lambda: worker.status() == psutil.STATUS_ZOMBIE)
        finally:
            server.resume()


@pytest.mark.parametrize("rate", [0, 1000])
def test_jobs_run_once_whatever_a_workers_clock_shows(record_run, rate):
    def distort_clock():
        from anyworker.worker import runner

        runner.perf_counter = lambda: rate * time.perf_counter() if record_run.read_labels() else 0

    with aw.Pool(2, initializer=distort_clock) as pool:
        pool.start().result()
        jobs = submit_batch(pool, record_run, [(number, 0.03 * (number % 4 == 0)) for number in range(20)])
        assert [job.result() for job in jobs] == list(range(20))
    assert sorted(map(int, record_run.read_labels())) == list(range(20))


async def test_a_loop_of_awaited_calls_lets_other_tasks_run():
    async def count_turns():
        for _ in range(20):
            await asyncio.sleep(0)

    async with aw.Pool(1) as pool:
        for _ in range(30):
            await pool.submit(abs, 1)
        other = asyncio.create_task(count_turns())
        for call_count in itertools.count():
            assert await pool.submit(abs, -call_count) == call_count
            if other.done():
                break
    assert call_count < 20 * 500
