"""What workers run. Its top level imports only built-in modules, to add nothing to a worker's start."""

from time import perf_counter


def increment(number):
    return number + 1


def spin(seconds):
    """Busy until a set time, so that the ideal schedule is known."""
    end = perf_counter() + seconds
    while perf_counter() < end:
        pass
    return seconds


def echo(payload):
    return payload


def with_length(payload):
    return len(payload), payload


def mark(array):
    """Change the array, to prove that what comes back has been to the worker."""
    array[-1] += 1
    return array


def sum_with_numpy(count):
    import numpy as np

    return int(np.arange(count).sum())


def sum_with_sympy(count):
    import sympy

    x = sympy.Symbol("x")
    return int(sympy.diff(sum_with_numpy(count) * x, x))


def sum_without_packages(count):
    return sum(range(count))


class Table:
    """A state of about `size` bytes, in rows of a kilobyte."""

    def __init__(self, size=1000):
        self.rows = {number: str(number).ljust(1000) for number in range(size // 1000)}
        self.total = 0

    def add(self, amount):
        self.total += amount

    def offset(self, number):
        return self.total + number

    def crunch(self, count):
        return sum(number * number % 7 for number in range(count)) + self.total
