"""Prefetched jobs run at most once: by atomic claims on an isolated page, and by caution on a plain one."""

import pytest
from caller import Caller

from tools.static_server import ISOLATION_HEADERS, static_server

# Runs are reported on a channel of their own, so that the count does not depend on the pool.
HELPERS = """
    import asyncio, time
    from pyodide.ffi import create_proxy

    runs = []
    channel = js.BroadcastChannel.new("runs")
    channel.onmessage = create_proxy(lambda event: runs.append(event.data))

    def block(seconds):
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            pass

    def record_run(name, seconds=0):
        if name:
            __import__("js").BroadcastChannel.new("runs").postMessage(name)
        block(seconds)
        return name

    async def wait_for_run(name):
        while name not in runs:
            await asyncio.sleep(0.005)

    async def create_paused_pool(**options):
        pool = aw.Pool(1, **options)
        for _ in range(50):  # Only a function that is measured as short is prefetched.
            await pool.submit(record_run, None)
        runs.clear()
        await pool.pause()
        return pool

    def count_sent_jobs(pool):
        return sum(len(worker.jobs) for worker in pool._engine.supervisor.workers.values())

    async def collect_outcomes_and_runs(pool, jobs):
        outcomes = [each.value or type(each.error).__name__ for each in await aw.Promise.all_settled(jobs)]
        await pool.submit(record_run, "end")
        await wait_for_run("end")
        await pool.close()
        return outcomes, runs[:-1]
"""


@pytest.fixture(scope="module")
def plain(caller):
    caller.run(HELPERS)
    return caller


@pytest.fixture(scope="module")
def isolated(browser, served):
    with static_server(served, ISOLATION_HEADERS) as url, browser.new_context() as context:
        caller = Caller(context.new_page(), url)
        caller.run(HELPERS)
        yield caller


def test_isolated_page_returns_each_result_of_many_tiny_jobs(isolated):
    assert isolated.run("""
        async with aw.Pool(1) as pool:
            jobs = [pool.submit(abs, -number) for number in range(3000)]
            results = await aw.Promise.all(jobs)
        results
    """) == list(range(3000))


def test_isolated_page_never_starts_a_prefetched_job_after_its_cancellation(isolated):
    assert isolated.run("""
        def disable_returns():  # Otherwise the worker would return the rest of its batch unasked.
            sys.modules["anyworker.worker.runner"].MAX_BATCH_OVERRUN_SECONDS = 1e9

        pool = await create_paused_pool(initializer=disable_returns)
        jobs = [pool.submit(record_run, "long", 0.6), *(pool.submit(record_run, name) for name in "abc")]
        pool.resume()
        block(0.1)
        assert count_sent_jobs(pool) == 4
        assert jobs[2].cancel()
        block(0.7)
        await collect_outcomes_and_runs(pool, jobs)
    """) == (["long", "a", "Cancelled", "c"], ["long", "a", "c"])


def test_isolated_page_runs_the_jobs_behind_a_killed_job_once(isolated):
    assert isolated.run("""
        pool = await create_paused_pool()
        jobs = [pool.submit(record_run, "long", 60), *(pool.submit(record_run, name) for name in "ab")]
        pool.resume()
        assert count_sent_jobs(pool) == 3
        await wait_for_run("long")
        jobs[0].cancel()
        await collect_outcomes_and_runs(pool, jobs)
    """) == (["Cancelled", "a", "b"], ["long", "a", "b"])


@pytest.mark.parametrize("boundary", [2**31, 2**32, 2**33])
def test_claims_and_revocations_hold_across_32_bit_boundaries(isolated, boundary):
    assert isolated.run(f"""
        from anyworker.backends.browser.claims import ClaimCell

        cell, base = ClaimCell(), {boundary}
        cell.revoke(base - 3)
        (
            [cell.claim(base - 3), cell.claim(base - 2)],
            cell.revoke(base + 2) - base,
            [cell.claim(base - 1), cell.claim(base + 1), cell.claim(base + 5)],
            cell.revoke(base + 9) - base,
        )
    """) == ([True, True], -1, [False, False, True], 6)


def test_plain_page_moves_the_jobs_that_a_worker_returns(plain):
    assert plain.run("""
        pool = await create_paused_pool()
        jobs = [pool.submit(record_run, "long", 0.3), *(pool.submit(record_run, name) for name in "abc")]
        pool.resume()
        assert count_sent_jobs(pool) == 4
        jobs[2].cancel()
        await collect_outcomes_and_runs(pool, jobs)
    """) == (["long", "a", "Cancelled", "c"], ["long", "a", "c"])


def test_plain_page_fails_prefetched_jobs_after_a_kill_and_does_not_run_them_again(plain):
    assert plain.run("""
        pool = await create_paused_pool()
        jobs = [pool.submit(record_run, "long", 60), *(pool.submit(record_run, name) for name in "ab")]
        pool.resume()
        await wait_for_run("long")
        jobs[0].cancel()
        await collect_outcomes_and_runs(pool, jobs)
    """) == (["Cancelled", "WorkerLost", "WorkerLost"], ["long"])


@pytest.mark.parametrize("option", ["timeout=60", "key=1"])
def test_plain_page_never_batches_a_job_with_a_timeout_or_a_key(plain, option):
    assert plain.run(f"""
        pool = await create_paused_pool()
        jobs = [pool.submit(record_run, "a"), pool.options({option}).submit(record_run, "b")]
        pool.resume()
        count_sent_jobs(pool), await collect_outcomes_and_runs(pool, jobs)
    """) == (1, (["a", "b"], ["a", "b"]))


def test_a_result_sent_while_the_page_is_blocked_is_not_a_timeout(plain):
    assert plain.run("""
        pool = await create_paused_pool()
        job = pool.options(timeout=0.5).submit(record_run, "a", 0.2)
        pool.resume()
        await wait_for_run("a")
        await asyncio.sleep(0.02)
        block(0.8)
        await collect_outcomes_and_runs(pool, [job])
    """) == (["a"], ["a"])
