"""What the page's workers run."""

from math import isqrt

import anyworker as aw


def count_primes(limit):
    found = 0
    for number in range(2, limit):
        found += all(number % factor for factor in range(2, isqrt(number) + 1))
        if number % 1000 == 0:
            aw.progress(number, limit)
    aw.progress(limit, limit)
    return found
