"""`connection=`: a job exists exactly if the caller's transaction commits."""

import asyncio
import os
import random
import subprocess
import sys
import time
from decimal import Decimal

import psycopg
import pytest
import sqlalchemy
import sqlalchemy.ext.asyncio
import sqlalchemy.orm
from psycopg.rows import dict_row

import anyworker as aw
from queue_support import start_tasks, start_worker

PRODUCER = """
import itertools, sys, psycopg, anyworker as aw

server_url, store_url, table, round_number = sys.argv[1:]
queue = aw.Queue("test", store_url)
with psycopg.connect(server_url) as connection:
    for number in itertools.count():
        order_id = f"{round_number}-{number}"
        connection.execute(f"INSERT INTO {table} VALUES (%s)", [order_id])
        queue.add("ship", order_id, connection=connection)
        connection.rollback() if number % 3 == 0 else connection.commit()
        if number == 3:
            print(flush=True)
"""


@pytest.fixture
def store(postgres_server):
    return f"{postgres_server.url}?schema=test_{os.urandom(6).hex()}"


@pytest.fixture
def queue(store):
    with aw.Queue("test", store) as queue:
        yield queue


@pytest.fixture
def connection(postgres_server):
    options = {"row_factory": dict_row, "cursor_factory": psycopg.RawCursor}
    with psycopg.connect(postgres_server.url, **options) as connection:
        yield connection


def get_waiting_data(queue):
    return [job.data for job in queue.jobs("waiting", 10_000).result()]


def get_engine_url(server):
    return server.url.replace("postgresql:", "postgresql+psycopg:")


def check_commit_and_rollback(queue, connection):
    queue.add("job", "rolled back", connection=connection)
    connection.rollback()
    queue.add_many("job", ["100% :a", "b"], connection=connection)
    assert get_waiting_data(queue) == []
    connection.commit()
    assert get_waiting_data(queue) == ["100% :a", "b"]


async def check_async_commit_and_rollback(queue, connection):
    await queue.add("job", "rolled back", connection=connection)
    await connection.rollback()
    await queue.add("job", "committed", connection=connection)
    assert get_waiting_data(queue) == []
    await connection.commit()
    assert get_waiting_data(queue) == ["committed"]


def test_a_psycopg_connection_decides_whether_the_job_exists(queue, connection):
    check_commit_and_rollback(queue, connection)


async def test_an_async_psycopg_connection_decides_whether_the_job_exists(queue, postgres_server):
    async with await psycopg.AsyncConnection.connect(postgres_server.url) as connection:
        await check_async_commit_and_rollback(queue, connection)


@pytest.mark.parametrize("connect", [sqlalchemy.Engine.connect, sqlalchemy.orm.Session])
def test_sqlalchemy_decides_whether_the_job_exists(queue, postgres_server, connect):
    engine = sqlalchemy.create_engine(get_engine_url(postgres_server), poolclass=sqlalchemy.NullPool)
    with connect(engine) as connection:
        check_commit_and_rollback(queue, connection)


async def test_the_current_task_s_scoped_session_decides_whether_the_job_exists(queue, postgres_server):
    extension = sqlalchemy.ext.asyncio
    engine = extension.create_async_engine(get_engine_url(postgres_server), poolclass=sqlalchemy.NullPool)
    session = extension.async_scoped_session(extension.async_sessionmaker(engine), asyncio.current_task)
    await check_async_commit_and_rollback(queue, session)
    await session.remove()


def test_a_rolled_back_savepoint_leaves_no_job(queue, connection):
    with connection.transaction():
        queue.add("job", "outer", connection=connection)
        with connection.transaction(force_rollback=True):
            queue.add("job", "inner", connection=connection)
    assert get_waiting_data(queue) == ["outer"]


async def test_an_open_transaction_delays_no_job_even_with_its_id_or_key(queue, connection):
    connection.isolation_level = psycopg.IsolationLevel.SERIALIZABLE
    queue.add_many("echo", ["late", "late"], ["same", "other"], concurrency_key="key", connection=connection)
    async with await start_worker(queue, echo=lambda job: job.data):
        assert await (await queue.add("echo", "early", "same", concurrency_key="key")).wait() == "early"
        connection.commit()
        assert await (await queue.get("other")).wait() == "late"
    assert (await queue.get("same")).data == "early"


