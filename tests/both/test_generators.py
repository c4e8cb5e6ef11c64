import asyncio
import contextvars
import gc
import itertools
import os
import threading
import time

import pytest

import anyworker as aw
from anyworker.worker.protocol import MAX_UNREAD_BYTES, MAX_UNREAD_VALUES
from support import double, loop_forever, wait_until


def count_up(stop, *, start=0):
    yield from range(start, stop)


async def count_up_async(stop, *, start=0):
    for number in range(start, stop):
        yield number


def yield_and_block(*values):
    yield from values
    loop_forever()


def print_and_yield_forever(value):
    while True:
        print("x", end="")
        yield value


async def collect_values(stream):
    return [value async for value in stream]


async def collect_until_error(stream, error_type, match=None):
    values = []
    with pytest.raises(error_type, match=match):  # noqa: PT012
        async for value in stream:
            values.append(value)
    return values


async def test_plain_and_async_generators_deliver_every_value_in_order():
    stop = 3 * MAX_UNREAD_VALUES
    async with aw.Pool(1) as pool:
        for function in count_up, count_up_async:
            assert await collect_values(pool.submit_generator(function, stop, start=5)) == [*range(5, stop)]
            assert await collect_values(pool.submit_generator(function, 0)) == []
        assert await collect_values(pool.submit_generator(lambda: iter([None, 1]))) == [None, 1]


async def test_a_value_is_captured_when_it_is_yielded():
    def grow_list():
        row = []
        for number in range(3):
            row.append(number)
            yield row

    async with aw.Pool(1) as pool:
        assert await collect_values(pool.submit_generator(grow_list)) == [[0], [0, 1], [0, 1, 2]]


async def test_values_arrive_while_the_job_computes_and_closing_the_stream_stops_it():
    async with aw.Pool(1) as pool:
        async with pool.submit_generator(yield_and_block, 1, 2) as stream:
            assert [await anext(stream), await anext(stream)] == [1, 2]
        assert await pool.submit(double, 2) == 4
        assert await collect_values(stream) == []


async def test_dropping_the_stream_stops_the_job():
    async with aw.Pool(1) as pool:
        async for _ in pool.submit_generator(yield_and_block, 1):
            break
        gc.collect()
        assert await pool.submit(double, 2) == 4


