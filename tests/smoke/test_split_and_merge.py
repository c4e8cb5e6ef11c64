"""A program for the standard `multiprocessing`, inside Pyodide. It runs last: `patch()` cannot be undone."""

import asyncio
import concurrent.futures
import multiprocessing

import pytest
from example_scripts import run_script

import anyworker as aw
from support import loop_forever
from tests.samples import split_and_merge
from tests.split_and_merge_data import EXPECTED_DIGESTS, SCRIPT_PATH, compute_digests, write_input

pytestmark = pytest.mark.timeout(180)  # Booting is slow on a busy machine.


@pytest.fixture(autouse=True)
def patch_standard_pools():
    aw.patch()


async def test_the_async_entry_point_writes_the_expected_files(tmp_path):
    write_input(tmp_path / "input.txt")

    await split_and_merge.main(tmp_path / "input.txt", tmp_path / "output")

    assert compute_digests(tmp_path / "output") == EXPECTED_DIGESTS


@pytest.mark.blocks
def test_the_blocking_entry_point_writes_the_expected_files(tmp_path):
    write_input(tmp_path / "input.txt")

    run_script(SCRIPT_PATH, "input.txt", "output", cwd=tmp_path)

    assert compute_digests(tmp_path / "output") == EXPECTED_DIGESTS


@pytest.mark.without_jspi
async def test_error_callback_terminate_and_join_need_no_jspi():
    pool = multiprocessing.Pool(1)
    with pytest.raises(ValueError, match="invalid literal"):
        await split_and_merge.call_with_future(pool.apply_async, int, ("x",))
    unfinished = split_and_merge.call_with_future(pool.apply_async, loop_forever)

    pool.terminate()

    with pytest.raises(aw.Terminated):
        await unfinished
    pool.join()


@pytest.mark.without_jspi
async def test_an_executor_whose_jobs_are_done_exits_without_jspi():
    with concurrent.futures.ProcessPoolExecutor(1) as executor:
        assert await asyncio.wrap_future(executor.submit(abs, -1)) == 1
