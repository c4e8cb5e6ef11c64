"""Memory-mapped and large arrays in the joblib backend."""

import tempfile

import numpy as np
import pytest
from joblib import Parallel, delayed
from joblib_support import close_joblib_pool

import anyworker as aw
from support import IN_BROWSER

pytestmark = pytest.mark.blocks

VIEWS = {
    "whole": lambda array: array,
    "row": lambda array: array[2],
    "column": lambda array: array[:, 1],
    "transposed": lambda array: array.T,
    "reversed": lambda array: array[::-1, ::-2],
    "ndarray": lambda array: np.asarray(array)[1:],
    "other dtype": lambda array: array.ravel("K").view("i2")[3::4],
    "as_strided": lambda array: np.lib.stride_tricks.as_strided(array, (3,), (24,)),
}


@pytest.fixture(autouse=True)
def joblib_pool(no_leftover_workers):
    yield
    close_joblib_pool()


def run_jobs(function, items, **options):
    return Parallel(2, "anyworker", batch_size=1, **options)(map(delayed(function), items))


def create_memmap(path, order="C"):
    array = np.memmap(path, "i8", "w+", offset=24, shape=(4, 6), order=order)
    array[:] = np.arange(24).reshape(4, 6)
    return array


def increment(array):
    array += 1
    return array


def test_a_memmap_whose_file_a_worker_cannot_open_is_a_read_only_copy(tmp_path):
    array = create_memmap(tmp_path / "array")
    if not IN_BROWSER:
        with tempfile.TemporaryFile() as file:
            array, array[:] = np.memmap(file, "i8", "w+", shape=(4, 6)), array
    assert run_jobs(np.sum, [array[1]]) == [51]
    with pytest.raises(ValueError, match="read-only"):
        run_jobs(increment, [array[1]])


@pytest.mark.cpython_only
def test_views_of_a_memmap_share_its_file_in_arguments_and_in_results(tmp_path):
    for order in "CF":
        for name, get_view in VIEWS.items():
            array = create_memmap(tmp_path / f"{name}-{order}", order)
            expected = np.array(array)
            [[result]] = run_jobs(
                lambda nested: [increment(nested["views"][0])], [{"views": [get_view(array)]}]
            )
            increment(get_view(expected))
            assert np.array_equal(array, expected), name
            increment(result)
            increment(get_view(expected))
            assert np.array_equal(array, expected), name
            assert type(result) is type(get_view(array)), name


@pytest.mark.cpython_only
def test_a_memmap_that_a_job_creates_is_returned_by_file_name(tmp_path):
    [result] = run_jobs(create_memmap, [str(tmp_path / "array")])
    result.flush()
    assert (result.filename, result.mode, result.sum()) == (str(tmp_path / "array"), "r+", 276)


@pytest.mark.cpython_only
def test_a_memmap_keeps_the_meaning_of_its_mode(tmp_path):
    create_memmap(tmp_path / "array")
    with pytest.raises(ValueError, match="read-only"):
        run_jobs(increment, [np.memmap(tmp_path / "array", "i8", "r")])
    private = increment(np.memmap(tmp_path / "array", "i8", "c", offset=24, shape=2))
    assert (run_jobs(increment, [private])[0].tolist(), private.tolist()) == ([2, 3], [1, 2])


@pytest.mark.cpython_only
def test_a_large_array_is_written_once_per_call_and_each_job_changes_only_its_copy(tmp_path):
    def count_files(array):
        return increment(array), len(list(tmp_path.iterdir()))

    grid = np.arange(600.0).reshape(20, 30)
    with Parallel(2, "anyworker", batch_size=1, max_nbytes="1K", temp_folder=str(tmp_path)) as parallel:
        for array in grid, grid, grid.T, grid[::-1, ::2]:
            increment(array)
            results = parallel([delayed(count_files)(array)] * 4)
            assert all(np.array_equal(result, array + 1) for result, _ in results)
            assert [file_count for _, file_count in results[1:]] == [1, 1, 1]
            assert not list(tmp_path.iterdir())


@pytest.mark.cpython_only
def test_jobs_share_their_writes_to_a_large_array_only_with_a_writable_mmap_mode():
    def set_flag(item):
        flags, index = item
        flags[index] = 1
        return flags.sum()

    flags = np.zeros(200)
    items = [(flags, index) for index in range(4)]
    assert max(run_jobs(set_flag, items, max_nbytes=1000, mmap_mode="r+")) > 1
    assert max(run_jobs(set_flag, items, max_nbytes=None, mmap_mode="r+")) == 1
    assert not flags.any()


@pytest.mark.cpython_only
def test_an_unusable_temporary_directory_is_an_error_only_if_the_caller_chose_it(tmp_path, monkeypatch):
    (path := tmp_path / "file").touch()
    arrays = [np.ones(200)] * 3
    with pytest.raises(aw.SerializationError, match="exists"):
        run_jobs(np.sum, arrays, max_nbytes=1000, temp_folder=str(path))
    monkeypatch.setattr(tempfile, "tempdir", str(path))
    assert run_jobs(np.sum, arrays, max_nbytes=1000) == [200] * 3
