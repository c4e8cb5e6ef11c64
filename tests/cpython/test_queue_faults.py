"""Consumer processes that are killed, frozen and stopped, on each durable store."""

import asyncio
import os
import random
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest
from consumer_processes import Consumers

import anyworker as aw

# Only some tests also run on PostgreSQL, to keep the suite short.
on_every_store = pytest.mark.parametrize("url", ["sqlite", "redis", "postgres"], indirect=True)


async def sleep_for_data(job):
    await asyncio.sleep(job.data)


@pytest.fixture
def consumers(url, tmp_path):
    with aw.Queue("test", url) as queue:
        consumers = Consumers(queue, url, tmp_path)
        yield consumers
        consumers.kill_all()


def test_10_000_jobs_with_consumers_killed_at_random_end_with_none_lost(consumers):
    names = [f"job{number}" for number in range(10_000)]
    consumers.queue.add_many("sleep", [0.002] * len(names), names, attempts=20).result()
    generator, processes = random.Random(1), [consumers.start(), consumers.start()]
    for threshold in range(800, 9000, 800):
        consumers.wait_until(lambda threshold=threshold: len(consumers.count_runs()) >= threshold)
        time.sleep(generator.uniform(0, 0.02))
        processes.pop(generator.randrange(2)).kill()
        processes.append(consumers.start())
    consumers.wait_until(consumers.is_drained)
    assert consumers.queue.counts().result()["completed"] == len(names)
    assert set(consumers.count_runs()) == set(names)
    assert len(names) < consumers.count_runs().total() <= len(names) + 11 * 2 * 16


def test_a_consumer_killed_after_any_change_of_state_loses_nothing(consumers):
    """The claim, a step's end, progress, a failure, the second claim and the completion."""
    names = list("123456")
    jobs = [aw.Queue(name, consumers.url).add("steps", id=name, attempts=5).result() for name in names]
    processes = [consumers.start(QUEUE=name, KILL_AFTER_CHANGES=name) for name in names]
    assert [consumer.wait(40) for consumer in processes] == [-signal.SIGKILL] * 6
    for name in names:
        consumers.start(QUEUE=name)
    assert all(job.wait().result(40) > 0 for job in jobs)
    assert [consumers.count_runs()[f"{name}:first"] for name in names] == [1] * 6


def test_500_jobs_of_a_killed_consumer_run_again_within_a_second_of_their_leases_end(consumers):
    lease_seconds, job_count = 2, 500
    consumers.queue.add_many("sleep", [1000] * job_count).result()
    killed = consumers.start(lease_seconds, job_count)
    consumers.wait_until(lambda: len(consumers.count_runs()) == job_count)
    with aw.Worker(job_count) as worker, aw.Queue("test", consumers.url, lease=lease_seconds) as queue:
        worker.register("sleep", sleep_for_data)
        worker.start(queue).result()
        killed.kill()
        killed.wait()
        deadline = datetime.now(UTC) + timedelta(seconds=lease_seconds + 1)
        consumers.wait_until(
            lambda: {job.run_count for job in queue.jobs("running", job_count).result()} == {2}
        )
        jobs = queue.jobs("running", job_count).result()
        worker.stop(0).result()
    assert (len(jobs), {job.attempts for job in jobs}) == (job_count, {1})
    assert max(job.started_at for job in jobs) < deadline


def test_a_handler_that_holds_the_gil_past_its_lease_is_completed(consumers):
    consumers.start(0.4), consumers.start(0.4)
    job = consumers.queue.add("hold_gil", 1).result()
    assert job.wait().result(40) == [None, 0]


def test_a_job_that_kills_every_consumer_fails_and_its_neighbours_do_not(consumers):
    consumers.queue.add_many("sleep", [0.2] * 3, ["a", "b", "c"], attempts=1).result()
    consumers.queue.add("poison", id="poison", attempts=2).result()
    consumers.wait_until(consumers.is_drained, restart_options=[0.5])
    assert [consumers.get_job(name).state for name in "abc"] == ["completed"] * 3
    poison = consumers.get_job("poison")
    assert (poison.state, poison.attempts, consumers.count_runs()["poison"]) == ("failed", 2, 3)
    assert "consumer died" in poison.errors[-1]


def test_a_plain_handler_that_outlasts_its_lease_runs_once_beside_a_second_consumer(consumers):
    consumers.start(), consumers.start()
    consumers.queue.add("block", 3.5, id="slow").result().wait().result(30)
    assert consumers.count_runs() == {"slow": 1}


def test_sigterm_lets_the_short_job_finish_and_releases_the_long_one(consumers):
    consumers.queue.add("block", 1000, id="long").result()
    consumers.queue.add_many("sleep", [1, 0], ["short", "unclaimed"]).result()
    consumer = consumers.start(10, 2)
    consumers.wait_until(lambda: len(consumers.count_runs()) == 2)
    consumer.terminate()
    assert consumer.wait(30) == 0
    outcomes = [(job.state, job.attempts) for job in map(consumers.get_job, ["long", "short", "unclaimed"])]
    assert outcomes == [("waiting", 0), ("completed", 1), ("waiting", 0)]


