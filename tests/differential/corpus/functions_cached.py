import functools

from tests.differential.calls import submit

rates = {"base": 2}
offset = 0


def get_offset():
    return offset


@functools.cache
def compute_price(quantity):
    return quantity * rates["base"] + get_offset()


@functools.lru_cache(maxsize=4, typed=True)
def compute_fibonacci(index):
    return index if index < 2 else compute_fibonacci(index - 1) + compute_fibonacci(index - 2)


submit(compute_price, 3)
rates["base"] = 5
submit(compute_price, 3)
offset = 1
submit(compute_price, 3)
submit(lambda: compute_price(3))
submit(lambda: (compute_fibonacci(20), compute_fibonacci.cache_parameters()))
