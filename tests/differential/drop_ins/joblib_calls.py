"""State between calls of `Parallel`. The argument is the name of the backend."""

import dataclasses
import random
import sys

from joblib import Parallel, delayed

import anyworker.joblib  # noqa: F401

total = 0
history = []
generator = random.Random(1)


@dataclasses.dataclass
class Sample:
    value: int


def add_value(value):
    global total
    total += value
    history.append(value)
    return total, history, generator.random()


def run_tasks(function, items):
    # The tasks of a batch share one copy of the globals, and automatic batch sizes depend on timing.
    return Parallel(2, backend=sys.argv[1], batch_size=1)(delayed(function)(item) for item in items)


print(run_tasks(add_value, range(6)))
total = 100
history.append("caller")
print(run_tasks(add_value, range(6)))
print(run_tasks(lambda values: values is history, [history, []]))
print(run_tasks(lambda sample: Sample(sample.value + total), [Sample(1)]) == [Sample(101)])
try:
    run_tasks(add_value, ["text"])
except TypeError as error:
    print(repr(error))
print(run_tasks(add_value, [1]), total, history)
