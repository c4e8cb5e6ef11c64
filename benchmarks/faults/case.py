"""Run one contestant through one fault, in a process of its own."""

import multiprocessing
import os
from contextlib import suppress

import psutil

SECONDS_PER_CASE = 180


def run_case(fault, contestant, pipe):
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # Pools that break print long tracebacks.
    try:
        pipe.send(next(outcomes := fault(contestant)))
    except Exception as error:
        pipe.send(error)
    else:
        pipe.recv()  # Until it is killed, since a broken pool may never close.
        outcomes.close()


def outcome_of(fault, contestant):
    pipe, far_end = multiprocessing.Pipe()
    case = multiprocessing.get_context("spawn").Process(target=run_case, args=(fault, contestant, far_end))
    case.start()
    outcome = pipe.recv() if pipe.poll(SECONDS_PER_CASE) else TimeoutError(f"{fault} on {contestant}")
    for process in [*psutil.Process(case.pid).children(recursive=True), case]:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    case.join()
    if isinstance(outcome, Exception):
        raise outcome
    return outcome
