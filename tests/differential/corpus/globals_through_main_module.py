from tests.differential.calls import submit

import __main__  # isort: skip

count, annotations = 0, []


def increment(given):
    __main__.count += 1
    return __main__.count, given is annotations


for _ in range(3):
    submit(increment, annotations)
