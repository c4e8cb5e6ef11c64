"""The example on warm workers, against a plain loop that uses no pool at all."""

from benchmarks.row import OURS, RUNTIMES, WORKERS, Row, check
from benchmarks.stopwatch import Stopwatch


def analyse_serially(sources):
    from examples.source_report import analyse

    results = map(analyse, sources.files.items())
    return [function for result in results if not isinstance(result, str) for function in result]


async def measure_one_core():
    from examples.source_report import read_standard_library

    sources, expected = read_standard_library(), None
    while True:
        with Stopwatch() as watch:
            functions = analyse_serially(sources)
        expected = expected or functions
        check(functions and functions == expected)
        yield watch.seconds


async def measure_pool():
    import anyworker as aw
    from examples.source_report import build_report, read_standard_library

    sources = read_standard_library()
    expected = analyse_serially(sources)
    async with aw.Pool(WORKERS) as pool:
        while True:
            report = await build_report(pool, sources, progress=False)
            check(expected and report.functions == expected)
            yield report.seconds


TRIALS = {OURS: measure_pool, "one core": measure_one_core}
ROWS = [Row("example", runtime, "the example, on warm workers", "s", TRIALS, 1.7) for runtime in RUNTIMES]
