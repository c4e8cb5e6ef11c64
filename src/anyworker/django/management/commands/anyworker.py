"""`manage.py anyworker`: runs the tasks of one backend."""

import os
import secrets
import socket
from argparse import ArgumentParser
from contextlib import ExitStack
from typing import Any

from django.core.management.base import BaseCommand, CommandError
from django.tasks import DEFAULT_TASK_BACKEND_ALIAS, DEFAULT_TASK_QUEUE_NAME, task_backends
from django.tasks.exceptions import InvalidTaskBackend

from anyworker import StoreError, Worker
from anyworker.django.backend import TaskBackend
from anyworker.django.handlers import create_handler
from anyworker.django.registry import declared_tasks, discover_tasks


class Command(BaseCommand):
    help = "Runs tasks until SIGTERM or Ctrl-C. A second signal ends the grace period."

    def add_arguments(self, parser: ArgumentParser) -> None:
        add = parser.add_argument
        add("--backend", default=DEFAULT_TASK_BACKEND_ALIAS, help="An alias in TASKS. Default: %(default)s.")
        add(
            "--queue",
            action="append",
            dest="queues",
            metavar="NAME",
            help="Repeat it for several queues, the most urgent first. Default: the backend's QUEUES.",
        )
        add("--concurrency", type=int, default=8, help="Tasks that run at once. Default: %(default)s.")
        add("--grace", type=float, default=30, help="Seconds for running tasks at a stop. Default: 30.")
        add("--burst", action="store_true", help="Exit once no task is running or due.")

    def handle(self, *args: Any, **options: Any) -> None:
        backend = _get_backend(options["backend"])
        discover_tasks(backend.parsed_options.imports)
        if not declared_tasks:
            raise CommandError(
                "No task is declared. Put tasks in the module `tasks` of an installed app, "
                "or add their modules to the option `imports`."
            )
        queue_names = _select_queue_names(backend, options["queues"])
        worker_id = f"{socket.gethostname():.40}-{os.getpid()}-{secrets.token_hex(3)}"
        try:
            worker = Worker(options["concurrency"])
            for path, task in declared_tasks.copy().items():
                worker.register(path, create_handler(backend, worker_id, task))
            with ExitStack() as stack:
                queues = [stack.enter_context(backend.open_queue(name)) for name in queue_names]
                if options["verbosity"]:
                    self.stdout.write(f"Worker {worker_id} serves {queue_names} in {queues[0].store}")
                    self.stdout.write("\n".join(f"  {path}" for path in sorted(declared_tasks)))
                    self.stdout.flush()
                worker.run(queues, options["grace"], burst=options["burst"])
        except (StoreError, ValueError) as error:
            raise CommandError(error) from error


def _get_backend(alias: str) -> TaskBackend:
    try:
        backend = task_backends[alias]
    except InvalidTaskBackend as error:
        raise CommandError(f"--backend: {error}") from error
    if not isinstance(backend, TaskBackend):
        raise CommandError(
            f"TASKS[{alias!r}] is a {type(backend).__name__}, not anyworker.django.TaskBackend"
        )
    return backend


def _select_queue_names(backend: TaskBackend, requested_names: list[str] | None) -> list[str]:
    # `backend.queues` is a set, and the order matters. With an empty QUEUES, Django allows any name.
    configured_names = task_backends.settings[backend.alias].get("QUEUES", [DEFAULT_TASK_QUEUE_NAME])
    for name in requested_names or ():
        if configured_names and name not in configured_names:
            raise CommandError(f"--queue must be one of the QUEUES {list(configured_names)}, not {name!r}")
    declared_names = sorted(task.queue_name for task in declared_tasks.values())
    return list(dict.fromkeys(requested_names or configured_names or declared_names))
