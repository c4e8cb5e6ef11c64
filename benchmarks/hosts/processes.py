"""Run each CPython contestant in a process of its own."""

import json
import os
import platform
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

from benchmarks.measure import Host
from benchmarks.memory import family_peak_mb
from benchmarks.row import FREE_THREADED, Row

DISTRIBUTIONS = (
    "anyworker",
    "loky",
    "joblib",
    "pebble",
    "mpire",
    "numpy",
    "huey",
    "dramatiq",
    "arq",
    "bullmq",
    "dbos",
    "pgqueuer",
    "procrastinate",
    "redis",
    "psycopg",
)
# With -c there is no main module, which multiprocessing would import again in each new worker.
CHILD = "import sys, benchmarks.hosts.child as child; child.serve(*sys.argv[1:])"


@contextmanager
def open_processes() -> Iterator[tuple[Host, dict[str, str]]]:
    yield in_process, {"CPython": platform.python_version()} | {name: version(name) for name in DISTRIBUTIONS}


@contextmanager
def in_process(row: Row, contestant: str) -> Iterator[Callable[[], tuple]]:
    python = os.environ["FREE_THREADED_PYTHON"] if contestant == FREE_THREADED else sys.executable
    command = [python, "-c", CHILD, row.name, contestant]
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command, cwd=Path(__file__).parents[2], stdin=pipe, stdout=pipe, bufsize=0
    ) as child:

        def next_figure() -> tuple:
            assert child.stdin
            assert child.stdout
            child.stdin.write(b"run\n")
            if not (line := child.stdout.readline()):
                raise RuntimeError(f"{contestant} failed on {row.name}; its traceback is above.")
            return json.loads(line), family_peak_mb(child.pid)

        try:
            yield next_figure
        finally:
            assert child.stdin
            child.stdin.close()
            child.wait()
