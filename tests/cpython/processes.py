"""Waiting for what other processes do."""

import time

import psutil


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)
    return value


def has_ended(process):
    """An orphan stays a zombie for as long as a container's first process cares to leave it."""
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_for_end(processes, seconds=20):
    assert processes
    wait_until(lambda: all(map(has_ended, processes)), seconds)


def stop(process):
    process.suspend()
    wait_until(lambda: process.status() == psutil.STATUS_STOPPED)
