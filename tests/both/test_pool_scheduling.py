import asyncio
import functools
import gc
import itertools
import time

import pytest

import anyworker as aw
from support import (
    IN_BROWSER,
    capture_exception,
    double,
    get_worker_id,
    loop_forever,
    raise_error,
    sleep_and_return,
    wait_for_start,
    wait_until,
)


async def test_jobs_start_by_priority_and_then_in_order_on_one_reused_worker(capsys):
    async with aw.Pool(1) as pool:
        pool.pause()
        jobs = [pool.options(priority=number % 3).submit(print, number) for number in range(9)]
        pool.resume()
        await aw.Promise.all(jobs)
        assert len({await pool.submit(get_worker_id) for _ in range(5)}) == 1
    assert capsys.readouterr().out.split() == list("258147036")


async def test_a_map_keeps_its_place_in_the_line():
    async with aw.Pool(1) as pool:
        stamps = pool.map(lambda _: time.perf_counter(), range(20_000))
        after = pool.submit(time.perf_counter)
        assert await stamps == sorted(await stamps)
        assert await after >= max(await stamps)


async def test_workers_start_on_demand_and_run_side_by_side():
    async with aw.Pool(3) as pool:
        assert pool.stats().workers == ()
        await pool.submit(abs, 1)
        assert len(pool.stats().workers) == 1
        jobs = [await wait_for_start(pool.submit(loop_forever)) for _ in range(2)]
        stats = pool.stats()
        assert [(each.state, each.job) for each in stats.workers] == [("busy", "loop_forever")] * 2
        assert (stats.running, stats.waiting, stats.completed) == (2, 0, 1)
        for job in jobs:
            job.cancel()


async def test_a_job_that_raises_fails_alone_and_its_worker_stays():
    async with aw.Pool(1) as pool:
        before, bad, after = (
            pool.submit(get_worker_id),
            pool.submit(raise_error, "why"),
            pool.submit(get_worker_id),
        )
        error = await capture_exception(bad)
        assert (type(error), str(error)) == (ValueError, "why")
        assert "raise ValueError(message)" in str(error.__cause__)
        assert await before == await after
        assert pool.stats().failed == 1


async def test_pause_holds_later_jobs_and_resolves_when_earlier_ones_are_done():
    async with aw.Pool(2) as pool:
        pool.resume()
        earlier = [pool.submit(sleep_and_return, 0.05, number) for number in range(4)]
        paused = pool.pause()
        held = pool.submit(double, 4)
        await paused
        await pool.pause()
        assert all(job.done() for job in earlier)
        await asyncio.sleep(0.1)
        assert not held.done()
        assert pool.stats().waiting == 1
        pool.resume()
        assert await held == 8


async def test_join_waits_for_what_has_been_submitted():
    async with aw.Pool(1) as pool:
        await pool.join()
        jobs = [pool.submit(sleep_and_return, 0.05), pool.map(double, range(1000)), pool.submit(raise_error)]
        await pool.join()
        assert all(job.done() for job in jobs)
        await capture_exception(jobs[-1])


async def test_close_refuses_new_jobs_and_finishes_the_others_even_held_ones():
    pool = aw.Pool(1)
    pool.pause()
    held, mapped = pool.submit(double, 1), pool.map(double, range(5000))
    closed = pool.close()
    assert isinstance(await capture_exception(pool.submit(double, 2)), aw.Closed)
    assert isinstance(await capture_exception(pool.map(double, [2])), aw.Closed)
    await closed
    assert held.result(0) == 2
    assert len(mapped.result(0)) == 5000
    assert pool.stats().workers == ()
    await pool.close()
    assert isinstance(await capture_exception(pool.start()), aw.Closed)


async def test_leaving_the_block_by_an_exception_terminates():
    jobs = []

    async def work():
        async with aw.Pool(1) as pool:
            jobs.extend(
                [
                    await wait_for_start(pool.submit(loop_forever)),
                    pool.submit(abs, 1),
                    pool.map(abs, range(99)),
                ]
            )
            raise KeyError

    assert isinstance(await capture_exception(work()), KeyError)
    assert [type(await capture_exception(job)) for job in jobs] == [aw.Terminated] * 3


@pytest.mark.blocks
def test_a_plain_with_block_works_without_await():
    with aw.Pool(1) as pool:
        job = pool.submit(sleep_and_return, 0.05, "done")
    assert job.result(0) == "done"


async def test_terminate_ends_workers_that_are_still_starting():
    pool = aw.Pool(2)
    started = pool.start()
    await pool.terminate()
    assert isinstance(await capture_exception(started), aw.Terminated)


async def test_a_timeout_counts_from_the_jobs_own_start():
    async with aw.Pool(1, initializer=time.sleep, initargs=(1.5,)) as pool:
        pool.submit(sleep_and_return, 1.5)
        assert await pool.options(timeout=1).submit(double, 2) == 4


@pytest.mark.parametrize(
    "work",
    [loop_forever, lambda: sleep_and_return(1000), lambda: (aw.progress(0), sum(range(10**14)))],
    ids=["loop", "sleep", "C call"],
)
async def test_cancel_and_timeout_stop_a_running_job_and_spare_the_others(work):
    async with aw.Pool(1) as pool:
        cancelled = await wait_for_start(pool.submit(work))
        timed_out = pool.options(timeout=0.1).submit(work)
        bystander = pool.submit(double, 1)
        assert cancelled.cancel()
        assert isinstance(await capture_exception(cancelled), aw.Cancelled)
        error = await capture_exception(timed_out)
        assert isinstance(error, aw.JobTimeout)
        assert isinstance(error, TimeoutError)
        assert await bystander == 2


