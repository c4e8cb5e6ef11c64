"""One child process of `anyworker worker`.

It sends its supervisor None once the app is loaded, and a `CommandError` if no restart would help. It
receives a grace period, in seconds, as the request to stop. Signals are unsuitable: Windows has none, and
systemd sends its own to every process.
"""

import atexit
import logging
import multiprocessing
import os
import pkgutil
import signal
import sys
import threading
import time
import traceback
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any

from anyworker import Queue, StoreError, Unauthorized, Worker
from anyworker.backends.process.trees import kill_tree
from anyworker.cli.exits import UNAVAILABLE, CommandError
from anyworker.cli.terminal import EscapedLogRecord, configure_logging
from anyworker.promise.executors import log
from anyworker.queue.queue import JobQueue

QUEUE_OPTIONS = ("lease", "keep", "keep_count")
EXIT_TIMEOUT_SECONDS = 3.0  # After the grace period, for releasing jobs and for exit handlers.


def _get_queue_options(args: Namespace) -> dict[str, Any]:
    """Only those that were given, since an explicit `keep` is stored with the jobs that the queue adds."""
    return {name: value for name in QUEUE_OPTIONS if (value := getattr(args, name)) is not None}


@contextmanager
def _open_queues(args: Namespace) -> Iterator[list[Queue]]:
    options = _get_queue_options(args)
    names = dict.fromkeys(args.queues or ["default"])
    with ExitStack() as stack:
        yield [stack.enter_context(Queue(name, args.store, **options)) for name in names]


def run_consumer(args: Namespace, supervisor: Connection, is_first_start: bool) -> None:
    if sys.platform != "win32":
        os.setsid()  # Ctrl-C then misses the handlers' subprocesses, and one signal can kill the group.
        signal.signal(signal.SIGINT, signal.default_int_handler)
    multiprocessing.set_start_method(None, force=True)  # The app may choose its own.
    logging.setLogRecordFactory(EscapedLogRecord)
    loaded_workers: list[Worker] = []
    threading.Thread(target=_handle_stop_requests, args=(supervisor, loaded_workers), daemon=True).start()
    try:
        with _open_queues(args) as named_queues:  # Before the app can change the working directory.
            loaded_workers.append(worker := _load_worker(args))
            queues = _select_queues(args, named_queues, worker.task_queues)
            configure_logging()
            supervisor.send(None)
            worker.run(queues, args.grace)
    except StoreError as error:
        if is_first_start or isinstance(error, Unauthorized):
            supervisor.send(CommandError(str(error), UNAVAILABLE))
        else:
            log.error("%s", error)
        sys.exit(UNAVAILABLE)
    except (CommandError, ValueError) as error:
        supervisor.send(CommandError(f"Cannot run {args.app}: {error}"))
    except ConnectionError:
        pass  # The supervisor has died.


def _load_worker(args: Namespace) -> Worker:
    sys.path.insert(0, os.getcwd())
    try:
        app = pkgutil.resolve_name(args.app)
    except StoreError:
        raise  # An outage is transient, so a restart may succeed.
    except (Exception, SystemExit) as error:
        frames = [each for each in traceback.extract_tb(error.__traceback__) if each.name == "<module>"]
        location = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
        raise CommandError(f"{type(error).__name__}: {error}{location}") from None
    if isinstance(app, Worker):
        return app
    if not isinstance(app, Queue):
        raise CommandError(f"it is a {type(app).__name__}, not an anyworker.Worker or Queue")
    if args.queues:
        raise CommandError(f"--queue is for a Worker, and this is the Queue {app.name!r}")
    if not app.tasks:
        raise CommandError(f"the Queue {app.name!r} has no tasks. Import the modules that declare them")
    worker = Worker()
    worker.register_tasks(app)
    return worker


def _select_queues(
    args: Namespace, named_queues: Sequence[JobQueue], task_queues: Sequence[JobQueue]
) -> Sequence[JobQueue]:
    """The app has configured `task_queues`, so an option that would have no effect on them is an error."""
    if args.queues or not task_queues:
        return named_queues
    if option := next(iter(_get_queue_options(args)), None):
        flag = f"--{option.replace('_', '-')}"
        raise CommandError(f"{flag} does not apply to the app's own Queue. Pass `{option}` to that Queue")
    for queue in task_queues:
        if args.store and queue.store != named_queues[0].store:
            raise CommandError(f"its Queue {queue.name!r} uses {queue.store}, which differs from --store")
    return task_queues


def _handle_stop_requests(supervisor: Connection, loaded_workers: list[Worker]) -> None:
    def stop_worker(grace: float) -> None:
        if not loaded_workers:
            kill_tree(os.getpid())
        while not loaded_workers[0].is_running:  # It is about to start, and would miss an earlier stop.
            time.sleep(0.01)
        loaded_workers[0].stop(grace)

    with suppress(EOFError, OSError):
        while True:
            stop_worker(supervisor.recv())
    # The supervisor has died, so nothing else will kill this process and its handlers' subprocesses.
    atexit.register(kill_tree, os.getpid())
    threading.Timer(EXIT_TIMEOUT_SECONDS, kill_tree, [os.getpid()]).start()
    stop_worker(0)
