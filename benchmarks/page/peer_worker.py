"""What a peer's worker exports: the jobs, with the conversions that JavaScript values need."""

import json

from jobs import Table, echo, increment, mark, spin, sum_with_numpy, sum_with_sympy, sum_without_packages  # noqa: F401
from pyodide.ffi import to_js

__export__ = [
    "increment",
    "increment_each",
    "mark_buffer",
    "echo_bytes",
    "echo_string",
    "echo_records",
    "spin",
    "offset",
    "crunch",
    "sum_with_numpy",
    "sum_with_sympy",
    "sum_without_packages",
]

table = Table()
offset, crunch = table.offset, table.crunch


def increment_each(numbers):
    return to_js([increment(number) for number in numbers.to_py()])


def echo_bytes(buffer):
    return to_js(echo(buffer.to_bytes()))


def echo_string(text):
    return echo(text)


def echo_records(text):
    return json.dumps(echo(json.loads(text)))


def mark_buffer(buffer):
    import numpy as np

    return to_js(mark(np.asarray(buffer.to_memoryview())).data)
