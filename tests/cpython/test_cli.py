"""Every command but `worker`."""

import json
import os
import resource
import signal
import socket
import subprocess
from urllib.request import ProxyHandler, Request, build_opener

import pytest
from processes import wait_until

import anyworker as aw
from tools.manager_server import TOKEN
from tools.redis_server import RedisServer, free_port

CONTROL_CODES = "\x1b[2J\x9b\x07\r\u202e"


@pytest.fixture
def queue(tmp_path):
    with aw.Queue(store=f"sqlite:///{tmp_path}/anyworker.db") as queue:
        yield queue


def handle_job(job):
    if job.data == "good":
        return b"sent"
    raise ValueError(job.data)


@pytest.fixture
def worker():
    with aw.Worker() as worker:
        worker.register("send", handle_job)
        yield worker


def test_add_stores_its_options_and_jobs_shows_them(cli, queue):
    added = cli("add", "send", "--delay", "1h", '{"to": "Zoë"}', "--id", "a", "--priority", "-2")
    assert added.read_lines() == ["a"]
    [job] = cli("jobs", "a", "--json").read_records()
    assert (job["type"], job["data"], job["state"], job["priority"]) == ("send", {"to": "Zoë"}, "delayed", -2)
    assert "delayed    1" in cli("jobs").read_lines()


def test_add_stores_a_concurrency_key_and_headers(cli):
    options = ("--concurrency-key", "customer 7", "--header", "a=b=c", "--header", "d=")
    assert cli("add", "send", "--id", "a", *options).read_lines() == ["a"]
    assert {"key        customer 7", 'headers    {"a": "b=c", "d": ""}'} <= set(cli("jobs", "a").read_lines())


def test_a_file_is_added_whole_or_not_at_all_and_listed_by_page(cli, queue, tmp_path):
    (tmp_path / "bad").write_text("1\n2\noops\n")
    (tmp_path / "good").write_text("1\r\n2\r\n3\r\n", "utf-16")
    assert "bad, line 3" in cli("add", "send", "--file", "bad").read_error_line(2)
    with (tmp_path / "good").open() as good:
        ids = cli("add", "send", "-", stdin=good).read_lines()
    assert queue.counts().result()["waiting"] == 3
    page = cli("jobs", "--state", "waiting", "--after", ids[0], "--limit", 1)
    assert page.read_lines() == [f"{ids[1]}  send  2"]


def test_wait_prints_values_and_fails_if_a_job_does(cli, queue, worker, tmp_path):
    worker.start(queue).result()
    (tmp_path / "jobs").write_text('"bad"\n"good"')
    waiting = cli("add", "send", "--file", "jobs", "--wait", "--attempts", 1)
    assert "ValueError: bad" in waiting.read_error_line(1)
    assert json.loads(waiting.stdout) == {"$bytes": "c2VudA=="}


def test_a_failed_job_is_shown_with_its_errors_and_no_control_codes(cli, queue, worker):
    worker.start(queue).result()
    with pytest.raises(aw.JobFailed):
        queue.add("send", CONTROL_CODES, CONTROL_CODES, attempts=1).result().wait().result()
    detail, page, as_json = (
        cli("jobs", CONTROL_CODES),
        cli("jobs", "--state", "failed"),
        cli("jobs", CONTROL_CODES, "--json"),
    )
    assert as_json.read_records()[0]["data"] == CONTROL_CODES
    for command in detail, page, as_json:
        assert r"ValueError: \u001b[2J" in "".join(command.read_lines())
        assert command.stdout.replace("\n", "").isprintable()
    assert "in handle_job" in detail.stdout


def test_retry_takes_ids_or_every_failed_job(cli, queue, worker, caplog):
    caplog.set_level("ERROR", "anyworker")
    jobs = queue.add_many("send", ["bad"] * 102, attempts=1).result()
    worker.start(queue).result()
    aw.Promise.all([job.wait().catch(bool) for job in jobs]).result()
    worker.stop().result()
    partial_retry = cli("retry", "unknown", jobs[0].id)
    assert "'unknown'" in partial_retry.read_error_line(1)
    assert partial_retry.stdout.split() == [jobs[0].id]
    assert set(cli("retry", "--all").read_lines()) == {job.id for job in jobs[1:]}
    assert queue.counts().result()["waiting"] == 102


@pytest.fixture
def suspended_job(queue, worker):
    @queue.workflow
    async def wait_for_approval():
        return await aw.wait_for_signal("approval")

    worker.register(wait_for_approval)
    job = wait_for_approval.enqueue().result()
    worker.start(queue).result()
    wait_until(lambda: queue.get(job.id).result().state == "delayed")
    return job


def test_signal_resumes_a_workflow_with_its_value(cli, suspended_job):
    assert cli("signal", suspended_job.id, "approval", '{"by": "Zoë"}').read_lines() == []
    assert suspended_job.wait().result(20) == {"by": "Zoë"}


def test_jobs_shows_that_a_suspended_workflow_has_no_due_time(cli, suspended_job):
    assert "due        at a signal, or when child jobs finish" in cli("jobs", suspended_job.id).read_lines()


