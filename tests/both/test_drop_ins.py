"""Beyond what tests/samples/standard_pools.py compares with the standard pools."""

import asyncio
import multiprocessing
import os
import queue
import time
import weakref
from concurrent.futures.process import BrokenProcessPool

import joblib
import pytest
from joblib_support import close_joblib_pool

import anyworker as aw
from anyworker.futures import ProcessPoolExecutor
from anyworker.multiprocessing import Pool
from support import IN_BROWSER, double, get_worker_id, raise_error


@pytest.fixture(autouse=True)
def joblib_pool(no_leftover_workers):
    yield
    close_joblib_pool()


@pytest.mark.blocks
def test_a_death_fails_one_job_and_the_pool_goes_on():
    with ProcessPoolExecutor(1) as executor:
        lost, later = executor.submit(os._exit, 1), executor.submit(lambda: 2)
        assert (isinstance(lost.exception(), BrokenProcessPool), later.result()) == (True, 2)
    with Pool(1) as pool, pytest.raises(aw.WorkerLost):
        pool.map(os._exit, [1])


@pytest.mark.blocks
def test_joblib_runs_in_workers_and_stops_at_a_failure():
    with joblib.parallel_config("anyworker"):
        parallel = joblib.Parallel(n_jobs=2)
        assert parallel(map(joblib.delayed(double), range(500))) == list(range(0, 1000, 2))
        assert get_worker_id() not in parallel([joblib.delayed(get_worker_id)()])
        with pytest.raises(ValueError, match="no"):
            parallel([joblib.delayed(raise_error)()] * 9)
        assert list(joblib.Parallel(2, return_as="generator")([joblib.delayed(abs)(-1)])) == [1]


@pytest.mark.blocks
def test_joblib_sets_the_thread_limit_before_it_loads_and_runs_the_initializer():
    class ThreadLimitAtLoad:
        def __reduce__(self):
            return os.getenv, ("OMP_NUM_THREADS",)

    def set_variable(value):
        os.environ["LIMIT_AT_LOAD"] = value

    options = {"initializer": set_variable, "initargs": (ThreadLimitAtLoad(),)}
    with joblib.parallel_config("anyworker", inner_max_num_threads=37, **options):
        names = ["LIMIT_AT_LOAD", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"]
        assert joblib.Parallel(2)(map(joblib.delayed(os.getenv), names)) == ["37"] * 3


@pytest.mark.blocks
def test_joblib_times_out_and_works_afterwards():
    with joblib.parallel_config("anyworker"):
        with pytest.raises(multiprocessing.TimeoutError):
            joblib.Parallel(2, timeout=0.1)([joblib.delayed(time.sleep)(600)])
        assert joblib.Parallel(2)([joblib.delayed(double)(2)]) == [4]


@pytest.mark.blocks
def test_joblib_with_one_job_runs_in_the_caller_and_warns_of_the_unused_timeout():
    with pytest.warns(UserWarning, match="'timeout' parameter will not be used"):
        assert joblib.Parallel(1, "anyworker", timeout=1)([joblib.delayed(get_worker_id)()]) == [
            get_worker_id()
        ]


@pytest.mark.blocks
def test_a_result_of_map_is_freed_once_yielded():
    with ProcessPoolExecutor(1) as executor:
        for chunksize in 1, 3:
            for result in executor.map(set, [[1]] * 6, chunksize=chunksize):
                reference = weakref.ref(result)
                del result
                deadline = time.monotonic() + (0 if IN_BROWSER else 5)  # The callback thread may be mid-call.
                while reference() and time.monotonic() < deadline:
                    time.sleep(0.001)
                assert reference() is None


@pytest.mark.blocks
async def test_run_in_executor_and_waiting_on_a_queue_work():
    aw.patch()
    with ProcessPoolExecutor(2) as executor:
        assert await asyncio.get_running_loop().run_in_executor(executor, get_worker_id) != get_worker_id()
        finished = queue.Queue()  # As dask's local scheduler waits.
        executor.submit(double, 4).add_done_callback(finished.put)
        assert finished.get().result() == 8


@pytest.mark.browser_only
@pytest.mark.blocks
def test_after_patch_joblib_uses_workers_unasked():
    aw.patch()
    assert get_worker_id() not in joblib.Parallel(n_jobs=2)([joblib.delayed(get_worker_id)()])