async def test_a_wait_lasts_until_the_transaction_ends(queue, connection):
    @queue.task
    def double(amount: Decimal) -> Decimal:
        return 2 * amount

    in_transaction = double.options(connection=connection)
    async with await start_tasks(queue):
        results = aw.Promise.all([in_transaction.submit(Decimal(1)), in_transaction.map([Decimal(2)])])
        assert await double.submit(Decimal(3)) == 6
        assert not results.done()
        connection.commit()
        assert await results == [2, [4]]
        result = in_transaction.submit(Decimal(1))
        connection.rollback()
        with pytest.raises(aw.Cancelled, match="rolled back"):
            await result


async def test_an_id_gives_an_existing_job_back_and_replaces_a_cancelled_one(queue, connection):
    await queue.add_many("echo", ["old", "old"], ["kept", "replaced"])
    await queue.cancel("replaced")
    kept, replaced = await queue.add_many("echo", ["new", "new"], ["kept", "replaced"], connection=connection)
    result = replaced.wait()
    async with await start_worker(queue, echo=lambda job: job.data):
        assert await kept.wait() == "old"
        connection.commit()
        assert await result == "new"


@pytest.mark.parametrize("end_job", [aw.Queue.cancel, aw.Queue.remove])
def test_a_stale_snapshot_does_not_hide_that_an_id_is_free(queue, connection, end_job):
    queue.add("job", "old", "same").result()
    connection.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
    connection.execute("SELECT 1")
    assert end_job(queue, "same").result()
    queue.add("job", "new", "same", connection=connection).result()
    connection.commit()
    assert get_waiting_data(queue) == ["new"]


def test_a_large_addition_enters_the_queue_in_bounded_parts(queue, store, connection):
    queue.add_many("job", range(2001), connection=connection)
    query = f"SELECT max(cardinality(ids)) AS size FROM {store.rpartition('=')[2]}.staged_addition"
    assert connection.execute(query).fetchone()["size"] == 1000
    connection.commit()
    assert get_waiting_data(queue) == list(range(2001))


def test_a_wrong_call_raises_and_leaves_the_transaction_usable(queue, connection):
    with pytest.raises(aw.SerializationError, match=r"data\['total'\]"):
        queue.add("job", {"total": Decimal(1)}, connection=connection)
    with pytest.raises(TypeError, match="connection must be a connection of psycopg 3"):
        queue.add("job", connection=connection.cursor())
    with pytest.raises(ValueError, match="connection needs a postgresql:// store"):
        aw.Queue("test", "memory://").add("job", connection=connection)
    check_commit_and_rollback(queue, connection)


def test_a_connection_to_another_database_is_refused(queue, store, postgres_server):
    name = f"other_{os.urandom(4).hex()}"
    postgres_server.execute(f"CREATE DATABASE {name}")
    with aw.Queue("test", store.replace("/postgres?", f"/{name}?")) as other_queue:
        other_queue.counts().result()
        refusal = pytest.raises(aw.StoreError, match="database")
        with psycopg.connect(postgres_server.url, dbname=name) as connection, refusal:
            queue.add("job", connection=connection)
        assert get_waiting_data(other_queue) == []


def test_each_committed_row_has_one_job_though_producers_are_killed(queue, store, postgres_server):
    table, generator = f"orders_{os.urandom(4).hex()}", random.Random(1)
    postgres_server.execute(f"CREATE TABLE {table} (id text)")
    command = [sys.executable, "-c", PRODUCER, postgres_server.url, store, table]
    producers = [subprocess.Popen([*command, str(index)], stdout=subprocess.PIPE) for index in range(6)]
    for producer in producers:
        with producer:
            assert producer.stdout.readline()
            time.sleep(generator.uniform(0, 0.02))
            producer.kill()
    postgres_server.execute(f"BEGIN; LOCK {table}; COMMIT")  # Waits for a commit that is under way.
    order_ids = [order_id for (order_id,) in postgres_server.execute(f"SELECT id FROM {table}")]
    assert len(order_ids) >= 12
    assert sorted(get_waiting_data(queue)) == sorted(order_ids)
