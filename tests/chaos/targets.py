"""The processes to kill and freeze. Each is a descendant of this one.

A target's `kill` and `freeze` return whether they found a process to act on.
"""

import os
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tools.manager_server import TOKEN

LEASE_SECONDS = 1
CONSUMER = Path(__file__).with_name("consumer.py")


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def find_fork_servers():
    """Workers have the same command line, but are grandchildren."""
    processes = []
    for child in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):
            if "forkserver" in " ".join(child.cmdline()):
                processes.append(child)
    return processes


def find_workers():
    with suppress(psutil.NoSuchProcess):
        return [worker for server in find_fork_servers() for worker in server.children() if is_alive(worker)]
    return []


def freeze_process(process, seconds):
    try:
        process.suspend()
    except psutil.NoSuchProcess:
        return False
    time.sleep(seconds)
    with suppress(psutil.NoSuchProcess):  # A timeout may have had it killed meanwhile.
        process.resume()
    return True


def choose_freeze_seconds(rng):
    return rng.uniform(LEASE_SECONDS, 1.5 * LEASE_SECONDS) if rng.random() < 0.15 else rng.uniform(0, 0.2)


class RestartedProcesses:
    """Processes that something else replaces: for workers and fork servers, anyworker itself."""

    def __init__(self, find_processes, choose_seconds=lambda rng: rng.uniform(0, 0.1)):
        self._find_processes, self._choose_seconds = find_processes, choose_seconds

    def kill(self, rng):
        with suppress(IndexError, psutil.NoSuchProcess):
            rng.choice(self._find_processes()).kill()
            return True
        return False

    def freeze(self, rng):
        processes = self._find_processes()
        return bool(processes) and freeze_process(rng.choice(processes), self._choose_seconds(rng))


class Server:
    def __init__(self, server):
        self._server = server

    def kill(self, rng):
        self._server.kill()
        time.sleep(rng.uniform(0, 0.3))
        self._server.start()
        return True

    def freeze(self, rng):
        return freeze_process(psutil.Process(self._server.process.pid), choose_freeze_seconds(rng))


class Consumers(RestartedProcesses):
    """Two consumers, kept running as a service manager would."""

    def __init__(self, queue, url, directory):
        super().__init__(lambda: list(filter(is_alive, self._processes)), choose_freeze_seconds)
        self._log = directory / f"{queue}.log"
        self._command = [sys.executable, CONSUMER, url, queue, str(LEASE_SECONDS)]
        self._environment = os.environ | {"ANYWORKER_TOKEN": TOKEN}
        self._is_stopping = threading.Event()
        self._restart_thread = threading.Thread(target=self._restart_consumers)

    def _start(self):
        with self._log.open("a") as log:
            return psutil.Popen(self._command, env=self._environment, stderr=log)

    def _restart_consumers(self):
        while not self._is_stopping.wait(0.2):
            for index, consumer in enumerate(self._processes):
                # It exits with 1 if the store is unreachable at start-up, and never once connected.
                if consumer.poll() in (1, -signal.SIGKILL):
                    self._processes[index] = self._start()
                elif consumer.returncode is not None:
                    raise RuntimeError(f"A consumer exited: {self._log.read_text()[-2000:]}")

    def __enter__(self):
        self._processes = [self._start(), self._start()]
        self._restart_thread.start()
        return self

    def __exit__(self, *_):
        self._is_stopping.set()
        self._restart_thread.join()
        for consumer in self._processes:
            with suppress(psutil.NoSuchProcess):
                consumer.kill()
            consumer.wait()
