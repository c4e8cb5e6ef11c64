import asyncio
import functools
import gc
import random

import anyworker as aw
from support import capture_exception, get_worker_id, sleep_and_return


async def test_functions_of_every_kind_run():
    class Adder:
        def __call__(self, a, b=0):
            return a + b

        def add(self, a):
            return a + 1

    async def later(a, *, fn):
        await asyncio.sleep(0.001)
        return fn(a)

    async with aw.Pool(1) as pool:
        offsets = [pool.submit((lambda n: lambda: n)(number)) for number in range(3)]
        assert await aw.Promise.all(offsets) == [0, 1, 2]
        assert await pool.submit(later, 2, fn=lambda n: n * 5) == 10
        assert await pool.submit(functools.partial(Adder(), b=2), 1) == 3
        assert await pool.submit(Adder().add, 1) == 2
        assert await pool.submit(dict, timeout=1, key=2) == {"timeout": 1, "key": 2}
        assert (await pool.submit(lambda n: lambda: n + 1, 4))() == 5


async def test_arguments_closures_and_globals_are_captured_at_submit(cell):
    main = cell("table = [1]\nscale = 1\ndef total(extra): return scale * sum(table + extra)")
    async with aw.Pool(1) as pool:
        pool.pause()
        extra, jobs = [], []
        for change in [
            str,
            lambda: extra.append(10),
            lambda: main.table.append(100),
            lambda: cell("scale = 2"),
        ]:
            change()
            jobs.append(pool.submit(main.total, extra))
        for value in 1, 1.0, True:
            jobs.append(pool.submit(lambda: repr(value)))  # noqa: B023
        pool.resume()
        assert await aw.Promise.all(jobs) == [1, 11, 111, 222, "1", "1.0", "True"]


async def test_one_job_does_not_see_what_another_did_to_its_closure():
    seen = []
    async with aw.Pool(1) as pool:
        assert [await pool.submit(lambda: (seen.append(1), len(seen))[1]) for _ in range(3)] == [1, 1, 1]


async def test_the_newest_definition_runs_and_isinstance_holds(cell):
    async with aw.Pool(1) as pool:
        for version in range(3):
            main = cell(f"""
                import dataclasses, enum
                class Colour(enum.Enum): RED = {version}
                @dataclasses.dataclass(slots=True)
                class Point:
                    x: int
                    made = 0
                    def helper(self): return {version}
                def make(old):
                    Point.made += 1
                    return Point(old.helper()), Colour.RED, isinstance(old, Point)
            """)
            main.Point.made = 50
            point, colour, was_instance = await pool.submit(main.make, main.Point(0))
            assert (point, colour, was_instance) == (main.Point(version), main.Colour.RED, True)
            assert main.Point.made == 50
        main.Point.helper = lambda self: "patched"
        assert (await pool.submit(main.make, main.Point(0)))[0].x == "patched"


async def test_a_global_is_current_by_whichever_route_a_job_reaches_it(cell):
    main = cell("""
        import dataclasses, enum
        @dataclasses.dataclass
        class Priced:
            rate: int = dataclasses.field(default_factory=lambda: RATE)
        class Made:
            def __new__(cls): return RATE
        class Meta(type):
            def __call__(cls): return RATE
        class Metered(metaclass=Meta): pass
        class Kind(enum.Enum):
            A = 1
            def rate(self): return RATE
        KIND = Kind.A
        class Model:
            def rate(self): return RATE
        routes = [lambda: Priced().rate, lambda: Made(), lambda: Metered(), lambda: KIND.rate()]
    """)
    async with aw.Pool(1) as pool:
        model = pool.share(main.Model())
        for route in [*main.routes, None]:
            for main.RATE in range(3):
                job = pool.submit(route) if route else pool.submit(lambda shared: shared.rate(), model)
                assert await job == main.RATE


