import asyncio

import numpy as np
import pytest

import anyworker as aw
from anyworker.backends.process import memory
from support import wait_until


def scribble(array):
    array += 1
    return array


@pytest.mark.parametrize("order", "CF")
def test_a_job_may_write_to_an_array_of_any_size_and_the_callers_stays(order):
    with aw.Pool(1) as pool:
        for rows in 0, 1, 2**12 - 1, 2**12, 2**15, 2**21:
            array = np.arange(rows * 4.0).reshape(rows, 4, order=order)
            before = array.copy()
            result = pool.submit(scribble, array).result()
            assert np.array_equal(array, before)
            assert np.array_equal(scribble(result), before + 2)


def test_a_large_result_arrives_in_shared_memory_with_or_without_memfd(program):
    lines = program("""
        import numpy as np

        def forget_memfd():
            vars(os).pop("memfd_create", None)

        for initializer in None, forget_memfd:
            with aw.Pool(1, initializer=initializer) as pool, open("/proc/self/maps") as maps:
                result = pool.submit(np.ones, 2**18).result()
                print(result.all(), sum("/memfd:anyworker" in line or "/dev/shm/#" in line for line in maps))
    """).output()
    assert lines == ["True 1"] * 2


def test_a_retry_gets_the_argument_as_it_was_submitted():
    def fail(array):
        raise ValueError(scribble(array).max())

    with aw.Pool(1) as pool, pytest.raises(ValueError, match=r"^1\.0$"):
        pool.options(retries=2).submit(fail, np.zeros(2**19)).result()


def test_large_values_travel_when_shared_memory_is_tiny(program):
    lines = program(
        """
        import resource
        import numpy as np

        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))  # It binds shared memory, in workers too.
        array = np.zeros(2**21)
        with aw.Pool(1) as pool:
            result = pool.submit(array.__iadd__, 1).result()
        result += 1
        print(array.max(), result.min())
    """,
        PYTHONDONTWRITEBYTECODE="1",
    ).output()
    assert lines == ["0.0 2.0"]


def test_hundreds_of_large_values_can_be_held_with_few_descriptors(program):
    lines = program("""
        import resource
        import numpy as np

        resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
        with aw.Pool(2) as pool:
            pool.pause()
            jobs = [pool.submit(np.repeat, np.full(2**14, number), 8) for number in range(300)]
        print(all((job.result() == number).all() for number, job in enumerate(jobs)))
    """).output()
    assert lines == ["True"]


def test_a_block_is_filled_again_only_when_nobody_sees_it_and_is_not_kept_for_long():
    def keep(array):
        vars(np).setdefault("kept", []).append(array[-3:])
        return array

    def block_of(array):
        start = array.ctypes.data
        with open("/proc/self/maps") as maps:
            ranges = [(line.split()[0].split("-"), line.split()[4]) for line in maps]
        return next(inode for (low, high), inode in ranges if int(low, 16) <= start < int(high, 16))

    with aw.Pool(1) as pool:
        held = [pool.submit(keep, np.full(2**18 + number, number)).result() for number in range(8)]
        blocks = {block_of(pool.submit(np.negative, np.ones(2**18 - size)).result()) for size in range(30)}
        assert [(len(each), *set(each)) for each in held] == [(2**18 + number, number) for number in range(8)]
        assert pool.submit(lambda: [each.sum() for each in np.kept]).result() == [*range(0, 24, 3)]
    assert len(blocks) < 10
    asyncio.run(wait_until(lambda: not memory._spares._blocks))
