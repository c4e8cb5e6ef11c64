"""A real cluster of three primaries: the store contract, slot migrations and failovers."""

import asyncio
import os

import pytest
from redis_support import PASSWORD, capture_add_error, run_load
from test_store_contract import *  # noqa: F403 - They run here with this file's `store`.

import anyworker as aw
from anyworker.stores.records import Claim, JobOptions
from anyworker.stores.redis.connection import Connection
from anyworker.stores.redis.routing import create_driver
from anyworker.stores.requests import AddJobs, CountJobs, ListQueues, SettleAndClaim, SwapMetadata
from anyworker.stores.store import ConnectionLost
from anyworker.stores.urls import open_store
from support import wait_until
from tools.redis_deployments import RedisCluster
from tools.redis_server import RedisServer, free_port

QUEUE_KEY = "anyworker:{q}:about"
QUEUE_NAMES = ("a", "b", "c")  # One for each node.


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with RedisCluster(tmp_path_factory.mktemp("cluster"), password=PASSWORD) as cluster:
        yield cluster


@pytest.fixture
def store(cluster):
    for node in cluster.nodes:
        node.execute("FLUSHALL")
        node.execute("CONFIG", "RESETSTAT")
    return f"{cluster.url}?client_name={os.urandom(4).hex()}"  # Queues with equal URLs share a store.


@pytest.fixture
def driver(store):
    yield (driver := create_driver(store))
    driver.disconnect()


@pytest.fixture
def set_config(cluster):
    """A function that changes a node's setting until the end of the test."""
    originals = []

    def set_config(node, name, value):
        originals.append((node, node.execute("CONFIG", "GET", name)))
        node.execute("CONFIG", "SET", name, value)

    yield set_config
    for node, setting in originals:
        node.execute("CONFIG", "SET", *setting)


def create_add(job_id, queue="q"):
    return AddJobs(queue, JobOptions("t"), {job_id: "1"})


def has_replied(node, error_code):
    return f"errorstat_{error_code}" in node.execute("INFO", "errorstats")


async def test_queues_on_every_node_are_listed(cluster, store):
    assert len({cluster.get_owner(f"{{{name}}}") for name in QUEUE_NAMES}) == 3
    opened = open_store(store)
    await aw.Promise.all([opened.submit(create_add("job", name)) for name in QUEUE_NAMES])
    assert sorted(await opened.submit(ListQueues(""))) == list(QUEUE_NAMES)


async def test_a_bus_delivers_in_order_between_clients_with_different_seeds(cluster, store):
    other_url = store.replace(str(cluster.nodes[0].port), str(cluster.nodes[1].port))
    async with aw.Bus(store) as publisher, aw.Bus(other_url) as bus, bus.subscribe("a") as messages:
        await aw.Promise.all([publisher.publish("a", number) for number in range(100)])
        assert [(await anext(messages)).data for _ in range(100)] == list(range(100))


def test_an_unsafe_node_refuses_jobs_for_its_own_queues(cluster, driver, set_config):
    set_config(node := cluster.get_owner("{a}"), "appendonly", "no")
    refusal, result = driver.run([create_add("job", "a"), create_add("job", "b")])
    assert f"(node 127.0.0.1:{node.port}) can lose jobs: appendonly" in str(refusal)
    assert result.existing_ids == []


def test_a_full_node_refuses_adds_and_serves_claims_in_the_same_batch(cluster, driver, set_config):
    driver.run([create_add("first")])
    set_config(cluster.get_owner(QUEUE_KEY), "maxmemory", 1)
    refusal, result = driver.run([create_add("second"), SettleAndClaim("q", claim=Claim("t", None, 9, 1000))])
    assert "maxmemory" in str(refusal)
    assert [job.id for job in result.jobs] == ["first"]


# Slot migrations


async def test_no_job_is_lost_in_slot_migrations_under_load(cluster, store):
    async with run_load("q", store) as load:
        for _ in cluster.nodes:
            migration = cluster.start_migration(QUEUE_KEY)
            while migration.move_keys(1):
                await asyncio.sleep(0.02)
            migration.finish()
            await load.wait_for_progress()


