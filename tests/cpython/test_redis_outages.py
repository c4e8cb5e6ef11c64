"""Restarts, stalls, lost replies, silent networks and failovers."""

import asyncio
import signal
import socket
import threading
import time
from contextlib import suppress

import pytest

import anyworker as aw
from anyworker.stores import threaded
from anyworker.stores.records import Claim, JobOptions
from anyworker.stores.redis import driver, subscriber
from anyworker.stores.redis.routing import create_driver
from anyworker.stores.requests import AddJobs, CountJobs, SettleAndClaim
from anyworker.stores.urls import open_store
from support import wait_until
from tools.redis_server import RedisServer, free_port


@pytest.fixture
def server(tmp_path):
    with RedisServer(tmp_path) as server:
        yield server


class Proxy:
    """Forwards each new connection to `target_port`."""

    def __init__(self, target_port):
        self.target_port = target_port
        self.drops_next_reply = False  # It then closes that connection.
        self._sockets, self._silent_sockets = [], set()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"redis://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def silence_open_connections(self):
        self._silent_sockets.update(self._sockets)

    def close(self):
        for each in self._listener, *self._sockets:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                upstream = socket.create_connection(("127.0.0.1", self.target_port))
                self._sockets += [client, upstream]
                for arguments in (client, upstream, False), (upstream, client, True):
                    threading.Thread(target=self._forward, args=arguments, daemon=True).start()

    def _forward(self, source, destination, is_reply):
        with suppress(OSError):
            while data := source.recv(2**16):
                if is_reply and self.drops_next_reply:
                    self.drops_next_reply = False
                    break
                if source not in self._silent_sockets:
                    destination.sendall(data)
            destination.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def proxy(server):
    yield (proxy := Proxy(server.port))
    proxy.close()


@pytest.fixture
def fail_over(server, proxy, tmp_path):
    """A function that demotes `server`, and gives its address to a new server, which it returns."""
    (directory := tmp_path / "new").mkdir()
    with RedisServer(directory) as new_server:

        def fail_over():
            server.execute("REPLICAOF", "127.0.0.1", new_server.port)
            proxy.target_port = new_server.port
            return new_server

        yield fail_over


def test_a_refused_connection_is_unavailable_at_once(monkeypatch):
    monkeypatch.setattr(threaded, "RECONNECT_SECONDS", 1000)
    url = f"redis://127.0.0.1:{free_port()}"
    with aw.Queue(store=url) as queue, pytest.raises(aw.StoreUnavailable, match="refused"):
        queue.add("t").result(20)


async def test_work_resumes_after_restarts_and_nothing_doubles(server):
    async with aw.Queue(store=server.url, lease=1) as queue, aw.Worker() as worker:
        worker.register("t", lambda job: job.data)
        await worker.start(queue)
        for number in range(3):
            server.kill()
            added = queue.add("t", number)
            server.start()
            assert await (await added).wait() == number
        assert sum((await queue.counts()).values()) == 3


def test_an_add_waits_for_a_server_that_is_loading(tmp_path, monkeypatch):
    """While it loads, Redis reports that it has no append-only file."""
    monkeypatch.setattr(threaded, "RECONNECT_SECONDS", 20)
    with RedisServer(tmp_path, "--key-load-delay", 100) as server, aw.Queue(store=server.url) as queue:
        queue.add("t").result()
        server.execute("EVAL", "for key = 1, 2100 do redis.call('SET', key, key) end", 0)
        server.kill()
        added = queue.add("t")
        server.start()
        assert added.result().state == "waiting"


async def test_a_stall_is_unavailable_and_a_repeated_add_does_not_double(server):
    async with aw.Queue(store=f"{server.url}?socket_timeout=0.5") as queue:
        await queue.add("t")
        server.process.send_signal(signal.SIGSTOP)
        with pytest.raises(aw.StoreUnavailable, match="Timeout"):
            await queue.add("t", id="repeated")
        server.process.send_signal(signal.SIGCONT)
        await queue.add("t", id="repeated")
        assert (await queue.counts())["waiting"] == 2


@pytest.mark.parametrize("data_size", [1, 30_000_000])
def test_try_run_returns_during_a_stall_and_run_completes_its_request_once(server, data_size):
    redis_driver = create_driver(server.url)
    redis_driver.run([AddJobs("q", JobOptions("t"), {"first": "1"})])
    requests = [AddJobs("q", JobOptions("t"), {"second": "1" * data_size}), CountJobs("q")]
    server.process.send_signal(signal.SIGSTOP)
    started_at = time.monotonic()
    assert redis_driver.try_run(requests, 0.01) is None
    assert time.monotonic() - started_at < 10  # The socket's own timeout is 30 seconds.
    server.process.send_signal(signal.SIGCONT)
    added, status = redis_driver.run(requests)
    assert (added.existing_ids, status.counts["waiting"]) == ([], 2)