async def test_identity_holds_whatever_the_worker_has_run_before(cell):
    main = cell("""
        class Node: pass
        MISSING, ROOT = object(), Node()
        def add(): pass
        TABLE = {add: "+", ROOT: "root"}
        def warm_up(): return add and ROOT and MISSING
        def look(given, default=MISSING): return TABLE[add], TABLE[ROOT], given is default is MISSING
    """)
    async with aw.Pool(1) as pool:
        assert await pool.submit(main.warm_up) is main.MISSING
        assert await pool.submit(main.look, main.MISSING) == ("+", "root", True)
        assert await pool.submit(lambda table, key: table[key], pool.share(main.TABLE), main.add) == "+"


async def test_the_standard_librarys_decorators_work_in_main(cell):
    main = cell("""
        import enum, functools, typing
        Id = typing.NewType("Id", int)
        @functools.cache
        def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
        @functools.singledispatch
        def kind(value): return "other"
        @kind.register
        def _(value: int): return "int"
        class Planet(enum.Enum):
            EARTH = 6, 1
            def __init__(self, mass, radius): self.mass = mass
        class Lazy:
            @functools.cached_property
            def value(self): return 5
        def use(): return Id(1), kind(1), kind(""), Planet.EARTH.mass, Lazy().value, fib(10)
    """)
    async with aw.Pool(1) as pool:
        assert await pool.submit(main.fib, 80) == main.fib(80)
        assert await pool.submit(main.use) == main.use()
        assert await pool.submit(main.kind, 1) == "int"


async def test_a_map_decodes_its_function_once_per_worker(capsys):
    class Table:
        def __reduce__(self):
            return print, ("decoded",)

    async with aw.Pool(1) as pool:
        await pool.map(functools.partial(lambda table, item: item, Table()), range(50), errors="return")
    assert capsys.readouterr().out == "decoded\n"


async def test_each_worker_draws_different_random_numbers():
    random.seed(1)
    draw = random.random
    async with aw.Pool(1, max_jobs_per_worker=1) as pool:
        draws = await pool.map(lambda _: (draw(), random.random()), range(3))
    assert len({number for pair in draws for number in pair}) == 6


async def test_a_shared_value_crosses_once_stands_anywhere_and_is_freed_with_its_handle(capsys):
    class Table(list):
        def __reduce__(self):
            return arrive, (list(self),)

        def __del__(self):
            if hasattr(self, "is_copy"):
                print("freed")

    def arrive(rows):
        print("arrived")
        table = Table(rows)
        table.is_copy = True
        return table

    async with aw.Pool(1) as pool:
        table = pool.share(Table(range(100_000)))
        assert await pool.submit(len, table) == 100_000
        assert await pool.submit(lambda *, deep: deep["in"][0][7], deep={"in": [table]}) == 7
        assert await pool.map(functools.partial(lambda rows, at: rows[at], table), range(500)) == [
            *range(500)
        ]
        assert await pool.submit(lambda outer: len(outer[0]), pool.share([table])) == 100_000
        last = pool.submit(lambda rows: sleep_and_return(0.1, len(rows)), table)
        del table
        assert await last == 100_000
        printed = []
        while "freed" not in printed:
            gc.collect()
            await pool.submit(gc.collect)
            printed += capsys.readouterr().out.split()
    assert printed == ["arrived", "freed"]


async def test_a_replacement_worker_gets_the_shared_value_too():
    async with aw.Pool(1, max_jobs_per_worker=1) as pool:
        blob = pool.share(bytes(2**21))
        first, second = [await pool.submit(lambda data: (get_worker_id(), len(data)), blob) for _ in range(2)]
    assert first[0] != second[0]
    assert first[1] == second[1] == 2**21


async def test_bytes_and_text_cross_whole_at_every_size():
    async with aw.Pool(1) as pool:
        for size in 0, 1, 2000, 2049, 65_536, 131_072, 5_000_000:
            data = random.randbytes(size)
            values = [data, bytearray(data), "é\0😀\ud800" * (size // 4)]
            assert await pool.submit(lambda same: same, values) == values
            assert await pool.submit(bytes, data) == data


async def test_a_pool_or_a_promise_as_an_argument_is_explained():
    async with aw.Pool(1) as pool:
        assert "make its own" in str(await capture_exception(pool.submit(str, pool)))
        assert "await it" in str(await capture_exception(pool.submit(str, aw.Promise.resolve(1))))