async def test_requests_keep_their_order_through_tryagain_ask_and_moved(cluster, store):
    async with aw.Queue("q", store) as queue:
        added = [queue.add("t", 0)]
        await added[0]
        migration = cluster.start_migration(QUEUE_KEY)
        for error_code, advance in ("TRYAGAIN", migration.move_keys), ("ASK", migration.finish):
            added += [queue.add("t", len(added) + offset) for offset in range(10)]
            await wait_until(lambda code=error_code: has_replied(migration.source, code))
            advance()
        await aw.Promise.all([*added, queue.add("t", len(added))])
        assert has_replied(migration.source, "MOVED")
        assert [job.data for job in await queue.jobs("waiting")] == list(range(22))


def test_a_request_does_not_overtake_a_refused_one_when_a_migration_ends_between_them(
    cluster, driver, monkeypatch
):
    def write_in_two_parts(connection, commands):
        head, separator, tail = commands.partition(b"second")
        if separator:
            connection._socket.sendall(head)
            migration.source.execute("PING")  # By its reply, the node has read `head`.
            for node in migration.source, migration.target:
                node.execute("CLUSTER", "SETSLOT", migration.slot, "STABLE")
        write(connection, separator + tail if separator else commands)

    driver.run([create_add("existing")])
    migration, write = cluster.start_migration(QUEUE_KEY), Connection.write
    with monkeypatch.context() as patches:
        patches.setattr(Connection, "write", write_in_two_parts)
        first, second = driver.run([create_add("first"), create_add("second")])
    assert isinstance(first, ConnectionLost) == isinstance(second, ConnectionLost)


def test_a_script_does_not_fail_halfway_in_a_migrating_slot_that_has_all_its_keys(cluster, store, driver):
    """A claim empties the index before it writes the lease there."""
    options = JobOptions("t", headers="{}")
    driver.run([AddJobs("q", options, {"a": "1"}), SwapMetadata("q", "worker", "name", None, "1")])
    migration = cluster.start_migration(QUEUE_KEY)
    assert migration.source.execute("CLUSTER", "COUNTKEYSINSLOT", migration.slot) == 6
    driver.run([SettleAndClaim("q", claim=Claim("token", None, 1, 60_000))])
    migration.finish()
    assert open_store(store).submit(CountJobs("q")).result().counts["waiting"] == 1


async def test_a_migration_delays_no_other_queue(cluster, store):
    async with aw.Queue("q", store) as queue, aw.Queue("other", store) as other_queue:
        migration = cluster.start_migration(QUEUE_KEY)
        added = queue.add("t")
        await other_queue.add("t")
        assert not added.done()
        migration.finish()
        await added


async def test_a_migration_that_outlasts_failover_timeout_is_named(cluster, store):
    migration = cluster.start_migration(QUEUE_KEY)
    async with aw.Queue("q", f"{store}&failover_timeout=0.1") as queue:
        with pytest.raises(aw.StoreUnavailable, match="migration of the hash slot has not ended"):
            await queue.add("t")
    migration.finish()


# URLs


@pytest.mark.parametrize("path", ["", "/1"])
def test_a_plain_url_gets_an_error_that_names_the_cluster_url(cluster, path):
    address = f"127.0.0.1:{cluster.nodes[0].port}"
    for name in QUEUE_NAMES:
        error = capture_add_error(f"redis://:{PASSWORD}@{address}{path}", name)
        assert str(error).endswith(f"Use redis+cluster://{address}")


def test_a_cluster_url_for_a_single_server_gets_an_error_that_names_the_plain_url(tmp_path):
    with RedisServer(tmp_path) as server:
        assert str(capture_add_error(server.url.replace(":", "+cluster:", 1))).endswith(f"Use {server.url}")


def test_a_seed_that_is_down_is_skipped(store):
    with aw.Queue(store=store.replace("@", f"@127.0.0.1:{free_port()},")) as queue:
        assert queue.add("t").result().state == "waiting"


@pytest.mark.parametrize("credentials", ["", f":wrong-{PASSWORD}@"])
def test_a_wrong_or_missing_password_is_unauthorized_and_not_shown(store, credentials):
    assert isinstance(capture_add_error(store.replace(f":{PASSWORD}@", credentials)), aw.Unauthorized)


# This one is last, as it kills a node of the shared cluster.


async def test_no_job_is_lost_when_a_primary_is_killed_under_load(cluster, store):
    name = next(name for name in QUEUE_NAMES if cluster.get_owner(f"{{{name}}}") is cluster.nodes[0])
    async with run_load(name, store):
        cluster.nodes[0].kill()  # It is the URL's only seed.
        cluster.replica.execute("CLUSTER", "FAILOVER", "FORCE")