@pytest.mark.parametrize("command", ["SCRIPT FLUSH", "FLUSHALL"])
def test_an_add_succeeds_after_a_flush(server, command):
    with aw.Queue(store=server.url) as queue:
        queue.add("t").result()
        server.execute(*command.split())
        job = queue.add("t", 1).result()
        assert queue.get(job.id).result().data == 1


async def test_a_result_is_kept_through_an_outage_that_ends_within_the_grace(server, monkeypatch, caplog):
    monkeypatch.setattr(threaded, "RECONNECT_SECONDS", 0)
    async with aw.Queue(store=server.url) as queue, aw.Worker() as worker:
        worker.register("t", lambda job: server.kill())
        job = await queue.add("t")
        await worker.start(queue)
        await wait_until(lambda: "The store has failed" in caplog.text)
        stopped = worker.stop()
        await asyncio.sleep(0.3)
        server.start()
        await stopped
        assert (await queue.get(job.id)).state == "completed"


def test_a_claim_whose_reply_is_lost_returns_the_same_jobs(proxy, monkeypatch):
    monkeypatch.setattr(driver, "STATUS_INTERVAL_SECONDS", 1000)
    store = open_store(proxy.url)
    store.submit(AddJobs("q", JobOptions("t"), dict.fromkeys("abc", "1"))).result()
    proxy.drops_next_reply = True
    result = store.submit(
        SettleAndClaim("q", claim=Claim("token", None, 2, 60_000, auto_renew=False))
    ).result()
    assert not proxy.drops_next_reply
    assert [(job.id, job.attempts) for job in result.jobs] == [("a", 1), ("b", 1)]


async def test_an_add_follows_a_failover(proxy, fail_over):
    async with aw.Queue(store=proxy.url) as queue:
        await queue.add("t")
        new_server = fail_over()
        await queue.add("t", id="after")
        assert new_server.execute("HKEYS", "anyworker:{default}:bodies") == [b"after"]


async def test_a_publisher_follows_a_failover(proxy, fail_over, monkeypatch):
    monkeypatch.setattr(driver, "STATUS_INTERVAL_SECONDS", 0)
    async with aw.Bus(proxy.url) as publisher:
        await publisher.publish("a", 1)
        async with aw.Bus(fail_over().url) as bus, bus.subscribe("a") as messages:
            await publisher.publish("a", 2)
            assert (await anext(messages)).data == 2


async def test_a_subscription_outlives_a_restart_and_reports_the_gap(server, caplog):
    async with aw.Bus(server.url) as bus, bus.subscribe("a") as messages:
        await bus.publish("a", 1)
        assert await anext(messages) == ("a", 1, False)
        server.kill()
        server.start()
        await wait_until(lambda: "may have missed messages" in caplog.text)
        await aw.Promise.all([bus.publish("a", 2), bus.publish("a", 3)])
        assert [await anext(messages), await anext(messages)] == [("a", 2, True), ("a", 3, False)]


async def test_a_subscription_behind_a_silent_proxy_reconnects_and_reports_the_gap(
    server, proxy, monkeypatch, caplog
):
    async with aw.Bus(server.url) as publisher, aw.Bus(proxy.url) as bus, bus.subscribe("a") as messages:
        proxy.silence_open_connections()
        with monkeypatch.context() as patches:
            patches.setattr(subscriber, "PING_INTERVAL_SECONDS", 0.05)
            patches.setattr(subscriber, "REPLY_TIMEOUT_SECONDS", 0.5)
            await wait_until(lambda: "may have missed messages" in caplog.text)
        await publisher.publish("a", 1)
        assert await anext(messages) == ("a", 1, True)


@pytest.mark.parametrize("rule", ["+ping", "-ping"])
async def test_an_idle_subscription_reports_no_gap(server, monkeypatch, rule):
    monkeypatch.setattr(subscriber, "PING_INTERVAL_SECONDS", 0)
    server.execute("ACL", "SETUSER", "default", rule)
    async with aw.Bus(server.url) as bus, bus.subscribe("a") as messages:
        await wait_until(lambda: "cmdstat_ping" in server.execute("INFO", "commandstats"))
        await bus.publish("a", 1)
        assert await anext(messages) == ("a", 1, False)


async def test_messages_that_pile_up_during_a_stall_do_not_disconnect_subscribers(server):
    async with aw.Bus(server.url) as bus, bus.subscribe("small") as messages:
        server.process.send_signal(signal.SIGSTOP)
        published = [bus.publish("large", "x" * 900_000) for _ in range(50)]
        server.process.send_signal(signal.SIGCONT)
        await aw.Promise.all([*published, bus.publish("small", 1)])
        assert await anext(messages) == ("small", 1, False)
