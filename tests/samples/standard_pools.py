"""A program for the standard pools. What it prints must not change when its two imports of them do."""

import asyncio
import concurrent.futures as futures
import itertools
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import Pool

OFFSET = None
calls = []


@dataclass
class Point:
    x: int


def set_offset(value):
    global OFFSET
    OFFSET = value


def shift(number, by=0):
    return Point(number + by + OFFSET)


def invert(number):
    return 6 // number


def nap(seconds, value=None):
    time.sleep(seconds)
    return value


def count_calls(_):
    calls.append(1)
    return len(calls)


def broken_input():
    yield from (1, 2)
    raise KeyError("input")


def show(label, call, *arguments, **options):
    try:
        print(label, repr(call(*arguments, **options)))
    except Exception as error:
        print(label, type(error).__module__, type(error).__name__)


def use_executor():
    with ProcessPoolExecutor(2, initializer=set_offset, initargs=(10,)) as executor:
        future = executor.submit(shift, 1, by=2)
        print(
            isinstance(future, futures.Future),
            future.result() == Point(13),
            future.cancel(),
            future.running(),
        )
        show("raises", executor.submit(invert, 0).result)
        show("exception", lambda: type(executor.submit(invert, 0).exception()))
        show("no function", executor.submit(5).result)
        for size in 1, 3:
            show("map", lambda size=size: list(executor.map(shift, range(7), range(1, 9), chunksize=size)))
            show("map fails", list, executor.map(invert, [1, 0, 2], chunksize=size))
        show("chunksize", executor.map, invert, [], chunksize=0)
        failing, slow = executor.submit(invert, 0), executor.submit(nap, 1.5, "slow")
        done, pending = futures.wait([slow, failing], return_when=futures.FIRST_EXCEPTION)
        print(done == {failing}, pending == {slow})
        show("timeout", slow.result, 0.01)
        show("map timeout", list, executor.map(nap, [0.3], timeout=0.01))
        show(
            "completed",
            lambda: (
                {each.result() for each in futures.as_completed([slow, executor.submit(abs, -1)])}
                == {"slow", 1}
            ),
        )
        called = []
        executor.submit(nap, 0.1, "called").add_done_callback(lambda each: called.append(each.result()))
    print(called)
    show("closed", executor.submit, abs, 1)
    show("workers", ProcessPoolExecutor, 0)


def cancel_futures():
    executor = ProcessPoolExecutor(1)
    executor.submit(abs, 1).result()
    first, *_, cancelled, last = [executor.submit(nap, 0.3, number) for number in range(9)]
    while not first.running():
        time.sleep(0.01)
    print(first.cancel(), cancelled.cancel(), cancelled.cancelled(), cancelled.done(), last.running())
    show("cancelled", cancelled.result)
    executor.shutdown(cancel_futures=True)
    print(first.result(0), last.cancelled())
    with ProcessPoolExecutor(1, initializer=invert, initargs=(0,)) as executor:
        print(isinstance(executor.submit(abs, 1).exception(), futures.process.BrokenProcessPool))


def use_pool():
    with Pool(2, set_offset, [100]) as pool:
        show("apply", pool.apply, shift, (1,), {"by": 2})
        show("map", pool.map, shift, iter(range(9)))
        show("empty", pool.map, shift, [])
        show("starmap", pool.starmap, shift, [(1, 2), [3]], 1)
        show("map fails", pool.map, invert, [3, 0, 1])
        for size in 1, 2:
            show("imap", list, pool.imap(shift, range(5), size))
            show("unordered", sum, pool.imap_unordered(abs, range(3000), size))
        for results in pool.imap(invert, [1, 0, 2]), pool.imap(invert, broken_input()):
            for _ in range(4):
                show("next", next, results)
        show("next timeout", pool.imap(nap, [0.2]).next, 0.01)
        heard = []
        slow = pool.apply_async(nap, (0.6, "slow"), callback=heard.append)
        show("not ready", slow.successful)
        show("timeout", slow.get, 0.01)
        print(slow.wait(), slow.ready(), slow.successful(), heard)
        for result in (
            pool.map_async(invert, [1, 2], callback=heard.append),
            pool.starmap_async(
                invert, [[0]], error_callback=lambda error: heard.append(type(error).__name__)
            ),
        ):
            result.wait()
            print(result.successful())
        print(sorted(map(str, heard)))
        show("join first", pool.join)
        show("endless", list, itertools.islice(pool.imap(abs, itertools.count()), 3))
    show("terminated", pool.map, abs, [1])


def close_pool():
    pool, heard = Pool(1, maxtasksperchild=2), []
    show("replaced", pool.map, count_calls, range(3), 1)
    results = pool.imap(abs, (number for number in range(-4, 0)), 4)
    pool.apply_async(abs, [-5], callback=heard.append)
    pool.close()
    show("closed", pool.apply, abs, [1])
    pool.join()
    print(list(results), heard)


async def use_loop():
    with ProcessPoolExecutor(1, initializer=set_offset, initargs=(5,)) as executor:
        print(await asyncio.wrap_future(executor.submit(shift, 1)))


if __name__ == "__main__":
    use_executor()
    cancel_futures()
    use_pool()
    close_pool()
    asyncio.run(use_loop())
