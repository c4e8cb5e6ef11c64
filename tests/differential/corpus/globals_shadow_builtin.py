from tests.differential.calls import submit


def measure_size():
    return len("abc")  # noqa: F821


submit(measure_size)
len = str.upper  # noqa: A001
submit(measure_size)
del len
submit(measure_size)
