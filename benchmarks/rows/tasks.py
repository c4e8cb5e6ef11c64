"""A typed task against a plain job."""

from functools import partial

from benchmarks.contestants.job_queues import Anyworker, AnyworkerWithTasks
from benchmarks.row import OURS, Row, for_each
from benchmarks.rows.queues import ADD_COUNT, FAST_DRAIN_COUNT, add_awaiting_each, measure_adds, measure_drain
from benchmarks.stores import shared_store

QUEUES = {OURS: AnyworkerWithTasks, "itself, plain jobs": Anyworker}
GOAL = 0.77  # A task costs at most 1.3 times as much.


def create_rows(store):
    def create_row(name, title, trial):
        name, title, service = f"{store.lower()}-{name}", f"{store}: {title}", partial(shared_store, store)
        return Row(name, "cpython", title, "jobs/s", for_each(trial, QUEUES), GOAL, service=service)

    return [
        create_row(
            "task-add", "single `enqueue`s, awaited", partial(measure_adds, add_awaiting_each, ADD_COUNT)
        ),
        create_row(
            "task-drain", "draining no-op tasks, 64 at once", partial(measure_drain, 64, FAST_DRAIN_COUNT)
        ),
    ]


ROWS = [*create_rows("SQLite"), *create_rows("Redis")]
