"""Print what each contestant does under each fault."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks.contestants.job_queues import QUEUES
from benchmarks.contestants.process_pools import POOLS
from benchmarks.faults import pools, queues
from benchmarks.faults.case import outcome_of


def print_table(faults, contestants, at_once):
    print(f"| Fault | {' | '.join(contestants)} |\n|---|{'---|' * len(contestants)}")
    with ThreadPoolExecutor(at_once) as threads:
        for title, fault in faults.items():
            outcomes = threads.map(partial(outcome_of, fault), contestants.values())
            print(f"| {title} | {' | '.join(outcomes)} |", flush=True)
    print()


if __name__ == "__main__":
    print_table(pools.FAULTS, POOLS, at_once=2)
    print_table(queues.FAULTS, QUEUES["Redis"], at_once=len(QUEUES["Redis"]))
