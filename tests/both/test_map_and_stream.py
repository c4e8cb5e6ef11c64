import asyncio
import itertools
import os
import threading
import time
import traceback

import pytest

import anyworker as aw
from support import (
    capture_exception,
    double,
    get_worker_id,
    loop_forever,
    raise_error,
    sleep_and_return,
    wait_until,
)


def text_of(error):
    return "".join(traceback.format_exception_only(error))


async def test_map_gives_a_list_in_order_for_any_iterable():
    async def later(number):
        await asyncio.sleep(0)
        return -number

    async with aw.Pool(2) as pool:
        assert await pool.map(double, range(200_000)) == list(range(0, 400_000, 2))
        assert await pool.map(double, (text for text in "abc")) == ["aa", "bb", "cc"]
        assert await pool.map(double, [(1,), [2]]) == [(1, 1), [2, 2]]
        assert await pool.map(later, range(300)) == [-number for number in range(300)]
        assert await pool.map(double, []) == []
        assert await pool.map(len, [bytes(300_000)] * 30) == [300_000] * 30


async def test_a_failing_item_fails_the_map_promptly_by_name_and_cancels_the_rest():
    async with aw.Pool(2) as pool:
        error = await capture_exception(
            pool.map(lambda n: raise_error("bad") if n == 1 else loop_forever(), range(1000))
        )
        assert isinstance(error, ValueError)
        assert "item 1)" in text_of(error)
        await wait_until(lambda: not pool.stats().running and not pool.stats().waiting)