async def test_a_cancelled_job_that_has_not_started_never_runs(capsys):
    def step(label, seconds=0):
        if seconds:
            sleep_and_return(seconds)
        print(label)

    async with aw.Pool(1) as pool:
        await aw.Promise.all(pool.submit(step, "") for _ in range(200))  # Now it counts as short.
        pool.pause()
        slow, cancelled, kept = (
            pool.submit(step, "slow", 0.5),
            pool.submit(step, "cancelled"),
            pool.submit(step, "kept"),
        )
        pool.submit(step, "last")
        pool.resume()
        await wait_for_start(slow)
        cancelled.cancel()
        await kept
    assert capsys.readouterr().out.split() == ["slow", "kept", "last"]


async def test_retries_cover_errors_and_timeouts_and_then_give_up(capsys):
    async with aw.Pool(1) as pool:
        error = await capture_exception(
            pool.options(retries=2).submit(lambda: (print("raise"), raise_error()))
        )
        assert isinstance(error, ValueError)
        twice = pool.options(retries=1).options(timeout=0.5)
        assert isinstance(
            await capture_exception(twice.submit(lambda: (print("hang"), loop_forever()))), aw.JobTimeout
        )
        count_runs = functools.cache(lambda: itertools.count(1))  # Its entry lasts in the worker.
        tries = pool.options(retries=5).submit(
            lambda data: raise_error() if next(count_runs()) < 3 else len(data), bytes(2**20)
        )
        assert await tries == 2**20
    assert capsys.readouterr().out.split() == ["raise"] * 3 + ["hang"] * 2


async def test_a_newer_key_supersedes_immediately_without_costing_a_worker():
    async with aw.Pool(1) as pool:
        first = await pool.submit(get_worker_id)
        slider = pool.options(key="slider")
        older = [await wait_for_start(slider.submit(sleep_and_return, 0.2))] + [
            slider.submit(sleep_and_return, 0.2) for _ in range(20)
        ]
        newest, other = slider.submit(get_worker_id), pool.options(key="other").submit(double, 1)
        assert all(job.done() for job in older)
        assert {type(await capture_exception(job)) for job in older} == {aw.Superseded}
        assert (await newest, await other) == (first, 2)


async def test_a_superseded_job_that_does_not_end_is_killed_after_its_grace():
    async with aw.Pool(1) as pool:
        await wait_for_start(pool.options(key=1).submit(loop_forever))
        assert await pool.options(key=1).submit(double, 2) == 4


async def test_no_short_job_waits_behind_a_long_one_while_a_worker_idles():
    def work(long):
        return loop_forever() if long else "short"

    async with aw.Pool(3) as pool:
        await pool.start()
        await aw.Promise.all(pool.submit(work, False) for _ in range(3000))
        jobs = [pool.submit(work, index in (100, 101)) for index in range(1000)]
        long = [jobs.pop(101), jobs.pop(100)]
        assert await aw.Promise.all(jobs) == ["short"] * 998
        for job in long:
            (await wait_for_start(job)).cancel()


async def test_workers_are_replaced_after_max_jobs_also_in_a_map():
    async with aw.Pool(1, max_jobs_per_worker=2) as pool:
        ids = await pool.map(lambda _: get_worker_id(), range(6))
    assert [ids.count(each) for each in ids] == [2] * 6


async def test_idle_workers_end_and_come_back_on_demand():
    async with aw.Pool(1, idle_timeout=0.1) as pool:
        first = await pool.submit(get_worker_id)
        await wait_until(lambda: not pool.stats().workers)
        assert await pool.submit(get_worker_id) != first


async def test_a_dropped_pool_finishes_its_jobs_and_ends_its_workers():
    jobs = [
        aw.Pool(1).options(timeout=30).submit(sleep_and_return, 0.1, "done"),
        aw.Pool(1).map(double, range(3)),
    ]
    gc.collect()
    assert await aw.Promise.all(jobs) == ["done", [0, 2, 4]]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("workers", 0),
        ("workers", 2.5),
        ("workers", 10**6),
        ("initializer", "setup"),
        ("initargs", "abc"),
        ("max_jobs_per_worker", 0),
        ("idle_timeout", -1),
        ("packages", "numpy"),
    ],
)
def test_a_bad_pool_option_fails_immediately_by_name(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        aw.Pool(**{name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("timeout", -1),
        ("timeout", "5"),
        ("timeout", float("nan")),
        ("retries", -1),
        ("priority", "high"),
        ("key", []),
    ],
)
def test_a_bad_job_option_fails_immediately_by_name(name, value):
    with aw.Pool(1) as pool, pytest.raises((TypeError, ValueError), match=name):
        pool.options(**{name: value})


def test_bad_arguments_to_submit_and_map_fail_immediately_by_name():
    with aw.Pool(1) as pool:
        for name, call in {
            "fn": lambda: pool.submit(None),
            "iterable": lambda: pool.map(abs, 5),
            "errors": lambda: pool.stream(abs, [], errors="ignore"),
            "progress": lambda: pool.map(abs, [], progress=print),
        }.items():
            with pytest.raises((TypeError, ValueError), match=name):
                call()


@pytest.mark.timeout(180)
@pytest.mark.timeout(300)  # Windows sends each job alone, which takes milliseconds under Wine.
async def test_memory_follows_the_work_outstanding():
    async def objects_after(calls):
        for _ in range(calls // 5000):
            await aw.Promise.all(pool.options(key=number).submit(double, number) for number in range(5000))
        await asyncio.sleep(0.1)
        gc.collect()
        return len(gc.get_objects())

    async with aw.Pool(2) as pool:
        before = await objects_after(10_000)
        assert await objects_after(100_000 if IN_BROWSER else 50_000) - before < 1000
