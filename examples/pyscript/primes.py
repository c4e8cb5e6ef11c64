"""The Python of index.html: a button that counts primes on a pool."""

from math import isqrt

from pyscript import document, when

import anyworker as aw

MILLION = 10**6

pool = aw.Pool()
millions, button, bar, output = map(document.querySelector, ["input", "button", "progress", "output"])


def count_primes(start):
    """Sieve the million numbers from `start`."""
    sieve = bytearray([1]) * MILLION
    if start == 0:
        sieve[:2] = 0, 0
    for divisor in range(2, isqrt(start + MILLION) + 1):
        first = max(divisor * divisor - start, -start % divisor)
        sieve[first::divisor] = bytes(len(range(first, MILLION, divisor)))
    return sieve.count(1)


@when("click", "button")
async def count(event):
    if not millions.reportValidity():
        return
    limit = int(millions.valueAsNumber) * MILLION
    button.disabled, output.value = True, "Counting…"
    try:
        counts = await pool.map(count_primes, range(0, limit, MILLION), progress=bar)
        output.value = f"There are {sum(counts):,} primes below {limit:,}."
    finally:
        button.disabled = False


button.disabled, output.value = False, "Ready."
