"""Each drop-in against what it replaces."""

from functools import partial
from importlib import import_module

from benchmarks.contestants.process_pools import POOLS, our_executor, our_multiprocessing_pool
from benchmarks.jobs import increment
from benchmarks.row import OURS, WORKERS, Row, check, for_each
from benchmarks.rows.pool_cpython import round_trip, submits, tiny_map
from benchmarks.stopwatch import Stopwatch

JOBLIB_ITEMS = 5_000


def rows_for(name, replaced, ours):
    def row(work, title, unit, trial, goal):
        trials = for_each(trial, {OURS: ours, replaced: POOLS[replaced]})
        return Row(f"{name}-{work}", "cpython", f"drop-in `{replaced}`: {title}", unit, trials, goal)

    return [
        row("call", "one call", "µs", round_trip, 2),
        row("submit", "many small submits", "jobs/s", submits, 2),
        row(
            "map", "`map` in chunks of 10,000", "items/s", partial(tiny_map, count=10**6, chunksize=10**4), 1
        ),
    ]


def joblib_runs(backend):
    from joblib import Parallel, delayed

    if backend == OURS:
        import_module("anyworker.joblib")
    with Parallel(WORKERS, backend=backend) as parallel:
        while True:
            with Stopwatch() as watch:
                results = parallel(delayed(increment)(number) for number in range(JOBLIB_ITEMS))
            check(results == list(range(1, JOBLIB_ITEMS + 1)))
            yield JOBLIB_ITEMS / watch.seconds


BACKENDS = for_each(joblib_runs, {OURS: OURS, "loky": "loky"})
ROWS = [
    *rows_for("executor", "ProcessPoolExecutor", our_executor),
    *rows_for("multiprocessing", "multiprocessing.Pool", our_multiprocessing_pool),
    Row("joblib", "cpython", "joblib's `Parallel` over tiny items", "items/s", BACKENDS, 1),
]
