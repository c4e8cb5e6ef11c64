"""The PostgreSQL store behind a real PgBouncer."""

import asyncio
import os
from contextlib import ExitStack

import psycopg
import pytest

import anyworker as aw
from anyworker.queue import claimer
from anyworker.stores import event_thread
from anyworker.stores.postgres import subscriber
from anyworker.stores.postgres.server import Server
from support import wait_until
from tools.postgres_server import PgBouncer


@pytest.fixture(scope="module")
def pgbouncer(postgres_server):
    with PgBouncer(postgres_server) as pgbouncer:
        list_listening_channels(pgbouncer)  # It fills the pool, so that transactions rotate through it.
        yield pgbouncer


@pytest.fixture
def url(pgbouncer, monkeypatch):
    monkeypatch.setattr(subscriber, "POOLED_POLL_SECONDS", 0.02)
    return f"{pgbouncer.url}?schema=test_{os.urandom(6).hex()}"


def list_listening_channels(pgbouncer):
    """Those of every pooled connection, each of which is held by an open transaction."""
    with ExitStack() as stack:
        connections = [
            stack.enter_context(psycopg.connect(pgbouncer.url)) for _ in range(PgBouncer.POOL_SIZE)
        ]
        query = "SELECT pg_listening_channels()"
        return [channel for connection in connections for (channel,) in connection.execute(query)]


async def test_two_workers_run_each_job_once(url):
    runs = []
    async with (
        aw.Queue(store=url) as queue,
        aw.Queue(store=f"{url}&application_name=second") as second_queue,
        aw.Worker(4) as worker,
        aw.Worker(4) as second_worker,
    ):
        for each in worker, second_worker:
            each.register("t", lambda job: runs.append(job.data))
        await aw.Promise.all([worker.start(queue), second_worker.start(second_queue)])
        jobs = [await queue.add("t", number) for number in range(100)]
        await aw.Promise.all([job.wait() for job in jobs])
    assert sorted(runs) == list(range(100))


async def test_a_workflow_with_children_a_step_and_a_signal_completes(url):
    async with aw.Queue(store=url) as queue, aw.Worker() as worker:

        @queue.task
        async def compute_square(number: int) -> int:
            return number**2

        @queue.workflow
        async def sum_squares(count: int) -> int:
            total = await aw.run_step(sum, await compute_square.map(range(count)))
            return total + await aw.wait_for_signal("offset")

        worker.register_tasks(queue)
        await worker.start(queue)
        job = await sum_squares.enqueue(4)
        await job.send_signal("offset", 100)
        assert await job.wait() == 114


async def test_a_worker_and_a_wait_do_not_depend_on_their_fallback_polls(url, monkeypatch):
    monkeypatch.setattr(event_thread, "POLL_SECONDS", 1000)
    monkeypatch.setattr(claimer, "MAX_POLL_SECONDS", 1000)
    async with (
        aw.Queue(store=url, lease=1000) as queue,
        aw.Queue(store=f"{url}&application_name=producer") as producer,
        aw.Worker() as worker,
    ):
        worker.register("t", lambda job: job.data)
        await worker.start(queue)
        for number in range(2):
            assert await asyncio.wait_for((await producer.add("t", number)).wait(), 10) == number
        monkeypatch.undo()


async def test_a_subscription_fails_and_names_the_remedy(url):
    async with aw.Bus(url) as bus:
        with pytest.raises(aw.StoreError, match=r"transaction mode.*listen_port="):
            await bus.listen("a")


async def test_transaction_mode_is_detected_even_if_backend_pids_do_not_reveal_it(
    postgres_server, monkeypatch
):
    monkeypatch.setattr(subscriber, "PID_PROBE_COUNT", 0)
    monkeypatch.setattr(subscriber, "NOTIFY_PROBE_SECONDS", 0.2)
    with PgBouncer(postgres_server) as pgbouncer:  # The probe may leave a LISTEN in its pool.
        list_listening_channels(pgbouncer)
        async with aw.Bus(pgbouncer.url) as bus:
            with pytest.raises(aw.StoreError, match="transaction mode"):
                await bus.listen("a")


async def test_a_worker_logs_that_it_polls(url, caplog):
    async with aw.Queue(store=url) as queue, aw.Worker() as worker:
        worker.register("t", print)
        await worker.start(queue)
        await wait_until(lambda: f"{queue.store}: queues poll" in caplog.text)


def test_a_pooler_is_probed_once_for_each_store(url):
    server = Server(url)
    subscriber.PostgresSubscriber(server).close()
    server.connect = lambda **_: pytest.fail("The second subscriber has connected")
    subscriber.PostgresSubscriber(server).close()


async def test_a_worker_leaves_no_listen_on_a_pooled_connection(url, pgbouncer):
    async with aw.Queue(store=url) as queue, aw.Worker() as worker:
        worker.register("t", print)
        await worker.start(queue)
        assert list_listening_channels(pgbouncer) == []


async def test_a_subscription_bypasses_the_pooler_with_listen_host_and_listen_port(url, postgres_server):
    url += f"&listen_host=127.0.0.1&listen_port={postgres_server.port}"
    async with aw.Bus(url) as bus, bus.subscribe("a") as messages:
        await bus.publish("a", "x" * 20_000)
        assert (await anext(messages)).data == "x" * 20_000


async def test_a_subscription_works_in_session_mode(pgbouncer):
    async with aw.Bus(f"{pgbouncer.session_url}?schema=session_mode") as bus, bus.subscribe("a") as messages:
        await bus.publish("a", 1)
        assert await anext(messages) == ("a", 1, False)
