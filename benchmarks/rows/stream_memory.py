"""The caller's memory must stay flat: a long stream is compared with one a tenth as long."""

from functools import partial

from benchmarks.jobs import increment
from benchmarks.memory import peak_bytes
from benchmarks.row import OURS, RUNTIMES, WORKERS, Row, check


async def peak_over_stream(count):
    import anyworker as aw

    total = 0
    async with aw.Pool(WORKERS) as pool:
        async for result in pool.stream(increment, range(count)):
            total += result
    check(total == count * (count + 1) // 2)
    yield peak_bytes() / 2**20


TITLE = "caller's peak memory over a `stream` of ten million items"
TRIALS = {
    OURS: partial(peak_over_stream, 10**7),
    "itself, one million items": partial(peak_over_stream, 10**6),
}
ROWS = [Row("memory", runtime, TITLE, "MB", TRIALS, 0.9, repeat=False) for runtime in RUNTIMES]
