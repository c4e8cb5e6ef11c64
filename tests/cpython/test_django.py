"""Django projects, run through `manage.py`. The tests of the backend's API are in django_project/."""

import contextlib
import itertools
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import textwrap
from http.client import HTTPConnection
from pathlib import Path

import pytest
from example_scripts import EXAMPLES
from processes import wait_until

import anyworker as aw
from tools.redis_server import free_port

SAMPLE_PROJECT = Path(__file__).with_name("django_project")
SQLITE_DATABASE = {"ENGINE": "django.db.backends.sqlite3", "NAME": "sample.db"}

database_numbers = itertools.count()


class Project:
    def __init__(self, directory, exit_stack):
        self.directory, self._exit_stack = directory, exit_stack
        self.environment = {
            name: value for name, value in os.environ.items() if not name.startswith(("ANYWORKER_", "PG"))
        }
        self.script = SAMPLE_PROJECT / "manage.py"

    def configure(self, database, **options):
        self.environment |= {"SAMPLE_DATABASE": json.dumps(database), "SAMPLE_OPTIONS": json.dumps(options)}

    def start(self, *arguments):
        process = subprocess.Popen(
            [sys.executable, self.script, *arguments],
            cwd=self.directory,
            env=self.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self._exit_stack.enter_context(process)
        self._exit_stack.callback(process.kill)
        return process

    def run(self, *arguments, exit_code=0):
        process = self.start(*arguments)
        output, _ = process.communicate(timeout=50)
        assert process.returncode == exit_code, output
        return output

    def evaluate(self, code):
        """Returns the JSON value that `code` prints last."""
        prelude = "import json\nfrom django.core.management import call_command\nfrom sample import tasks\n"
        return json.loads(self.run("shell", "-c", prelude + textwrap.dedent(code)).splitlines()[-1])


@pytest.fixture
def project(tmp_path):
    with contextlib.ExitStack() as exit_stack:
        yield Project(tmp_path, exit_stack)


@pytest.fixture
def server_database(postgres_server):
    """The settings of a new PostgreSQL database."""
    name = f"django_{next(database_numbers)}"
    postgres_server.execute(f"CREATE DATABASE {name}")
    return {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": name,
        "USER": "postgres",
        "HOST": "127.0.0.1",
        "PORT": postgres_server.port,
    }


@pytest.fixture
def queue(project):
    """The default store of a project on SQLite."""
    project.configure(SQLITE_DATABASE, lease=0.5)
    with aw.Queue(store=f"sqlite:///{project.directory}/anyworker.db") as queue:
        yield queue


def start_task(project, queue, name, *worker_arguments):
    job = queue.add(f"sample.tasks.{name}", {"args": [], "kwargs": {}}, "1-default", attempts=1).result()
    worker = project.start("anyworker", *worker_arguments)
    wait_until((project.directory / "started").exists)
    return job, worker


def test_the_suite_passes_with_jobs_in_the_database_which_is_then_dropped(project, server_database):
    project.configure(server_database)

    assert "Destroying test database" in project.run("test", "sample", "--exclude-tag=store_independent")


def test_the_suite_passes_with_a_separate_store(project):
    project.configure(SQLITE_DATABASE)
    project.environment["ANYWORKER_STORE"] = "memory://"

    assert "Destroying test database" in project.run("test", "sample", "--exclude-tag=in_database")


def test_sigterm_lets_a_running_task_finish(project, queue):
    job, worker = start_task(project, queue, "wait_for_file")

    worker.send_signal(signal.SIGTERM)
    (project.directory / "released").touch()

    assert worker.wait(20) == 0
    assert queue.get(job.id).result().state == "completed"


def test_a_task_that_outlasts_the_grace_period_is_released(project, queue):
    job, worker = start_task(project, queue, "wait_forever", "--grace=0")

    worker.send_signal(signal.SIGTERM)

    assert worker.wait(20) == 0
    released = queue.get(job.id).result()
    assert (released.state, released.errors) == ("waiting", [])


def test_a_task_runs_again_after_its_worker_is_killed(project, queue):
    job, first_worker = start_task(project, queue, "wait_for_file")
    wait_until(lambda: queue.get(job.id).result().progress)

    first_worker.kill()
    (project.directory / "released").touch()
    second_worker = project.start("anyworker")
    job.wait().result(20)

    worker_ids = project.evaluate("print(json.dumps(tasks.wait_for_file.get_result('1-default').worker_ids))")
    assert [int(each.split("-")[-2]) for each in worker_ids] == [first_worker.pid, second_worker.pid]


def test_a_persistent_connection_is_reused_until_it_breaks(project, server_database):
    project.configure(server_database | {"CONN_MAX_AGE": None})

    first, second, third = project.evaluate("""
        read = tasks.get_backend_process_id
        results = [read.enqueue(), read.enqueue()]
        tasks.terminate_connection.enqueue()
        results.append(read.enqueue())
        call_command("anyworker", burst=True, concurrency=1)
        print(json.dumps([read.get_result(each.id).return_value for each in results]))
    """)

    assert first == second != third


def test_the_store_uses_the_role_and_the_schema_of_the_settings(project, server_database, postgres_server):
    postgres_server.execute('CREATE ROLE "shop owner"')
    postgres_server.execute(f'ALTER DATABASE {server_database["NAME"]} OWNER TO "shop owner"')
    options = {"assume_role": "shop owner", "isolation_level": 3, "prepare_threshold": 5}
    project.configure(server_database | {"OPTIONS": options}, url_parameters={"schema": "jobs"})

    owner = project.evaluate("""
        from django.db import connection, transaction
        with transaction.atomic(), connection.cursor() as cursor:
            cursor.execute("SELECT 1")
            result = tasks.echo.enqueue()
        result.refresh()
        with connection.cursor() as cursor:
            cursor.execute("SELECT pg_get_userbyid(nspowner) FROM pg_namespace WHERE nspname = 'jobs'")
            print(json.dumps(cursor.fetchone()[0]))
    """)

    assert owner == "shop owner"


def test_a_missing_database_is_reported_without_the_password(project, server_database):
    project.configure(server_database | {"NAME": "missing", "PASSWORD": "secret &=word"})

    output = project.run("anyworker", exit_code=1)

    assert "CommandError" in output
    assert '"missing" does not exist' in output
    assert "secret" not in output


def send_request(port, path, body=None):
    with contextlib.closing(HTTPConnection("127.0.0.1", port, timeout=20)) as connection:
        headers = {"Content-Type": "application/x-www-form-urlencoded"}
        connection.request("POST" if body else "GET", path, body, headers)
        response = connection.getresponse()
        return response.status, json.load(response)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.mark.parametrize("database", ["server", "sqlite"])
def test_the_shop_writes_an_invoice_only_for_a_committed_order(project, database, request):
    shop_directory = project.directory / "shop"
    shutil.copytree(EXAMPLES / "django_shop", shop_directory, ignore=shutil.ignore_patterns("*.db*"))
    project.script = shop_directory / "manage.py"
    if database == "server":
        settings = request.getfixturevalue("server_database")
        project.environment |= {f"PG{name}": str(settings[name]) for name in ("HOST", "PORT", "USER")}
        project.environment["PGDATABASE"] = settings["NAME"]
    project.run("migrate")
    project.start("runserver", "--noreload", f"127.0.0.1:{(port := free_port())}")
    worker = project.start("anyworker")
    wait_until(lambda: is_listening(port))

    refused_status, _ = send_request(port, "/orders", "product=teapot&quantity=6")
    _, order = send_request(port, "/orders", "product=teapot&quantity=2")
    invoice = wait_until(lambda: send_request(port, order["invoice_url"])[1]["invoice"])
    worker.terminate()
    output, _ = worker.communicate(timeout=20)

    assert (refused_status, invoice) == (409, f"Order {order['order']}: 2 x teapot, 49.00 EUR")
    assert (worker.returncode, output.count("state=RUNNING")) == (0, 1), output