async def test_an_item_deep_inside_a_chunk_is_named():
    class Undecodable:
        def __reduce__(self):
            return raise_error, ()

    numbers = list(range(20_000))
    async with aw.Pool(2) as pool:
        for function, odd_one, kind in [
            (lambda n: 1 // n if n == 0 else n, 0, ZeroDivisionError),
            (lambda n: n or threading.Lock(), 0, aw.SerializationError),
            (bool, threading.Lock(), aw.SerializationError),
            (bool, Undecodable(), aw.SerializationError),
        ]:
            error = await capture_exception(pool.map(function, [*numbers[1:], odd_one, *numbers[1:]]))
            assert isinstance(error, kind)
            assert "(item 19999)" in text_of(error)


async def test_with_errors_returned_each_item_has_an_outcome_of_its_own():
    def work(number):
        return {300: raise_error, 301: lambda: os._exit(1), 302: loop_forever}.get(number, lambda: number)()

    async with aw.Pool(2) as pool:
        items = [*range(400), threading.Lock()]
        outcomes = await pool.options(timeout=1).map(work, items, errors="return")
    odd = {index: type(each) for index, each in enumerate(outcomes) if each != index}
    assert odd == {300: ValueError, 301: aw.WorkerLost, 302: aw.JobTimeout, 400: aw.SerializationError}


async def test_slow_items_after_many_quick_ones_are_spread_over_the_workers_and_run_once(capsys):
    def work(number):
        if number >= 50_000:
            print(number)
            time.sleep(0.1)
            return get_worker_id()
        return number

    async with aw.Pool(2) as pool:
        await pool.start()
        results = await pool.map(work, range(50_016))
    slow = results[50_000:]
    assert results[:50_000] == list(range(50_000))
    assert max(map(slow.count, slow)) <= 12
    assert sorted(map(int, capsys.readouterr().out.split())) == list(range(50_000, 50_016))


async def test_cancelling_a_map_stops_its_items():
    async with aw.Pool(1) as pool:
        mapped = pool.map(loop_forever, range(100))
        await wait_until(lambda: pool.stats().running)
        assert mapped.cancel()
        assert await pool.submit(double, 1) == 2


async def test_a_key_supersedes_a_whole_map():
    async with aw.Pool(1) as pool:
        older, newer = (pool.options(key="view").map(double, range(size)) for size in (10**6, 3))
        assert isinstance(await capture_exception(older), aw.Superseded)
        assert await newer == [0, 2, 4]


async def test_a_map_reports_its_progress_up_to_the_end():
    reports = []
    async with aw.Pool(1) as pool:
        await pool.map(sleep_and_return, [0.02] * 10).on_progress(reports.append)
    assert reports[-1][:2] == (10, 10)
    assert len(reports) > 2


@pytest.mark.blocks
async def test_a_stream_is_ordered_unless_told_otherwise():
    async with aw.Pool(2) as pool:
        assert [n async for n in pool.stream(double, range(50_000))] == list(range(0, 100_000, 2))
        assert list(pool.stream(double, "ab", indexed=True)) == [(0, "aa"), (1, "bb")]
        assert list(pool.stream(double, [])) == []
        pairs = [each async for each in pool.stream(double, range(9999), ordered=False, indexed=True)]
        assert sorted(pairs) == [(n, 2 * n) for n in range(9999)]
        async with pool.stream(lambda n: n or loop_forever(), range(100), ordered=False) as stream:
            assert [await anext(stream) for _ in range(99)] == list(range(1, 100))


async def test_a_stream_reads_little_ahead_and_leaving_it_cancels_the_rest():
    source = itertools.count()
    async with aw.Pool(2) as pool:
        async for number in pool.stream(lambda n: n if n < 10 else loop_forever(), source):
            await asyncio.sleep(0.02)
            if number == 9:
                break
        await wait_until(lambda: not pool.stats().running and not pool.stats().waiting)
    assert next(source) < 40


async def test_a_stream_of_large_results_holds_few_at_a_time():
    source = itertools.count()
    async with aw.Pool(2) as pool, pool.stream(lambda _: bytes(8 * 2**20), source) as stream:
        for _ in range(40):
            await anext(stream)
    assert next(source) <= 40 + 12


@pytest.mark.blocks
async def test_a_stream_yields_all_that_came_before_a_failure():
    def broken_source():
        yield from range(3000)
        raise OSError("the source broke")

    async with aw.Pool(2) as pool:
        for stream, kind in [
            (pool.stream(lambda n: raise_error() if n == 3000 else n, range(9999)), ValueError),
            (pool.stream(lambda n: next(iter(())) if n == 3000 else n, range(9999)), RuntimeError),
            (pool.stream(abs, broken_source()), OSError),
        ]:
            seen = []
            with pytest.raises(kind):
                seen += stream
            assert seen == list(range(3000))
        outcomes = list(pool.stream(lambda n: 6 // n, [1, 0, 2], errors="return"))
        assert [type(each) for each in outcomes] == [int, ZeroDivisionError, int]


@pytest.mark.parametrize(("end", "kind"), [("close", aw.Closed), ("terminate", (aw.Terminated, aw.Closed))])
async def test_a_stream_that_outlives_its_pool_fails_instead_of_ending_early(end, kind):
    pool = aw.Pool(1)
    stream = pool.stream(double, itertools.count())
    await anext(stream)
    await getattr(pool, end)()
    with pytest.raises(kind):
        list(stream)


@pytest.mark.blocks
async def test_streams_can_feed_each_other_on_one_pool():
    async with aw.Pool(1) as pool:
        assert sum(pool.stream(double, pool.stream(double, range(2000)))) == 4 * sum(range(2000))


@pytest.mark.blocks
async def test_a_stream_captures_each_item_before_it_reads_the_next():
    def refilled():
        row = [0]
        for row[0] in range(2000):
            yield row

    async with aw.Pool(1) as pool:
        assert list(pool.stream(sum, refilled())) == list(range(2000))


@pytest.mark.blocks
async def test_a_stream_weighs_what_it_reads_ahead():
    read = itertools.count()
    source = (bytes(2**20 if next(read) >= 5000 else 1) for _ in itertools.count())
    async with aw.Pool(1) as pool, pool.stream(len, source) as stream:
        assert list(itertools.islice(stream, 5001))[-1] == 2**20
    assert next(read) < 5100


async def test_two_tasks_can_share_a_stream():
    async def take(stream):
        return [each async for each in stream]

    async with aw.Pool(1) as pool:
        stream = pool.stream(double, range(3000))
        first, second = await asyncio.gather(take(stream), take(stream))
    assert sorted(first + second) == list(range(0, 6000, 2))
