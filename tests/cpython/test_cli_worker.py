"""`anyworker worker`, and the processes that it supervises."""

import os
import signal

import pytest
from bare_client import create_name, sign_token
from processes import wait_for_end, wait_until

import anyworker as aw

APP = """\
import logging, os, subprocess, sys, time
import anyworker as aw

logging.basicConfig(level="INFO")
worker = aw.Worker(concurrency=1)

@worker.register("hold")
def hold(job):
    subprocess.run([sys.executable, "hold.py", job.id], check=True)

@worker.register("block")
async def block(job):
    print("blocking", flush=True)
    time.sleep(100)

@worker.register("fail")
def fail(job):
    logging.info("Got %s", job.data)
    raise ValueError(job.data)

def get_pid(job):
    return os.getpid()

worker.register("time", lambda job: time.perf_counter())
worker.register("pid", get_pid)
worker.register("pooled", get_pid, pool=aw.Pool(1))
"""
TASKS = """\
import os
from decimal import Decimal
import anyworker as aw

queue = aw.Queue(os.environ.get("QUEUE_NAME", "sms"), os.environ.get("QUEUE_URL"))
empty_queue = aw.Queue("empty")

@queue.task
def double(amount: Decimal) -> Decimal:
    return 2 * amount

@queue.workflow
async def quadruple(amount: Decimal) -> Decimal:
    return await double.submit(await double.submit(amount))

worker = aw.Worker()
worker.register_tasks(queue)
"""
HOLD = """\
import os, sys, time
print("holding", flush=True)
while not os.path.exists(sys.argv[1]):
    time.sleep(0.01)
"""


@pytest.fixture
def queue(tmp_path):
    (tmp_path / "app.py").write_text(APP)
    (tmp_path / "tasks.py").write_text(TASKS)
    (tmp_path / "hold.py").write_text(HOLD)
    with aw.Queue("sms", f"sqlite:///{tmp_path}/anyworker.db") as sms:
        yield sms


def start_worker(cli, *arguments):
    return cli("worker", "app:worker", "--queue", "sms", *arguments)


def run_job(queue, job_type):
    return queue.add(job_type).result().wait().result(40)


@pytest.mark.parametrize("signal_source", ["ctrl-c", "systemd"])
def test_a_signal_lets_jobs_finish_and_a_second_releases_them(cli, queue, tmp_path, signal_source):
    quick, _ = queue.add_many("hold", [1, 2], ["quick", "slow"]).result()
    supervisor = start_worker(cli, "--processes", 2, "--grace", "10m").wait_for_output("holding", 2)
    descendants = supervisor.list_descendants()
    if signal_source == "ctrl-c":
        os.killpg(supervisor.process.pid, signal.SIGINT)
    else:
        for process in supervisor.process, *supervisor.process.children():
            process.terminate()
    supervisor.wait_for_output("Stopping")
    (tmp_path / "quick").touch()
    quick.wait().result(40)
    assert queue.get("slow").result().state == "running"
    supervisor.process.terminate()
    assert supervisor.wait_for_exit() == 0
    slow = queue.get("slow").result()
    assert (slow.state, slow.attempts, slow.errors) == ("waiting", 0, [])
    assert "Traceback" not in supervisor.stderr
    wait_for_end(descendants)


def test_a_dead_process_is_restarted_with_backoff_and_handlers_may_use_a_pool(cli, queue):
    supervisor = start_worker(cli)
    for count in 1, 2:
        os.kill(run_job(queue, "pid"), signal.SIGKILL)
        supervisor.wait_for_output("was killed by SIGKILL", count)
    assert "Restarting in 0.5 s" in supervisor.stderr
    assert run_job(queue, "pooled") != run_job(queue, "pid")
    descendants = supervisor.list_descendants()
    supervisor.process.terminate()
    assert supervisor.wait_for_exit() == 0
    assert "not stopped in time" not in supervisor.stderr
    wait_for_end(descendants)


def test_a_stuck_process_outlives_neither_its_grace_nor_its_supervisor(cli, queue):
    queue.add("block").result()
    stopped = start_worker(cli, "--grace", 0).wait_for_output("blocking")
    queue.add("block").result()
    queue.add("hold", id="held").result()
    killed = start_worker(cli, "--processes", 2).wait_for_output("blocking").wait_for_output("holding")
    descendants = stopped.list_descendants() + killed.list_descendants()
    stopped.process.terminate()
    killed.process.kill()
    wait_for_end(descendants)
    assert stopped.wait_for_exit() == 0
    wait_until(lambda: queue.get("held").result().state == "waiting")


def test_several_queues_are_consumed_in_the_order_given(cli, queue):
    with aw.Queue("mail", queue.store) as mail:
        second_job, first_job = mail.add("time").result(), queue.add("time").result()
        start_worker(cli, "--queue", "mail")
        assert first_job.wait().result(40) < second_job.wait().result(40)


def test_a_worker_consumes_the_queue_of_its_tasks_by_default(cli, queue):
    cli("worker", "tasks:worker")
    assert queue.add("quadruple", {"amount": "0.10"}).result().wait().result(40) == "0.40"


def test_a_token_for_only_the_apps_queue_suffices_to_run_its_workflows(cli, queue, manager_url):
    token = sign_token("work", "add", queues=[name := create_name()])
    cli("worker", "tasks:queue", "--store", manager_url, QUEUE_NAME=name, ANYWORKER_TOKEN=token)
    with aw.Queue(name, manager_url, token=token) as remote_queue:
        assert remote_queue.add("quadruple", {"amount": "1"}).result().wait().result(40) == "4"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("tasks:empty_queue", "the Queue 'empty' has no tasks"),
        ("tasks:queue --queue mail", "--queue is for a Worker"),
        ("tasks:worker --keep-count 0", "Pass `keep_count` to that Queue"),
        ("tasks:queue --store sqlite:///other.db", "uses memory://, which differs from --store"),
    ],
)
def test_arguments_that_conflict_with_the_apps_queue_are_refused(cli, queue, arguments, cause):
    assert cause in cli("worker", *arguments.split(), QUEUE_URL="memory://").read_error_line(2)


def test_a_store_that_is_unusable_at_the_start_ends_the_command(cli, queue):
    command = cli("worker", "tasks:queue", QUEUE_URL="sqlite:////dev/null/jobs.db")
    assert "/dev/null/jobs.db" in command.read_error_line(3)


def test_a_job_cannot_put_control_codes_or_entries_in_the_log(cli, queue):
    queue.add("fail", "\x1b[2J\x9b\nforged", attempts=1).result()
    log = start_worker(cli).wait_for_output("forged", 3).stderr
    assert r"Got \u001b[2J\u009b" in log
    assert log.replace("\n", "").isprintable()
    assert "\nforged" not in log


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("\nimport not_installed", "No module named 'not_installed' (%s, line 2)"),
        ("worker = 1", "not an anyworker.Worker"),
        ("import os; os._exit(7)", "exited with code 7"),
    ],
)
def test_an_unusable_app_ends_it_at_once_with_the_cause(cli, tmp_path, code, cause):
    (tmp_path / "app.py").write_text(code)
    assert cause.replace("%s", str(tmp_path / "app.py")) in start_worker(cli).read_error_line(2)
