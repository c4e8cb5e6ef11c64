"""State that lasts in a worker. The argument selects the implementation: `standard` or `anyworker`."""

import functools
import sqlite3
import sys

if sys.argv[1] == "standard":
    from concurrent.futures import ProcessPoolExecutor
    from multiprocessing import Pool
else:
    from anyworker.futures import ProcessPoolExecutor
    from anyworker.multiprocessing import Pool

call_count = 0
model = connection = None
settings = {"mode": "default"}


def increment_count(_=None):
    global call_count
    call_count += 1
    return call_count


def get_count():
    return call_count


def increment_and_fail():
    increment_count()
    raise ValueError(call_count)


def load_model():
    global model
    if model is None:
        model = ["loaded"]
    model.append(len(model))
    return model


def create_global():
    global created_by_job
    created_by_job = "created"


def get_created_global():
    return created_by_job


class Service:
    def increment_count(self):
        global call_count
        call_count += 100
        return call_count


@functools.cache
def compute_square(number):
    return number**2


def count_cache_hits():
    return compute_square(3), compute_square.cache_info().hits


def open_database():
    global connection
    connection = sqlite3.connect(":memory:")
    connection.execute("create table events (name)")


def initialize_worker(mode, initial_count):
    global call_count
    call_count = initial_count
    settings["mode"] = mode
    open_database()


def insert_event():
    connection.execute("insert into events values ('job')")
    settings["event_count"] = settings.get("event_count", 0) + 1
    return connection.execute("select count(*) from events").fetchone(), settings


def print_results(run_job, map_items):
    for function in get_count, increment_count, increment_count, get_count, Service().increment_count:
        print(function.__name__, run_job(function))
    try:
        run_job(increment_and_fail)
    except ValueError as error:
        print(repr(error), run_job(get_count))
    print(list(map_items(increment_count, range(30))), run_job(get_count))
    for function in [load_model, create_global, get_created_global, count_cache_hits] * 2:
        print(function.__name__, run_job(function))
    print("caller", call_count, model, settings)


if __name__ == "__main__":
    with ProcessPoolExecutor(1) as executor:
        print_results(lambda function: executor.submit(function).result(), executor.map)
    with Pool(1, initialize_worker, ("pool", 10)) as pool:
        print_results(pool.apply, pool.map)
        print([pool.apply(insert_event) for _ in range(3)])
    with ProcessPoolExecutor(1, initializer=functools.partial(initialize_worker, "executor", 20)) as executor:
        print([executor.submit(function).result() for function in [insert_event, increment_count] * 2])
    with Pool(1, initialize_worker, ("replaced", 30), maxtasksperchild=2) as pool:
        print([pool.apply(increment_count) for _ in range(4)])
