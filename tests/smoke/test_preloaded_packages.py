"""A snapshot with compiled packages in it restores in every engine. It runs inside Pyodide."""

import asyncio
import sys

import pyodide
import pytest

import anyworker as aw

pytestmark = pytest.mark.timeout(180)


def use_numpy():
    was_preloaded = "numpy.random" in sys.modules
    import numpy as np
    import numpy.random

    return was_preloaded, float(np.linalg.inv(np.diag([2.0, 4.0])).trace()), np.random.random()


def use_another_library():
    was_preloaded = "numpy.fft" in sys.modules
    import numpy.fft

    return was_preloaded, numpy.fft.fft([1, 2]).tolist()


@pytest.mark.skipif(pyodide.__version__.startswith("0.29"), reason="PyPI has no numpy for Pyodide 0.29")
async def test_new_workers_start_with_numpy_imported_and_its_generator_reseeded():
    async with aw.Pool(1, max_jobs_per_worker=1) as pool:
        while not (first := await pool.submit(use_numpy))[0]:
            await asyncio.sleep(5)  # A background worker builds the snapshot.
        second = await pool.submit(use_numpy)
        assert first[:2] == second[:2] == (True, 0.75)
        assert first[2] != second[2]
        assert await pool.submit(use_another_library) == (False, [3, -1])
