import concurrent.futures
import multiprocessing
import multiprocessing.pool
import os

import dask
import pytest

import anyworker as aw
from anyworker.futures import ProcessPoolExecutor
from anyworker.multiprocessing import Pool
from tests.standard_program import WITH_OUR_IMPORTS, standard_output


def test_a_program_prints_the_same_with_only_its_imports_changed(program):
    assert WITH_OUR_IMPORTS.count("from anyworker") == 2
    assert program(WITH_OUR_IMPORTS).output() == standard_output()


def describe_error(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except Exception as error:
        return type(error), str(error)
    pytest.fail(f"{function} accepted {arguments} and {options}")


@pytest.mark.parametrize("value", [0, -1, 1.5, "2"])
@pytest.mark.parametrize(
    ("actual", "expected", "option"),
    [
        *[
            (ProcessPoolExecutor, concurrent.futures.ProcessPoolExecutor, option)
            for option in ("max_workers", "max_tasks_per_child", "initializer")
        ],
        *[
            (Pool, multiprocessing.Pool, option)
            for option in ("processes", "maxtasksperchild", "initializer")
        ],
    ],
)
def test_an_invalid_option_raises_the_standard_error(actual, expected, option, value):
    assert describe_error(actual, **{option: value}) == describe_error(expected, **{option: value})


def test_an_invalid_call_of_the_executor_raises_the_standard_error():
    def describe_errors(executor):
        with executor:
            errors = [describe_error(executor.map, abs, [1], chunksize=size) for size in (0, -1, "2", None)]
            errors += describe_error(executor.submit(5).result), describe_error(list, executor.map(5, [1]))
        return [*errors, describe_error(executor.submit, abs, 1), describe_error(executor.map, abs, [1])]

    standard = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    assert describe_errors(ProcessPoolExecutor(1)) == describe_errors(standard)


def test_an_invalid_call_of_the_pool_raises_the_standard_error():
    def describe_errors(pool):
        with pool:
            errors = [describe_error(pool.apply, 5), describe_error(pool.map, 5, [1])]
            errors += describe_error(pool.map, abs, 5), describe_error(pool.join)
            for imap in pool.imap, pool.imap_unordered:
                errors += [describe_error(imap, abs, [1], size) for size in (0, -1, "2", None)]
                results = imap(5, [1, 2])
                errors += describe_error(next, results), describe_error(next, results)
        return [*errors, describe_error(pool.map, abs, [1])]

    assert describe_errors(Pool(1)) == describe_errors(multiprocessing.pool.ThreadPool(1))


def test_a_context_is_honoured_or_refused_by_name():
    with pytest.raises(ValueError, match="mp_context cannot be 'fork'"):
        ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork"))
    with Pool(1, context=multiprocessing.get_context("spawn")) as pool, multiprocessing.Manager() as manager:
        shared = manager.list()
        pool.apply(lambda proxy: proxy.append(1), [shared])
        assert list(shared) == [1]


def test_patch_changes_nothing_on_cpython():
    aw.patch()
    assert multiprocessing.Pool is not Pool


def test_dasks_local_scheduler_uses_the_workers():
    total = dask.delayed(sum)([dask.delayed(abs)(-number) for number in range(5)])
    with ProcessPoolExecutor(2) as executor:
        computed, process = dask.compute(total, dask.delayed(os.getpid)(), scheduler=executor)
    assert (computed, process != os.getpid()) == (10, True)