@pytest.mark.parametrize(("size", "limit"), [(1, MAX_UNREAD_VALUES), (MAX_UNREAD_BYTES // 4, 4)])
async def test_a_job_pauses_when_the_buffer_is_full_and_resumes_when_it_is_read(capsys, size, limit):
    printed = []

    def count_yields():
        printed.append(capsys.readouterr().out)
        return len("".join(printed))

    async with aw.Pool(1) as pool:
        await pool.start()  # A boot can take longer than the timeout of `wait_until`.
        stream = pool.submit_generator(print_and_yield_forever, bytes(size))
        await wait_until(lambda: count_yields() >= limit // 2)
        await asyncio.sleep(0.2)
        assert count_yields() <= limit
        for _ in range(2 * limit):
            assert len(await anext(stream)) == size


async def test_a_shared_value_may_be_freed_while_a_job_is_paused():
    async with aw.Pool(1) as pool:
        table = pool.share([1])
        await pool.submit(len, table)
        stream = pool.submit_generator(count_up, 3 * MAX_UNREAD_VALUES)
        await anext(stream)
        del table
        gc.collect()
        assert len(await collect_values(stream)) == 3 * MAX_UNREAD_VALUES - 1
        assert await pool.submit(double, 2) == 4


async def test_an_async_generator_stays_in_one_task_and_context_across_pauses():
    async def check_task():
        variable, task = contextvars.ContextVar("variable"), asyncio.current_task()
        variable.set(True)
        for _ in range(2 * MAX_UNREAD_VALUES):
            yield variable.get() and asyncio.current_task() is task

    async with aw.Pool(1) as pool:
        assert set(await collect_values(pool.submit_generator(check_task))) == {True}


async def test_output_precedes_the_next_value(capsys):
    def print_numbers():
        for number in range(50):
            print(number, end=" ")
            yield number

    printed = ""
    async with aw.Pool(1) as pool:
        async for number in pool.submit_generator(print_numbers):
            printed += capsys.readouterr().out
            assert str(number) in printed.split()


async def test_an_error_arrives_after_the_values_and_is_not_retried():
    def fail():
        yield 1
        raise ValueError("failed")

    async def fail_async():
        yield 1
        raise ValueError("failed")

    async with aw.Pool(1) as pool:
        for function in fail, fail_async:
            stream = pool.options(retries=2).submit_generator(function)
            await pool.join()
            assert await collect_until_error(stream, ValueError, "failed") == [1]


async def test_a_failure_before_the_first_value_is_retried():
    def fail_once():
        if not vars(itertools).setdefault("has_failed", False):
            itertools.has_failed = True
            raise ValueError
        yield 1

    async with aw.Pool(1) as pool:
        assert await collect_values(pool.options(retries=1).submit_generator(fail_once)) == [1]


async def test_a_workers_death_arrives_after_the_values():
    def print_and_exit():
        for number in range(20):
            print(number)
            yield number
        os._exit(1)

    async with aw.Pool(1) as pool:
        stream = pool.options(retries=1).submit_generator(print_and_exit)
        assert await collect_until_error(stream, aw.WorkerLost) == [*range(20)]


async def test_a_value_that_cannot_be_sent_ends_the_stream_and_closes_the_generator(capsys):
    def yield_lock():
        try:
            yield 1
            yield threading.Lock()
        finally:
            print("closed")

    async with aw.Pool(1) as pool:
        stream = pool.submit_generator(yield_lock)
        assert await collect_until_error(stream, aw.SerializationError, "yield_lock.*lock") == [1]
    assert capsys.readouterr().out == "closed\n"


async def test_a_timeout_stops_a_paused_job():
    async with aw.Pool(1) as pool:
        stream = pool.options(timeout=0.5).submit_generator(itertools.count)
        await pool.join()
        values = await collect_until_error(stream, aw.JobTimeout)
    assert values
    assert values == [*range(len(values))]


async def test_closing_the_pool_stops_unfinished_generators_and_keeps_finished_ones():
    async with aw.Pool(1) as pool:
        finished = pool.submit_generator(count_up, 3)
        running = pool.submit_generator(yield_and_block, 1)
        waiting = pool.submit_generator(count_up, 3)
        job = pool.submit(double, 2)
        await anext(running)
    assert await job == 4
    assert await collect_values(finished) == [0, 1, 2]
    assert await collect_until_error(running, aw.Closed) == []
    assert await collect_until_error(waiting, aw.Closed) == []
    with pytest.raises(aw.Closed):
        pool.submit_generator(count_up, 3)


async def test_a_newer_job_with_the_key_discards_the_unread_values():
    async with aw.Pool(1) as pool:
        older = pool.options(key="rows").submit_generator(yield_and_block, 1, 2)
        await anext(older)
        pool.options(key="rows").submit_generator(count_up, 2).close()
        assert await collect_until_error(older, aw.Superseded) == []


async def test_a_cancelled_read_loses_no_value():
    def sleep_and_yield():
        time.sleep(0.2)
        yield 1

    async with aw.Pool(1) as pool:
        stream = pool.submit_generator(sleep_and_yield)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(stream), 0.001)
        assert await collect_values(stream) == [1]


async def test_the_wrong_method_gives_an_error_that_names_the_right_one():
    async with aw.Pool(1) as pool:
        for function in count_up, count_up_async:
            with pytest.raises(aw.SerializationError, match="submit_generator"):
                await pool.submit(function, 3)
        await collect_until_error(pool.submit_generator(double, 3), TypeError, r"returned int.*use submit\.")


@pytest.mark.parametrize("is_generator", [True, False])
async def test_other_tasks_run_while_values_are_always_ready(is_generator):
    async with aw.Pool(1) as pool:
        stream = pool.submit_generator(count_up, 10**6) if is_generator else pool.stream(abs, range(10**6))
        async with stream:
            async for number in stream:
                if number == 2000:
                    break
            await asyncio.sleep(0.2)  # The buffer fills.
            other_task = asyncio.ensure_future(asyncio.sleep(0))
            async for number in stream:
                time.sleep(0.001)
                assert number < 2200
                if other_task.done():
                    break


async def test_a_superseded_job_that_is_paused_keeps_its_worker():
    async with aw.Pool(1) as pool:
        keyed = pool.options(key="slider")
        older = keyed.submit_generator(count_up, MAX_UNREAD_VALUES + 10)
        await anext(older)
        worker_id = pool.stats().workers[0].id
        assert await collect_values(keyed.submit_generator(count_up, 2)) == [0, 1]
        assert pool.stats().workers[0].id == worker_id
