"""Count primes for a manager's queue "primes". Set ANYWORKER_TOKEN to a token that allows work.

The page worker.html runs this same file in a browser tab, and the two share the jobs.
"""

import argparse
import asyncio
import logging
import math
import sys

import anyworker as aw

QUEUE = "primes"
RUNTIME = "a browser" if sys.platform == "emscripten" else "CPython"
LARGEST = 10**10
SEGMENT = 2**20


def check(job: aw.Job) -> None:
    below = job.data.get("below") if isinstance(job.data, dict) else None
    if type(below) is not int or not 2 <= below <= LARGEST:
        raise aw.Fail(f'The data must be like {{"below": 1000000}}, from 2 to {LARGEST:,}')


async def sieve(job: aw.Job) -> dict[str, int]:
    below, count = job.data["below"], 0
    factors = [n for n in range(2, math.isqrt(below) + 1) if all(n % d for d in range(2, math.isqrt(n) + 1))]
    for start in range(2, below, SEGMENT):
        is_prime = bytearray([1]) * min(SEGMENT, below - start)
        for factor in factors:
            first = max(factor * factor - start, -start % factor)
            is_prime[first::factor] = bytes(len(range(first, len(is_prime), factor)))
        count += is_prime.count(1)
        aw.progress(start + len(is_prime), below, f"{count:,} so far")
        await asyncio.sleep(0)  # In a tab, this lets the page draw.
    return {"count": count}


def report(job: aw.Job) -> dict[str, str]:
    return {"text": f"{job.data['count']:,} primes below {job.data['below']:,}", "by": RUNTIME}


async def nap(job: aw.Job) -> dict[str, str]:
    """A job that leaves you time to close its tab."""
    aw.progress(0, 1, "Asleep")
    await asyncio.sleep(job.data)
    return {"text": f"Slept for {job.data} s", "by": RUNTIME}


worker = aw.Worker(concurrency=2)
worker.register("count", worker.compose([check, "progress:Sieving", sieve, report]))
worker.register("nap", nap)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manager", nargs="?", default="http://127.0.0.1:1337", help="default: %(default)s")
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    worker.run(aw.Queue(QUEUE, parser.parse_args().manager))
