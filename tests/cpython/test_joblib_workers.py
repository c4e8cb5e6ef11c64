"""When the joblib backend keeps and replaces its worker processes."""

import os
import time
from concurrent.futures.process import BrokenProcessPool

import numpy as np
import psutil
import pytest
from joblib import Parallel, delayed, parallel_config
from joblib_support import close_joblib_pool


@pytest.fixture(autouse=True)
def joblib_pool(no_leftover_workers):
    yield
    close_joblib_pool()


def run_job(function, *arguments, **options):
    return Parallel(2, "anyworker", **options)([delayed(function)(*arguments)])[0]


def test_workers_are_reused_until_the_initializer_or_its_arguments_change():
    def set_variable(value):
        os.environ["VALUE"] = str(value)

    def describe_worker(value):
        return run_job(lambda: (os.getpid(), os.environ["VALUE"]), initializer=set_variable, initargs=[value])

    assert describe_worker(1) == describe_worker(1)
    assert [describe_worker(value)[1] for value in (2, np.arange(2), np.arange(1, 3))] == [
        "2",
        "[0 1]",
        "[1 2]",
    ]
    assert run_job(os.getenv, "VALUE") is None


def test_a_worker_ends_after_idle_worker_timeout():
    pid, deadline = run_job(os.getpid, idle_worker_timeout=0.05), time.monotonic() + 20
    while psutil.pid_exists(pid):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_worker_death_raises_broken_process_pool():
    with pytest.raises(BrokenProcessPool):
        run_job(os._exit, 1)


def test_an_unknown_option_is_refused_by_name():
    with parallel_config("anyworker", timeout=1), pytest.raises(ValueError, match="no option timeout"):
        Parallel(2)([])
