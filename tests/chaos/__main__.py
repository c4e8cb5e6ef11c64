"""Kill and freeze workers, consumers, tabs and servers under a mixed load, and check every result."""

import argparse
import logging
import os
import signal
import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

import anyworker as aw
from anyworker.promise import executors
from anyworker.stores import threaded
from tests.chaos import leaks, report
from tests.chaos.pool_workload import PoolWorkload
from tests.chaos.queue_workload import QueueWorkload
from tests.chaos.runner import ChaosRunner
from tests.chaos.state_workload import StateWorkload
from tests.chaos.targets import Consumers, RestartedProcesses, Server, find_fork_servers, find_workers
from tests.chaos.workflow_workload import WorkflowWorkload
from tools.manager_server import ManagerServer
from tools.redis_server import RedisServer


def run_workloads(runner, directory, stack, options):
    # With the default, `everysec`, Redis may reply before it has written its log.
    redis = stack.enter_context(RedisServer(directory, "--appendfsync", "always"))
    manager = stack.enter_context(ManagerServer(directory, redis.url))
    targets = {
        "pool or state worker": RestartedProcesses(find_workers),
        "fork server": RestartedProcesses(find_fork_servers),
        "Redis": Server(redis),
        "manager": Server(manager),
    }
    tabs = None
    if options.tabs:
        from tests.chaos.tabs import open_tabs  # Only this needs Playwright.

        tabs = stack.enter_context(open_tabs(directory, options.seed))
    workloads = [
        PoolWorkload(directory),
        StateWorkload("StateWorker", ballast=0, graceful=True),
        StateWorkload("StateWorker, large and killing", ballast=2**20, graceful=False),
    ]
    stores = {"SQLite": f"sqlite:///{directory}/jobs.db", "Redis": redis.url, "manager": manager.url}
    for name, url in stores.items():
        workloads += [QueueWorkload(name, url), WorkflowWorkload(name, url)]
        targets[f"{name} consumer"] = stack.enter_context(Consumers(name, url, directory))
    runner.run(workloads, targets, tabs)
    return [*workloads, tabs] if tabs else workloads


def record_background_errors(problems):
    handler = logging.Handler(logging.ERROR)  # Outages are warnings.
    handler.emit = lambda record: problems.append(f"logged: {handler.format(record)}")
    logging.getLogger("anyworker").addHandler(handler)
    threading.excepthook = lambda failure: problems.append(
        f"{failure.thread.name} raised {failure.exc_value!r}"
    )


def main():
    parser = argparse.ArgumentParser(prog="./build.sh chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=1, help="default: 1")
    parser.add_argument("--faults", type=int, default=1100, help="the approximate count (default: 1100)")
    parser.add_argument("--no-tabs", dest="tabs", action="store_false", help="leave Chromium out")
    options = parser.parse_args()
    if options.faults < 100:
        parser.error("--faults must be at least 100, to leave time for each kind of work")

    # Idle threads then end soon, which distinguishes them from leaked ones.
    executors.IDLE_SECONDS = threaded.IDLE_SECONDS = 0.2
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that no process is left frozen.
    leaks.adopt_orphans()
    with aw.Pool(1) as pool:  # The fork server and the I/O thread are permanent.
        pool.start().result()
    initial_resources = leaks.count_resources()
    runner = ChaosRunner(options.seed, options.faults)
    record_background_errors(runner.problems)
    try:
        with TemporaryDirectory() as directory, ExitStack() as stack:
            workloads = run_workloads(runner, Path(directory), stack, options)
        runner.problems += leaks.find_leaks(initial_resources)
        passed = report.print_report(options.seed, runner, workloads)
    finally:
        for process in leaks.list_descendants():
            with suppress(psutil.NoSuchProcess):
                process.kill()
    os._exit(not passed)  # An ordinary exit would wait for any call that was left pending.


if __name__ == "__main__":
    main()