def test_a_frozen_consumers_late_result_is_refused(consumers):
    job = consumers.queue.add("sleep", 1.4, id="job").result()
    frozen = consumers.start()
    consumers.wait_until(consumers.count_runs)
    with closing(sqlite3.connect(consumers.log.with_name("jobs.db"), timeout=30)) as file:
        file.execute("BEGIN IMMEDIATE")  # Or it might freeze while it holds SQLite's lock.
        frozen.send_signal(signal.SIGSTOP)
        os.waitpid(frozen.pid, os.WUNTRACED)
    with aw.Worker() as worker:
        worker.register("sleep", lambda _: "from the second")
        worker.start(consumers.queue).result()
        assert job.wait().result(30) == "from the second"
    frozen.send_signal(signal.SIGCONT)
    frozen.terminate()
    assert frozen.wait(30) == 0
    assert consumers.get_job("job").value == "from the second"


@on_every_store
def test_writes_finish_before_the_program_ends_and_a_queue_works_after_a_fork(consumers):
    program = f"""
import os, anyworker as aw
queue = aw.Queue("test", {consumers.url!r})
queue.add("t", id="before").result().wait()
if child := os.fork():
    os.wait()
    queue.add("t", id="parent")
else:
    queue.add("t", id="child")
"""
    subprocess.run([sys.executable, "-W", "ignore", "-c", program], check=True, timeout=30)
    assert [job.id for job in consumers.queue.jobs("waiting").result()] == ["before", "child", "parent"]


def run_producer(url, source):
    program = f"import os, signal, threading, anyworker as aw\nqueue = aw.Queue('test', {url!r})\n{source}"
    return subprocess.run(
        [sys.executable, "-c", program], check=True, timeout=40, stdout=subprocess.PIPE
    ).stdout


def test_a_signal_handler_can_wait_for_the_store_while_the_program_is_adding(consumers):
    source = """
added = []
signal.signal(signal.SIGTERM, lambda *_: added.append(queue.add("handler").result()))
for count in range(1, 21):
    threading.Timer(0.005, os.kill, [os.getpid(), signal.SIGTERM]).start()
    while len(added) < count:
        queue.add("loop").result()
"""
    run_producer(consumers.url, source)
    assert len(consumers.queue.jobs("waiting", type="handler").result()) == 20


@on_every_store
def test_ctrl_c_during_an_add_neither_loses_nor_doubles_its_job(consumers):
    source = """
promises = []
for _ in range(30):
    try:
        threading.Timer(0.005, os.kill, [os.getpid(), signal.SIGINT]).start()
        while True:
            promises.append(queue.add("t", len(promises)))
            promises[-1].result()
    except KeyboardInterrupt:
        pass
print(*(promise.result(10).id for promise in promises))
"""
    ids = run_producer(consumers.url, source).decode().split()
    stored_ids = {job.id for job in consumers.queue.jobs("waiting", 10_000).result()}
    assert set(ids) <= stored_ids
    assert len(stored_ids) <= len(ids) + 30  # An interrupt inside `add` itself may leave its job stored.


@on_every_store
def test_a_wait_works_in_a_child_that_was_forked_while_the_parent_was_waiting(consumers):
    source = """
import warnings
warnings.simplefilter("ignore")
cancelled = queue.add("t").result()
cancelled.cancel().result()

def wait_for_ever():
    while True:
        cancelled.wait().catch(bool).result()

threading.Thread(target=wait_for_ever, daemon=True).start()
for _ in range(8):
    cancelled.wait().catch(bool).result()
    if not os.fork():
        signal.alarm(10)
        os._exit(not cancelled.wait().catch(bool).result())
    print(os.wait()[1], flush=True)
os._exit(0)
"""
    assert run_producer(consumers.url, source).split() == [b"0"] * 8


LIFESPAN_PROGRAM = """
import contextlib, time, anyworker as aw

@contextlib.contextmanager
def lifespan():
    yield
    print("exiting", flush=True)
    {}

aw.Worker(lifespan=lifespan).run("memory://", burst=True)
"""


def test_run_raises_if_an_error_has_stopped_the_worker():
    command = [sys.executable, "-c", LIFESPAN_PROGRAM.format("1 / 0")]
    process = subprocess.run(command, capture_output=True, text=True, timeout=30, check=False)
    assert (process.returncode, "ZeroDivisionError" in process.stderr) == (1, True)


def test_repeated_signals_end_a_worker_whose_lifespan_hangs():
    command = [sys.executable, "-c", LIFESPAN_PROGRAM.format("time.sleep(30)")]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        while process.poll() is None:
            process.terminate()
            time.sleep(0.05)
    assert process.returncode == -signal.SIGTERM
