"""The command line and the manager on a PostgreSQL store, as a role with a password and few privileges."""

import json

import pytest

import anyworker as aw
from tools.manager_server import TOKEN
from tools.postgres_server import PASSWORD_USER

PASSWORD = "hunter2"
APP = """\
import anyworker
worker = anyworker.Worker()
worker.register("double", lambda job: 2 * job.data)
"""


@pytest.fixture(scope="module")
def url(postgres_server):
    postgres_server.execute(f"CREATE ROLE {PASSWORD_USER} LOGIN PASSWORD '{PASSWORD}'")
    postgres_server.execute(f"CREATE SCHEMA commands AUTHORIZATION {PASSWORD_USER}")
    return postgres_server.url.replace("postgres@", f"{PASSWORD_USER}:{PASSWORD}@") + "?schema=commands"


def test_a_worker_runs_a_job_from_add_and_neither_prints_the_password(cli, url, tmp_path):
    (tmp_path / "app.py").write_text(APP)
    worker = cli("worker", "app:worker", "--store", url)
    assert cli("add", "double", 21, "--wait", "--store", url).read_lines() == ["42"]
    worker.process.terminate()
    assert worker.wait_for_exit() == 0
    assert PASSWORD not in worker.stdout + worker.stderr


async def test_a_manager_serves_jobs_and_messages_and_does_not_print_the_password(cli, url):
    manager = cli("serve", "--port", 0, "--json", "--store", url, ANYWORKER_TOKEN=TOKEN).wait_for_output(
        "}\n"
    )
    manager_url = json.loads(manager.stdout)["dashboard"]
    async with (
        aw.Queue("managed", manager_url, token=TOKEN) as queue,
        aw.Bus(manager_url, token=TOKEN) as bus,
        bus.subscribe("a") as messages,
        aw.Worker() as worker,
    ):
        worker.register("publish", lambda job: bus.publish("a", job.data).result())
        await worker.start(queue)
        await (await queue.add("publish", 1)).wait()
        assert (await anext(messages)).data == 1
    manager.process.terminate()
    assert PASSWORD not in "".join(manager.read_lines())


@pytest.mark.parametrize("command", [("jobs",), ("subscribe", "a")], ids=" ".join)
def test_a_wrong_password_is_reported_in_one_line_that_omits_it(cli, url, command):
    line = cli(*command, "--store", url.replace(PASSWORD, "hunter3")).read_error_line(3)
    assert "password authentication failed" in line
    assert "hunter3" not in line
