"""Crashes and restarts of PostgreSQL, and connections that go silent."""

import asyncio
import os
import random

import psutil
import pytest
from consumer_processes import Consumers

import anyworker as aw
from anyworker.stores import threaded
from anyworker.stores.postgres import subscriber
from support import wait_until
from tools.postgres_server import PostgresServer


@pytest.fixture(scope="module")
def server():
    """A killed process loses nothing that it has written, so these tests need no fsync."""
    with PostgresServer(fsync="off") as server:
        yield server


@pytest.fixture
def url(server, monkeypatch):
    monkeypatch.setattr(threaded, "RECONNECT_SECONDS", 30)  # Recovery is slow on a busy machine.
    name = f"test_{os.urandom(6).hex()}"
    return f"{server.url}?schema={name}&application_name={name}"


def restart_server(server):
    server.kill()
    server.start()


def test_10_000_jobs_end_with_none_lost_while_consumers_and_postgres_are_killed(server, url, tmp_path):
    ids, generator = [f"job{number}" for number in range(10_000)], random.Random(1)
    with aw.Queue("test", url) as queue:
        consumers = Consumers(queue, url, tmp_path)
        try:
            queue.add_many("sleep", [0.002] * len(ids), ids, attempts=20).result()
            restart_server(server)
            processes = [consumers.start(1, 64), consumers.start(1, 64)]
            for index, threshold in enumerate(range(1000, 9000, 1000)):
                consumers.wait_until(lambda threshold=threshold: len(consumers.count_runs()) >= threshold)
                if index % 3 == 1:
                    restart_server(server)
                processes.pop(generator.randrange(2)).kill()
                processes.append(consumers.start(1, 64))
            consumers.wait_until(consumers.is_drained)
        finally:
            consumers.kill_all()
        jobs = queue.jobs("completed", len(ids)).result()
    assert {job.id: job.value for job in jobs} == {job_id: job_id for job_id in ids}
    assert set(consumers.count_runs()) == set(ids)


async def test_a_worker_resumes_after_restarts_and_no_add_is_doubled(server, url):
    async with aw.Queue(store=url, lease=1) as queue, aw.Worker() as worker:
        worker.register("t", lambda job: job.data)
        await worker.start(queue)
        for number in range(2):
            server.kill()
            added = queue.add("t", number)
            server.start()
            assert await (await added).wait() == number
        assert sum((await queue.counts()).values()) == 2


async def test_a_wait_and_a_running_job_outlive_a_restart(server, url):
    async def restart_and_return(job):
        await asyncio.to_thread(restart_server, server)
        return job.run_count

    async with aw.Queue(store=url) as queue, aw.Worker() as worker:
        result = (await queue.add("t")).wait()
        worker.register("t", restart_and_return)
        await worker.start(queue)
        assert await result == 1


async def test_a_subscription_outlives_a_restart_and_reports_the_gap(server, url, caplog):
    async with aw.Bus(url) as bus, bus.subscribe("a") as messages:
        restart_server(server)
        await wait_until(lambda: "may have missed messages" in caplog.text)
        await aw.Promise.all([bus.publish("a", 1), bus.publish("a", 2)])
        assert [await anext(messages), await anext(messages)] == [("a", 1, True), ("a", 2, False)]


def list_backend_pids(server, url, last_query_pattern):
    query = "SELECT pid FROM pg_stat_activity WHERE application_name = %s AND query LIKE %s"
    return [pid for (pid,) in server.execute(query, [url.rpartition("=")[2], last_query_pattern])]


async def test_a_subscription_whose_backend_is_frozen_reconnects_and_reports_the_gap(
    server, url, monkeypatch, caplog
):
    monkeypatch.setattr(subscriber, "PING_INTERVAL_SECONDS", 1000)
    async with aw.Bus(url) as bus, bus.subscribe("a") as messages:
        [backend] = map(psutil.Process, list_backend_pids(server, url, "LISTEN %"))
        backend.suspend()
        try:
            with monkeypatch.context() as patches:
                patches.setattr(subscriber, "REPLY_TIMEOUT_SECONDS", 0.3)
                patches.setattr(subscriber, "PING_INTERVAL_SECONDS", 0)
                await wait_until(lambda: "may have missed messages" in caplog.text)
        finally:
            backend.resume()
        await bus.publish("a", 1)
        assert await anext(messages) == ("a", 1, True)


async def test_an_idle_subscription_pings_and_reports_no_gap(server, url, monkeypatch):
    monkeypatch.setattr(subscriber, "PING_INTERVAL_SECONDS", 0)
    async with aw.Bus(url) as bus, bus.subscribe("a") as messages:
        await wait_until(lambda: list_backend_pids(server, url, "SELECT 1"))
        await bus.publish("a", 1)
        assert await anext(messages) == ("a", 1, False)
