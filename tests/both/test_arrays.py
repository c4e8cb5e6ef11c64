import pickle

import numpy as np
import pytest

import anyworker as aw


async def test_arrays_behave_alike_at_every_size_and_the_callers_stay_untouched():
    def negate(array):
        array *= -1
        return array

    async with aw.Pool(1) as pool:
        for rows in 0, 1, 50, 300, 3000:
            grid = np.arange(rows * 100, dtype=np.float64).reshape(rows, 100)
            for array in grid, grid.T, grid[:, ::3], grid.astype(np.int16):
                original = array.copy()
                result = await pool.submit(negate, array)
                assert np.array_equal(array, original)
                assert np.array_equal(result, -original)
                result += 1


async def test_each_worker_draws_different_numbers_from_numpy():
    async with aw.Pool(1, max_jobs_per_worker=1) as pool:
        assert len(set(await pool.map(lambda _: np.random.random(), range(2)))) == 2


async def test_shared_arrays_arrive_equal_and_read_only_at_any_size_layout_and_dtype():
    def inspect_arrays(nested):
        return [(array.flags.writeable, array.copy("K")) for array in nested["arrays"]]

    async with aw.Pool(1) as pool:
        for rows in 0, 1, 50, 3000:
            grid = np.arange(rows * 100).reshape(rows, 100)
            arrays = [grid, grid.T, grid[:, ::3], grid.ravel()[::2], grid[::-1], np.array(7.0)]
            arrays += [grid[:50].astype(dtype) for dtype in ("datetime64[s]", object, "U3", ">i2", "i4,f8")]
            arrays += [grid.view(np.recarray), np.ma.masked_array(grid)]
            results = await pool.submit(inspect_arrays, pool.share({"arrays": arrays}))
            for array, (is_writable, copy) in zip(arrays, results, strict=True):
                assert not is_writable
                assert (type(copy), copy.dtype) == (type(array), array.dtype) or not array.dtype.isnative
                assert np.array_equal(copy, array)
                assert array.flags.writeable


async def test_shared_buffers_arrive_read_only():
    async with aw.Pool(1) as pool:
        for size in 1, 2**21:
            buffers = pool.share([pickle.PickleBuffer(bytearray(size)), memoryview(bytearray(size))])
            assert await pool.submit(
                lambda buffers: all(memoryview(each).readonly for each in buffers), buffers
            )


async def test_the_mask_of_a_shared_array_is_read_only():
    def mask_first(values):
        values[0] = np.ma.masked

    async with aw.Pool(1) as pool:
        with pytest.raises(ValueError, match="read-only"):
            await pool.submit(mask_first, pool.share(np.ma.array([1, 2, 3])))
