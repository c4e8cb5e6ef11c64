"""Functions that are copied by value. Of the peers, only loky takes them unchanged."""

import sys
from functools import partial

from benchmarks.contestants.process_pools import POOLS
from benchmarks.row import OURS, Row, check, for_each
from benchmarks.rows.pool_cpython import SUBMITS, round_trip, submits, tiny_map
from benchmarks.stopwatch import Stopwatch

ITEMS = 200_000
SCRIPT_SUBMITS = 2_000
SCRIPT = """
from dataclasses import dataclass

PRICES = {"tea": 450, "teapot": 2400, "cup": 700, "saucer": 300, "spoon": 150}

@dataclass
class Order:
    item: str
    count: int

def compute_total(order: Order) -> int:
    return PRICES[order.item] * order.count
"""


def adder(step):
    return lambda number: number + step


def submit_script_function(open_pool):
    main = sys.modules["__main__"]
    exec(SCRIPT, vars(main))
    with open_pool() as pool:
        while True:
            with Stopwatch() as watch:
                pending = [
                    pool.submit(main.compute_total, main.Order("cup", n)) for n in range(SCRIPT_SUBMITS)
                ]
                results = [pool.result(job) for job in pending]
            check(results == [700 * count for count in range(SCRIPT_SUBMITS)])
            yield SCRIPT_SUBMITS / watch.seconds


def submit_new_closures(open_pool):
    with open_pool() as pool:
        while True:
            with Stopwatch() as watch:
                pending = [pool.submit(adder(step), 1) for step in range(SUBMITS)]
                results = [pool.result(job) for job in pending]
            check(results == list(range(1, SUBMITS + 1)))
            yield SUBMITS / watch.seconds


CAPABLE = {name: POOLS[name] for name in (OURS, "loky")}
CALLS = for_each(partial(round_trip, job=lambda number: number + 1), CAPABLE)
SAME_CLOSURE = for_each(partial(submits, job=adder(1)), CAPABLE)
NEW_CLOSURES = for_each(submit_new_closures, CAPABLE)
SCRIPT_FUNCTION = for_each(submit_script_function, CAPABLE)
SCRIPT_TITLE = "many `submit`s of a script's function, with a global dict and a dataclass argument"
MAPS = {
    OURS: partial(tiny_map, POOLS[OURS], ITEMS, adder(1)),
    "loky": partial(tiny_map, POOLS["loky"], ITEMS, adder(1), chunksize=ITEMS // 8),
}
ROWS = [
    Row("lambda-call", "cpython", "one call of a lambda", "µs", CALLS),
    Row("closure-submit", "cpython", "many `submit`s of a closure", "jobs/s", SAME_CLOSURE),
    Row("new-closure-submit", "cpython", "many `submit`s, each of a new closure", "jobs/s", NEW_CLOSURES, 3),
    Row("script-submit", "cpython", SCRIPT_TITLE, "jobs/s", SCRIPT_FUNCTION, 5),
    Row("closure-map", "cpython", "`map` of a closure (peer: in chunks)", "items/s", MAPS),
]
