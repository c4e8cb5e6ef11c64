"""A real primary with two replicas and three Sentinels."""

import asyncio
import signal

import pytest
from redis_support import PASSWORD, capture_add_error, run_load

import anyworker as aw
from anyworker.stores.redis import replication, routing
from anyworker.stores.redis.scripts import BUS_NAME, get_channel
from support import wait_until
from tools.redis_deployments import SERVICE, SentinelDeployment
from tools.redis_server import free_port


def start_deployment(tmp_path_factory):
    with SentinelDeployment(tmp_path_factory.mktemp("sentinel"), password=PASSWORD) as deployment:
        yield deployment


deployment = pytest.fixture(start_deployment, name="deployment")
shared_deployment = pytest.fixture(start_deployment, scope="module", name="shared_deployment")


# Failovers


async def test_no_job_is_lost_when_the_primary_is_killed_under_load(deployment):
    async with run_load("q", deployment.url):
        deployment.sentinels[0].kill()  # It is the only one in the URL.
        deployment.kill_primary()


async def test_a_forced_failover_loses_no_job_although_the_old_primary_stays_up(deployment):
    """Producers that are busy, idle or new at the promotion find out in different ways."""
    url = deployment.url
    async with (
        run_load("q", url),
        aw.Queue("idle", f"{url}&client_name=idle") as idle_queue,
        aw.Queue("new", f"{url}&client_name=new") as new_queue,
    ):
        await idle_queue.add("t")
        deployment.force_failover()
        await wait_until(deployment.get_promoted_replica)
        await aw.Promise.all([queue.add("t", id="late") for queue in (idle_queue, new_queue)])
        for name in "idle", "new":
            assert deployment.get_promoted_replica().execute(
                "HEXISTS", f"anyworker:{{{name}}}:records", "late"
            )
        assert deployment.primary.execute("ROLE")[0] == b"master"


async def test_subscriptions_from_before_and_during_a_failover_reach_the_new_primary(deployment, monkeypatch):
    monkeypatch.setattr(routing, "SUBSCRIPTION_CHECK_SECONDS", 0)
    channel = get_channel(0, BUS_NAME)
    async with aw.Bus(deployment.url) as bus, bus.subscribe("a") as messages:
        deployment.force_failover()
        async with (
            aw.Bus(f"{deployment.url}&client_name=new") as new_bus,
            new_bus.subscribe("a") as new_messages,
        ):
            new_primary = deployment.get_promoted_replica()
            await wait_until(lambda: new_primary.execute("PUBSUB", "NUMSUB", channel)[1] == 2)
            assert deployment.primary.execute("ROLE")[0] == b"master"
            await bus.publish("a", 1)
            assert await anext(messages) == ("a", 1, True)
            assert (await anext(new_messages)).data == 1


# Replicas


@pytest.fixture
def stop_replica(shared_deployment):
    """A function that suspends one replica until the end of the test, and returns its process."""
    process = shared_deployment.replicas[0].process
    yield lambda: process.send_signal(signal.SIGSTOP) or process
    process.send_signal(signal.SIGCONT)


async def test_an_add_waits_for_every_replica(shared_deployment, stop_replica, monkeypatch):
    monkeypatch.setattr(replication, "MAX_LAG_SECONDS", 1000)
    async with aw.Queue(store=shared_deployment.url) as queue:
        await queue.add("t")
        process = stop_replica()
        added = queue.add("t")
        await asyncio.sleep(0.4)
        assert not added.done()
        process.send_signal(signal.SIGCONT)
        await added


async def test_the_url_can_disable_the_wait_for_replicas(shared_deployment):
    shared_deployment.primary.execute("CONFIG", "RESETSTAT")
    async with aw.Queue(store=f"{shared_deployment.url}&wait_for_replicas=false") as queue:
        await queue.add("t")
    assert "cmdstat_wait" not in shared_deployment.primary.execute("INFO", "commandstats")


async def test_a_silent_replica_is_not_awaited_while_another_answers(
    shared_deployment, stop_replica, monkeypatch
):
    monkeypatch.setattr(replication, "MAX_LAG_SECONDS", 0)
    async with aw.Queue(store=shared_deployment.url) as queue:
        await queue.add("t")
        stop_replica()
        assert (await queue.add("t")).state == "waiting"


def test_a_forbidden_wait_names_the_option(shared_deployment):
    shared_deployment.primary.execute("ACL", "SETUSER", "app", "on", f">{PASSWORD}", "~*", "+@all", "-wait")
    error = capture_add_error(shared_deployment.url.replace("//", "//app"))
    assert isinstance(error, aw.Unauthorized)
    assert "wait_for_replicas=false" in str(error)


# URLs


def test_the_path_selects_the_database(shared_deployment):
    with aw.Queue("q", shared_deployment.url.replace("?", "/3?")) as queue:
        queue.add("t").result()
    assert "db3" in shared_deployment.primary.execute("INFO", "keyspace")


def test_a_sentinel_that_is_down_is_skipped(shared_deployment):
    with aw.Queue(store=shared_deployment.url.replace("@", f"@127.0.0.1:{free_port()},")) as queue:
        assert queue.add("t").result().state == "waiting"


def test_an_unknown_service_is_named(shared_deployment):
    assert "monitors no service 'typo'" in str(
        capture_add_error(shared_deployment.url.replace(SERVICE, "typo"))
    )


@pytest.mark.parametrize("suffix", ["@", "-sentinel"])
def test_a_wrong_password_is_unauthorized(shared_deployment, suffix):
    assert isinstance(capture_add_error(shared_deployment.url.replace(suffix, f"x{suffix}")), aw.Unauthorized)


@pytest.mark.parametrize("database", [0, 1])
async def test_a_plain_url_gets_an_error_that_names_the_sentinel_url(shared_deployment, database):
    sentinel = shared_deployment.sentinels[0]
    url = f"redis://:{sentinel.password}@127.0.0.1:{sentinel.port}/{database}"
    expected = f"Use redis+sentinel://127.0.0.1:{sentinel.port}/SERVICE/{database}"
    assert expected in str(capture_add_error(url))
    with pytest.raises(aw.StoreError, match="is a Sentinel"):
        async with aw.Bus(url) as bus, bus.subscribe("a"):
            pass


def test_a_sentinel_url_for_a_primary_gets_an_error_that_names_the_plain_url(shared_deployment):
    address = f"127.0.0.1:{shared_deployment.primary.port}"
    error = capture_add_error(f"redis+sentinel://{address}/{SERVICE}?sentinel_password={PASSWORD}")
    assert str(error).endswith(f"Use redis://{address}")
