import itertools
import operator
import threading

import pytest

import anyworker as aw


async def test_map_and_stream_take_an_argument_from_each_iterable_until_the_shortest_ends():
    async def join_arguments(*arguments):
        return arguments

    expected = list(map(operator.mul, range(5000), range(7, 9000)))
    async with aw.Pool(1) as pool:
        assert await pool.map(operator.mul, range(5000), range(7, 9000)) == expected
        for second in range(7, 9000), itertools.count(7):
            assert [value async for value in pool.stream(operator.mul, range(5000), second)] == expected
        assert await pool.map(join_arguments, "ab", [[1], [2]], itertools.count()) == [
            ("a", [1], 0),
            ("b", [2], 1),
        ]
        assert await pool.map(pow, [], [1]) == []
        assert await pool.map(len, [(1, 2)]) == [2]
        assert await pool.map(operator.getitem, itertools.repeat(pool.share("xy")), [1, 0]) == ["y", "x"]


async def test_fn_and_iterable_may_be_keywords():
    async with aw.Pool(1) as pool:
        assert await pool.map(fn=abs, iterable=[-1]) == [1]
        assert [value async for value in pool.stream(fn=abs, iterable=[-1])] == [1]


async def test_mutable_items_are_captured_at_the_call_or_as_they_are_read():
    def refill_row():
        row = [0]
        for row[0] in range(300):
            yield row

    async with aw.Pool(1) as pool:
        rows = [[1], [2]]
        job = pool.map(operator.getitem, rows, [0, 0])
        rows[1][0] = 9
        assert await job == [1, 2]
        stream = pool.stream(operator.getitem, refill_row(), itertools.repeat(0))
        assert [value async for value in stream] == [*range(300)]


async def test_an_item_that_the_function_also_holds_stays_one_object():
    rows = [[1], [2]]

    def is_same_row(index, row):
        return rows[index] is row

    async with aw.Pool(1) as pool:
        assert await pool.map(is_same_row, range(2), rows) == [True, True]
        assert [value async for value in pool.stream(is_same_row, range(2), rows)] == [True, True]


async def test_errors_name_the_function_the_item_and_the_argument():
    async with aw.Pool(1) as pool:
        with pytest.raises(ZeroDivisionError, match=r"truediv \(item 1\)"):
            await pool.map(operator.truediv, [1, 1], [1, 0])
        with pytest.raises(aw.SerializationError, match=r"argument 2 of .*truediv \(item 0\)"):
            await pool.map(operator.truediv, [1], [threading.Lock()])
        for method in pool.map, pool.stream:
            with pytest.raises(TypeError, match=r"iterable must be .* not 5"):
                method(pow, [1], 5)
