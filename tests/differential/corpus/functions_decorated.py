import contextlib
import functools
import inspect

from tests.differential.calls import submit

events = []


def count_calls(function):
    @functools.wraps(function)
    def wrapper(*args):
        wrapper.call_count += 1
        return function(*args)

    wrapper.call_count = 0
    return wrapper


@contextlib.contextmanager
def record_events():
    events.append("enter")
    yield
    events.append("exit")


@count_calls
def compute_factorial(number):
    with record_events():
        return number * compute_factorial(number - 1) if number else 1


for _ in range(2):
    submit(lambda: (compute_factorial(2), compute_factorial.call_count, events))
submit(lambda: str(inspect.signature(compute_factorial)))
