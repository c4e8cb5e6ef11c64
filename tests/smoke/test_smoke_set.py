"""A little of everything that depends on the browser, with few workers to boot. It runs inside Pyodide."""

import os

import joblib
import pyodide
import pytest
from joblib_support import close_joblib_pool

import anyworker as aw
from support import capture_exception, double, get_worker_id, loop_forever

pytestmark = pytest.mark.timeout(180)  # Booting is slow on a busy machine.


async def test_a_pool_outlives_a_death_and_a_timeout_and_carries_a_large_value():
    large = os.urandom(2**16) * 2**8
    async with aw.Pool(1) as pool:
        lost = pool.submit(os._exit, 7)
        late = pool.options(timeout=0.2).submit(loop_forever)
        intact = pool.submit(lambda data: data[::-1], large).then(large[::-1].__eq__)
        assert isinstance(await capture_exception(lost), aw.WorkerLost)
        assert isinstance(await capture_exception(late), aw.JobTimeout)
        assert await intact is True
        assert await pool.map(double, range(1000)) == list(range(0, 2000, 2))


async def test_a_burst_of_results_that_outlasts_its_lease_reaches_the_right_promises():
    async with aw.Pool(1) as pool:
        for _ in range(3):
            assert await aw.Promise.all(pool.submit(abs, n) for n in range(2000)) == list(range(2000))
        assert [worker.id for worker in pool.stats().workers] == [1]


async def test_a_state_worker_answers_from_what_its_commands_did():
    class Words:
        def __init__(self):
            self.words = []

        @aw.command
        def add(self, word):
            self.words.append(word)

        @aw.query
        def joined(self):
            return " ".join(self.words)

    async with await aw.StateWorker.create(Words, max_workers=1) as words:
        await aw.Promise.all([words.add("high"), words.add("tide")])
        assert await words.joined() == "high tide"


async def test_a_job_in_indexeddb_outlasts_its_queue_and_is_then_done():
    async with aw.Queue("smoke", "indexeddb://smoke") as queue:
        await queue.add("double", b"ab", id="kept")
    async with aw.Queue("smoke", "indexeddb://smoke") as queue, aw.Worker() as worker:
        worker.register("double", lambda job: double(job.data))
        await worker.start(queue)
        assert await (await queue.get("kept")).wait() == b"abab"
        assert (await queue.counts())["completed"] == 1


@pytest.mark.without_jspi
async def test_a_blocking_call_fails_at_once_with_advice_and_the_job_goes_on():
    async with aw.Pool(1) as pool:
        job = pool.submit(double, 4)
        with pytest.raises(RuntimeError, match=r"JSPI.*Use `await`"):
            job.result()
        assert not job.done()
        assert await job == 8


@pytest.mark.blocks
def test_joblib_uses_workers_after_patch():
    """It is the last test, since `patch()` cannot be undone."""
    if pyodide.__version__.startswith("0.29"):
        assert joblib.__version__.startswith("1.4."), "test the joblib that this Pyodide ships"
    aw.patch()
    try:
        assert get_worker_id() not in joblib.Parallel(n_jobs=2)([joblib.delayed(get_worker_id)()])
    finally:
        close_joblib_pool()
