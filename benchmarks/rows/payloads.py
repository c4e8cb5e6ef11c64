"""One argument there and back, by kind and size."""

from functools import partial
from operator import eq

from benchmarks.contestants.process_pools import FASTEST
from benchmarks.jobs import with_length
from benchmarks.row import WORKERS, Row, check, for_each
from benchmarks.stopwatch import Stopwatch

SIZES = {"100 B": (100, 300), "1 MB": (2**20, 10), "256 MB": (2**28, 1)}  # Bytes, and trips to a figure.
RECORD_BYTES = 1000


def array(size):
    import numpy as np

    return np.arange(size // 8, dtype=np.float64), np.array_equal


def records(size):
    text_bytes = min(size, RECORD_BYTES) - 50
    return [
        {"id": number, "tags": ["new", number % 7], "body": {"text": str(number).ljust(text_bytes)}}
        for number in range(max(1, size // RECORD_BYTES))
    ], eq


# Each gives a payload of about that size, and the way to compare two.
KINDS = {
    "array": array,
    "bytes": lambda size: (b"tide" * (size // 4), eq),
    "string": lambda size: ("tide" * (size // 4), eq),
    "records": records,
}


def trips(make, size, count, open_pool):
    payload, same = make(size)
    with open_pool() as pool:
        for job in [pool.submit(with_length, make(100)[0]) for _ in range(4 * WORKERS)]:
            pool.result(job)  # The largest size gets no other warm-up.
        while True:
            with Stopwatch() as watch:
                results = [pool.result(pool.submit(with_length, payload)) for _ in range(count)]
            check(all(length == len(payload) and same(copy, payload) for length, copy in results))
            del results
            yield watch.seconds / count * 1e3


def row(kind, label, size, count):
    name, title = f"{kind}-{label.replace(' ', '').lower()}", f"{label} of {kind} there and back"
    trials = for_each(partial(trips, KINDS[kind], size, count), FASTEST)
    return Row(
        name,
        "cpython",
        title,
        "ms",
        trials,
        2 if label == "1 MB" and kind != "array" else None,
        repeat=count > 1,
    )


ROWS = [row(kind, label, *size) for kind in KINDS for label, size in SIZES.items()]
