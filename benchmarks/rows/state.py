"""StateWorker against an object in one other process or worker, and against itself as it grows."""

from functools import partial

from benchmarks.contestants.page_pools import anyworker_pool
from benchmarks.contestants.stateful import HOLDERS, create_table
from benchmarks.jobs import Table, increment
from benchmarks.memory import peak_bytes
from benchmarks.row import OURS, RUNTIMES, Row, check, for_each
from benchmarks.stopwatch import Stopwatch

CALLS = 1_000
STEP = 1_000
CHECKPOINTS = 2


async def queries(name, arguments, open_holder):
    expected = list(map(getattr(Table(), name), arguments))
    async with open_holder() as ask:
        while True:
            with Stopwatch() as watch:
                answers = await ask(name, arguments)
            check(answers == expected)
            yield len(arguments) / watch.seconds


async def time_calls(call):
    with Stopwatch() as watch:
        answers = [await call(number) for number in range(1, CALLS + 1)]
    check(answers[-1] - answers[0] == CALLS - 1)
    return watch.seconds / CALLS * 1e6


async def one_query():
    async with await create_table() as table:
        while True:
            yield await time_calls(table.offset)


async def one_pool_call():
    async with anyworker_pool() as pool:
        while True:
            yield await time_calls(partial(pool.submit, increment))


async def command_and_query(size):
    """Timed from one checkpoint to a later one, so that each command bears its true share of them."""
    async with await create_table(size) as table:
        total = 0
        with Stopwatch() as watch:
            bases = set()
            while len(bases) <= CHECKPOINTS or total < 20 * STEP:
                for _ in range(STEP):
                    table.add(1)
                    total += 1
                    check(await table.offset(0) == total)
                bases.add((stats := table.stats()).version - stats.log_length)
        yield watch.seconds / total * 1e6


async def run_commands(table, count):
    for _ in range(count // STEP):
        await [table.add(1) for _ in range(STEP)][-1]


async def memory_after(count):
    async with await create_table() as table:
        await run_commands(table, count)
        check(await table.offset(0) == count)
    yield peak_bytes() / 2**20


async def replacement_after(count):
    async with await create_table(workers=1) as table:
        await run_commands(table, count)
        while True:
            with Stopwatch() as watch:
                await table.die().catch(bool)
                total = await table.offset(0)
            check(total == count)
            yield watch.seconds * 1e3


def against_itself(trial, large, small, label):
    return {OURS: partial(trial, large), f"itself, {label}": partial(trial, small)}


def rows(runtime):
    heavy = for_each(partial(queries, "crunch", [300_000] * 40), HOLDERS[runtime])
    tiny = for_each(partial(queries, "offset", range(5_000)), HOLDERS[runtime])
    single = {OURS: one_query, "a pool call": one_pool_call}
    replay = against_itself(command_and_query, 200 * 10**6, 1000, "1 kB")
    memory = against_itself(memory_after, 100_000, 10_000, "10,000")
    replacement = against_itself(replacement_after, 100_000, 10_000, "10,000")
    row = partial(Row, runtime=runtime)
    return [
        row("heavy-queries", title="CPU-bound queries", unit="queries/s", trials=heavy, goal=1.7),
        row("tiny-queries", title="many tiny queries", unit="queries/s", trials=tiny, goal=4),
        row("query", title="one tiny query", unit="µs", trials=single, goal=0.77),
        row(
            "replay",
            title="a replayed command and a query, 200 MB",
            unit="µs",
            trials=replay,
            goal=0.5,
            repeat=False,
        ),
        row(
            "state-memory",
            title="caller's memory after 100,000 commands",
            unit="MB",
            trials=memory,
            goal=0.9,
            repeat=False,
        ),
        row(
            "replacement",
            title="a new worker after 100,000 commands",
            unit="ms",
            trials=replacement,
            goal=0.8,
        ),
    ]


ROWS = [row for runtime in RUNTIMES for row in rows(runtime)]
