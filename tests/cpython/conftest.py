import contextlib
import itertools
import os
import signal
import subprocess
import sys
import textwrap

import psutil
import pytest
from commands import Command

from tools.manager_server import ManagerServer
from tools.redis_server import RedisServer

PRELUDE = """\
import os, signal, sys, threading, time
import anyworker as aw
"""
STRICT = ("-X", "dev", "-W", "error")

collect_ignore_glob = ["test_django*"] if sys.version_info < (3, 12) else []  # Django 6 needs Python 3.12.

# A suite run as a background job has Ctrl-C ignored, and the programs that it starts would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


class Program:
    """A script in an interpreter of its own, for tests that change or end the whole process."""

    def __init__(self, arguments, folder, environment):
        self._seen = []
        self.process = psutil.Popen(
            [sys.executable, "-u", *arguments],
            cwd=folder,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def line(self):
        return self.process.stdout.readline().strip() or pytest.fail(self.process.stderr.read())

    def descendants(self):
        self._seen = self.process.children(recursive=True)
        return self._seen

    def finish(self, seconds=50):
        out, errors = self.process.communicate(timeout=seconds)
        return self.process.returncode, out, errors

    def output(self):
        """The lines that it printed. It must end well, and with no noise."""
        code, out, errors = self.finish()
        assert (code, errors) == (0, ""), errors
        return out.splitlines()

    def kill(self):
        for process in self.process, *self._seen:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.__exit__(None, None, None)


@pytest.fixture
def program(tmp_path):
    """Starts a script that has no `__main__` guard. By default any warning shows, as noise or as an error."""
    with contextlib.ExitStack() as started:

        def start(code, *, flags=STRICT, as_command=False, **variables):
            code = PRELUDE + textwrap.dedent(code)
            (tmp_path / "script.py").write_text(code)
            inherited = {name: value for name, value in os.environ.items() if not name.endswith("_THREADS")}
            arguments = [*flags, "-c", code] if as_command else [*flags, "script.py"]
            running = Program(arguments, tmp_path, inherited | variables)
            started.callback(running.kill)
            return running

        yield start


@pytest.fixture
def cli(tmp_path):
    """Starts `anyworker` with these words. Options in capitals are variables, the rest are for Popen."""
    numbers = itertools.count()
    with contextlib.ExitStack() as started:

        def start(*words, **options):
            variables = {name: options.pop(name) for name in list(options) if name.isupper()}
            command = Command(words, tmp_path / f"command-{next(numbers)}", variables, **options)
            started.callback(command.kill)
            return command

        yield start


@pytest.fixture
def postgres_url(postgres_server):
    """A new schema on the shared server."""
    return f"{postgres_server.url}?schema=test_{os.urandom(6).hex()}"


@pytest.fixture(scope="session")
def lasting_manager(tmp_path_factory):
    with ManagerServer(tmp_path_factory.mktemp("manager"), origins=["https://listed.example"]) as server:
        yield server


@pytest.fixture
def manager_url(lasting_manager):
    """Tests share this manager, so each needs queues of its own. None may make it log anything."""
    before = lasting_manager.log.read_text()
    yield lasting_manager.url
    assert lasting_manager.log.read_text() == before


@pytest.fixture(params=["sqlite", "redis"])
def url(request, tmp_path):
    """A store that other processes can open. A test can also request "postgres"."""
    if request.param == "sqlite":
        yield f"sqlite:///{tmp_path}/jobs.db"
    elif request.param == "postgres":
        yield request.getfixturevalue("postgres_url")
    else:
        with RedisServer(tmp_path) as server:
            yield server.url