@pytest.mark.parametrize(
    ("arguments", "exit_code", "cause"),
    [
        ("add send {to:1}", 2, "is not JSON"),
        ("add send --delay soon", 2, "--delay"),
        ("add send --queue a --queue b", 2, "--queue: this command accepts it only once"),
        ("add send --header a:b", 2, "expected NAME=VALUE"),
        ("add send --header a=1 --header a=2", 2, "'a' is repeated"),
        ("signal a approval yes", 2, "is not JSON"),
        ("signal a approval", 1, "Cannot signal 'a': it has finished, or is not in the queue 'default'"),
        ("jobs failed", 1, "--state failed"),
    ],
)
def test_bad_input_gets_one_line_with_its_cause(cli, arguments, exit_code, cause):
    assert cause in cli(*arguments.split()).read_error_line(exit_code)


def test_subscribe_escapes_messages_and_ends_quietly_at_ctrl_c_or_a_closed_pipe(cli):
    interrupted, piped = cli("subscribe", "a"), cli("subscribe", "a", stdout=subprocess.PIPE)
    interrupted.wait_for_output("Subscribed")
    piped.wait_for_output("Subscribed").process.stdout.close()
    assert cli("publish", "a:\x1b", '"\\u009b"').read_lines() == []
    interrupted.wait_for_output('a:\\u001b "\\u009b"\n').process.send_signal(signal.SIGINT)
    assert interrupted.read_error_line(130) == piped.read_error_line(141) == "anyworker: Subscribed to 'a'"


def test_a_post_to_the_manager_shows_in_subscribe(cli):
    manager = cli("serve", "--port", 0, "--json").wait_for_output("}\n")
    startup_info = json.loads(manager.stdout)
    url, token = startup_info["dashboard"], startup_info["token"]
    subscriber = cli("subscribe", "prod:*", "--count", 1, "--json", "--store", url, ANYWORKER_TOKEN=token)
    subscriber.wait_for_output("Subscribed")
    headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
    post = Request(f"{url}api/publisher/prod:webapp:users:123", b'{"name": "Ann"}', headers)
    build_opener(ProxyHandler({})).open(post).close()
    assert subscriber.wait_for_exit() == 0
    message = json.loads(subscriber.stdout)
    assert (message["channel"], message["data"]["name"]) == ("prod:webapp:users:123", "Ann")
    manager.process.terminate()
    assert len(manager.read_lines()) == 1


def test_a_manager_hides_its_secrets_and_honours_a_signed_token(cli, tmp_path):
    def allow_few_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 2000))

    url = f"http://127.0.0.1:{(port := free_port())}"
    with RedisServer(tmp_path, "--requirepass", "hunter2") as redis:
        store = redis.url.replace("//", "//:hunter2@")
        manager = cli(
            "serve", "--port", port, "--store", store, ANYWORKER_TOKEN=TOKEN, preexec_fn=allow_few_files
        )
        [token] = cli("token", "--allow", "add,publish", "--queue", "sms", ANYWORKER_TOKEN=TOKEN).read_lines()
        manager.wait_for_output(url).wait_for_output(str(redis.port))
        assert manager.process.rlimit(resource.RLIMIT_NOFILE) == (2000, 2000)
        allowed = cli("add", "send", "--queue", "sms", "--id", "a", "--store", url, ANYWORKER_TOKEN=token)
        refused = cli("add", "send", "--store", url, ANYWORKER_TOKEN=token)
        (tmp_path / "app.py").write_text("import anyworker\nworker = anyworker.Worker()")
        unauthorized_worker = cli(
            "worker", "app:worker", "--queue", "sms", "--store", url, ANYWORKER_TOKEN=token
        )
        assert "allows work" in unauthorized_worker.read_error_line(3)
        assert allowed.read_lines() == ["a"]
        assert "not for the queue 'default'" in refused.read_error_line(3)
        manager.process.send_signal(signal.SIGINT)
        printed = "".join(manager.read_lines())
    assert TOKEN not in printed
    assert "hunter2" not in printed


def test_subscribe_reports_a_gap(cli, tmp_path):
    with RedisServer(tmp_path) as redis:
        subscriber = cli("subscribe", "a", "--store", redis.url).wait_for_output("Subscribed")
        redis.kill()
        redis.start()
        subscriber.wait_for_output("may have missed messages")
    assert subscriber.stdout == ""


def test_serve_names_a_busy_port_an_unusable_store_or_a_missing_extra(cli, tmp_path):
    (hidden := tmp_path / "hidden").mkdir()
    (hidden / "fastapi.py").write_text("raise ModuleNotFoundError(name='fastapi')")
    path = os.pathsep.join([str(hidden), os.environ.get("PYTHONPATH", "")])
    without_extra = cli("serve", "--port", 0, PYTHONPATH=path)
    with_bad_store = cli("serve", "--port", 0, "--store", "sqlite:////dev/null/jobs.db")
    with socket.create_server(("127.0.0.1", 0)) as busy_socket:
        assert "already in use" in cli("serve", "--port", busy_socket.getsockname()[1]).read_error_line(3)
    assert "/dev/null/jobs.db" in with_bad_store.read_error_line(3)
    assert "anyworker[server]" in without_extra.read_error_line(3)
