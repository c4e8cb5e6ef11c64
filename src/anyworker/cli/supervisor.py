"""`worker`: keeps some processes of `consumer.py` running, and drains them at a signal."""

import multiprocessing
import os
import signal
import time
from argparse import Namespace
from contextlib import suppress
from math import inf
from multiprocessing.process import BaseProcess

from anyworker.backends.process.trees import describe_exit, kill_tree
from anyworker.cli import consumer
from anyworker.cli.exits import CommandError
from anyworker.promise.executors import log
from anyworker.stores.urls import SETTING

POLL_SECONDS = 0.05
MIN_RESTART_SECONDS, MAX_RESTART_SECONDS = 0.25, 10.0
HEALTHY_UPTIME_SECONDS = 10.0  # A process that has run this long is not in a crash loop.

_spawn_context = multiprocessing.get_context("spawn")


class ProcessSlot:
    """One child process, and those that replace it."""

    def __init__(self, args: Namespace) -> None:
        self.process: BaseProcess | None = None
        self.start_at = 0.0
        self.has_loaded = False
        self.fatal_error: CommandError | None = None
        self._args = args
        self._restart_seconds = 0.0

    def start(self) -> None:
        self._connection, child_connection = _spawn_context.Pipe()
        arguments = (self._args, child_connection, not self.start_at)
        self.process = _spawn_context.Process(target=consumer.run_consumer, args=arguments)
        self.start_at = time.monotonic()
        # The child inherits this, so Ctrl-C cannot interrupt its start-up.
        previous_handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            with child_connection:
                self.process.start()
        finally:
            signal.signal(signal.SIGINT, previous_handler)

    def stop(self, grace: float) -> None:
        if self.process:
            with suppress(OSError):
                self._connection.send(grace)

    def kill(self) -> None:
        if self.process and self.process.pid:
            kill_tree(self.process.pid)
            self.process.kill()  # It may not have created its process group yet.

    def poll(self) -> str | None:
        """Returns a description of the exit, if the process has exited since the last call."""
        if not self.process:
            return None
        exit_code = self.process.exitcode
        with suppress(EOFError, OSError):
            while self._connection.poll():
                self.fatal_error, self.has_loaded = self._connection.recv(), True
        if exit_code is None:
            return None
        self.kill()  # Its handlers' subprocesses would otherwise overlap with their jobs' next attempts.
        description = f"Process {self.process.pid} {describe_exit(exit_code)}"
        self._connection.close()
        self.process = None
        return description

    def schedule_restart(self) -> float:
        """Returns the delay in seconds."""
        if time.monotonic() - self.start_at > HEALTHY_UPTIME_SECONDS:
            self._restart_seconds = 0
        self._restart_seconds = min(self._restart_seconds * 2 or MIN_RESTART_SECONDS, MAX_RESTART_SECONDS)
        self.start_at = time.monotonic() + self._restart_seconds
        return self._restart_seconds


def run_supervisor(args: Namespace) -> int:
    if args.store:
        os.environ[SETTING] = args.store  # For the app's own queues and buses.
    received_signals: list[int] = []
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda number, _: received_signals.append(number))
    slots = [ProcessSlot(args) for _ in range(args.processes)]
    try:
        while not received_signals:
            for slot in slots:
                _supervise_slot(slot, slots, args.app)
            time.sleep(POLL_SECONDS)
        log.info("Stopping. Running jobs have %g s to end, or until a second signal", args.grace)
    finally:
        _drain_slots(slots, args.grace, received_signals)
    return 0


def _supervise_slot(slot: ProcessSlot, slots: list[ProcessSlot], app: str) -> None:
    exit_description = slot.poll()
    if slot.fatal_error:
        raise slot.fatal_error
    if exit_description and not any(each.has_loaded for each in slots):
        raise CommandError(f"Cannot run {app}: {exit_description} while importing it")
    if exit_description:
        log.warning("%s. Restarting in %g s", exit_description, slot.schedule_restart())
    if not slot.process and time.monotonic() >= slot.start_at:
        slot.start()


def _drain_slots(slots: list[ProcessSlot], grace: float, received_signals: list[int]) -> None:
    kill_at, sent_grace = inf, None
    while any(slot.process for slot in slots):
        if (seconds := 0 if len(received_signals) > 1 else grace) != sent_grace:
            kill_at = min(kill_at, time.monotonic() + seconds + consumer.EXIT_TIMEOUT_SECONDS)
            sent_grace = seconds
            for slot in slots:
                slot.stop(seconds)
        time.sleep(POLL_SECONDS)
        for slot in slots:
            if slot.process and time.monotonic() > kill_at:
                log.warning("Process %s has not stopped in time, and is killed", slot.process.pid)
                slot.kill()
                slot.process.join()
            slot.poll()
