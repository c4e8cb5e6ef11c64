"""Work through a manager, while clients, managers and Redis stop and restart."""

import asyncio
import signal
from contextlib import ExitStack

import processes
import pytest
from bare_client import (
    BareClient,
    build_add,
    build_claim,
    build_publish,
    build_subscribe,
    create_name,
    sign_token,
)

import anyworker as aw
import support
from anyworker.stores import threaded
from anyworker.stores.records import APPENDED, GAP, Event, Feed, Lease, Settlement
from anyworker.stores.remote import connection
from anyworker.stores.remote.protocol import RECONNECT_CLOSE_CODE
from anyworker.stores.requests import (
    CancelJob,
    CountJobs,
    GetJobs,
    RenewLeases,
    SendSignal,
    SettleAndClaim,
    SyncHistory,
)
from anyworker.stores.store import ConnectionLost
from anyworker.stores.urls import open_store
from tools.manager_server import TOKEN, ManagerServer
from tools.redis_server import RedisServer, free_port


@pytest.fixture(autouse=True)
def token(monkeypatch):
    monkeypatch.setenv("ANYWORKER_TOKEN", TOKEN)


@pytest.fixture
def no_leftover_workers():
    """Disabled: a server that a test restarts remains for the next test."""


@pytest.fixture(scope="module")
def redis(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture(scope="module")
def manager(tmp_path_factory, redis):
    with ManagerServer(tmp_path_factory.mktemp("manager"), redis.url) as server:
        yield server
    assert "Traceback" not in server.log.read_text()


def connect_idle_worker(url, queue):
    client = BareClient(url)
    client.call(build_subscribe("work", queue))
    assert not client.call(build_claim(queue)).jobs
    return client


@pytest.mark.parametrize("has_unread_messages", [False, True])
def test_a_clean_close_releases_jobs_at_once_and_costs_no_attempt(manager_url, has_unread_messages):
    name = create_name()
    with aw.Queue(name, manager_url) as queue:
        queue.add_many("t", [1, 2], ["kept", "released"]).result()
        for code in RECONNECT_CLOSE_CODE, 1000:
            with BareClient(manager_url) as client:
                client.call(build_claim(name))
                if has_unread_messages:
                    client.call(build_subscribe("bus", name))
                    client.send([build_publish(name), CountJobs(name)] * 20)
                client.socket.close(code)
        processes.wait_until(lambda: queue.get("released").result().state == "waiting")
        assert (queue.get("released").result().attempts, queue.get("kept").result().state) == (0, "running")


def test_a_clean_close_releases_a_job_that_was_claimed_through_an_earlier_connection(manager_url):
    queue = create_name()
    with BareClient(manager_url) as first:
        first.call(build_add(queue, "job"))
        first.call(request := build_claim(queue))
        with BareClient(manager_url) as second:
            second.call(RenewLeases(queue, [Lease("job", request.claim.token)], 60_000))
        processes.wait_until(lambda: first.call(GetJobs(queue, ["job"]))[0].state == "waiting")


def test_the_fourth_clean_close_with_a_job_counts_as_an_expiry_and_wakes_a_worker(manager_url):
    queue, expiry_counts = create_name(), []
    holder = BareClient(manager_url)
    holder.call(build_add(queue, "job"))
    holder.call(build_claim(queue))
    for _ in range(4):
        successor = connect_idle_worker(manager_url, queue)
        holder.socket.close()
        (holder := successor).receive_events()
        expiry_counts += [job.expiry_count for job in holder.call(build_claim(queue)).jobs]
    holder.socket.close()
    assert expiry_counts == [0, 0, 0, 1]


@pytest.mark.parametrize("fault", ["killed", "frozen"])
def test_a_killed_or_frozen_clients_job_goes_to_another_after_its_lease(manager_url, program, fault):
    with aw.Queue(name := create_name(), manager_url) as queue, BareClient(manager_url) as second:
        job = queue.add("t").result()
        first = program(f"""
            worker = aw.Worker()
            worker.register("t", lambda job: (print("started"), time.sleep(60)))
            worker.run(aw.Queue({name!r}, {manager_url!r}, lease=1))
        """)
        assert first.line() == "started"
        first.process.kill() if fault == "killed" else processes.stop(first.process)
        (record,) = processes.wait_until(lambda: second.call(build_claim(name)).jobs)
        assert (record.id, record.expiry_count) == (job.id, 1)


def test_a_claim_whose_reply_is_lost_is_repeated_and_returns_the_same_jobs(manager_url, monkeypatch):
    store, queue, lost_replies = open_store(manager_url), create_name(), []
    handle_message = connection.Connection._handle_message

    def lose_first_reply(self, message):
        if lost_replies or "first" not in str(message):
            handle_message(self, message)
        else:
            lost_replies.append(message)
            self.abort(ConnectionLost("The connection was reset", was_sent=True))

    monkeypatch.setattr(connection.Connection, "_handle_message", lose_first_reply)
    store.flush().result()  # An open connection would still call the original method once.
    store.submit(build_add(queue, "first", "second")).result()
    request = build_claim(queue)
    request.claim = request.claim._replace(auto_renew=False)
    (record,) = store.submit(request).result().jobs
    store.flush().result()
    assert lost_replies
    assert (record.id, record.run_count) == ("first", 1)


def test_a_job_wakes_one_idle_worker_and_another_only_if_that_does_not_claim(manager_url):
    queue = create_name()
    with ExitStack() as stack, BareClient(manager_url) as producer:
        workers = [stack.enter_context(connect_idle_worker(manager_url, queue)) for _ in range(20)]
        producer.call(build_add(queue, "job"))
        workers[0].receive_events()
        workers[0].call(
            build_claim(queue, types=["another-type"])
        )  # This is not the consumer that was woken.
        workers[1].receive_events()
        assert [job.id for job in workers[1].call(build_claim(queue, 2)).jobs] == ["job"]
        for worker in workers[10:]:  # On a busy machine, the next few may have been woken meanwhile.
            worker.call(CountJobs(queue))
            assert worker.events == []


def test_a_cancellation_reaches_only_the_worker_that_holds_the_job(manager_url):
    queue = create_name()
    with BareClient(manager_url) as holder, BareClient(manager_url) as other:
        holder.call(build_add(queue, "job"))
        holder.call(build_claim(queue))
        for client in holder, other:
            client.call(build_subscribe("work", queue))
        other.call(CancelJob(queue, "job"))
        assert holder.receive_events() == [Event("cancelled", "job", "t")]
        other.call(CountJobs(queue))
        assert other.events == []


def test_a_signal_for_a_running_job_reaches_only_the_worker_that_holds_it(manager_url):
    queue = create_name()
    with BareClient(manager_url) as holder, BareClient(manager_url) as other:
        holder.add_and_claim(queue)
        for client in holder, other:
            client.call(build_subscribe("work", queue))
        other.call(SendSignal(queue, "job", "1"))
        assert holder.receive_events() == [Event(APPENDED, "job", "t")]
        other.call(CountJobs(queue))
        assert other.events == []


def test_a_signal_reaches_a_worker_that_has_read_the_history_through_a_new_connection(manager_url):
    queue = create_name()
    with BareClient(manager_url) as first, BareClient(manager_url) as second:
        second.call(SyncHistory(queue, first.add_and_claim(queue), 0))
        for client in first, second:
            client.call(build_subscribe("work", queue))
        first.call(SendSignal(queue, "job", "1"))
        assert second.receive_events() == [Event(APPENDED, "job", "t")]


def test_a_signal_for_a_suspended_job_wakes_an_idle_worker(manager_url):
    queue = create_name()
    with BareClient(manager_url) as first:
        suspension = Settlement(*first.add_and_claim(queue), "suspend", read_length=0, wake_length=9)
        first.call(SettleAndClaim(queue, [suspension]))
        first.call(build_subscribe("work", queue))
        with connect_idle_worker(manager_url, queue) as second:
            first.call(SendSignal(queue, "job", "1"))
            second.receive_events()
            assert [job.history_length for job in second.call(build_claim(queue)).jobs] == [1]


async def test_a_stopped_worker_does_not_prevent_another_from_being_woken(manager_url):
    name = create_name()
    async with aw.Queue(name, manager_url) as queue, aw.Worker() as stopped:
        stopped.register("t", lambda job: "stopped")
        await stopped.start(queue)
        await (await queue.add("t")).wait()
        with connect_idle_worker(manager_url, name) as other:
            await stopped.stop()
            job = await queue.add("t")
            other.receive_events()
            assert other.call(build_claim(name)).jobs[0].id == job.id


async def test_two_managers_on_one_redis_share_jobs_and_messages(tmp_path, redis, manager):
    name, runs, barrier = create_name(), [], asyncio.Barrier(2)

    async def handle(job):
        runs.append(job.data)
        await barrier.wait()

    with ManagerServer(tmp_path, redis.url) as second:
        queues = [aw.Queue(name, each.url) for each in (manager, second)]
        async with queues[0], queues[1], aw.Worker(1) as first_worker, aw.Worker(1) as second_worker:
            for worker, queue in zip([first_worker, second_worker], queues, strict=True):
                worker.register("t", handle)
                await worker.start(queue)
            await asyncio.gather(*(job.wait() for job in await queues[0].add_many("t", range(20))))
            assert sorted(runs) == list(range(20))
        with connect_idle_worker(second.url, name) as woken, BareClient(manager.url) as producer:
            producer.call(build_add(name, "job"))
            assert woken.receive_events()
        async with aw.Bus(manager.url) as bus, aw.Bus(second.url) as other, other.subscribe(name) as messages:
            await bus.publish(name, 1)
            assert await anext(messages) == (name, 1, False)


@pytest.mark.parametrize("failing", ["manager", "redis"])
async def test_work_resumes_after_restarts_and_a_stall_with_no_duplicate(manager, failing, request, caplog):
    server, runs = request.getfixturevalue(failing), []
    async with aw.Queue(create_name(), manager.url, lease=1) as queue, aw.Worker() as worker:
        worker.register("t", lambda job: runs.append(job.data))
        await worker.start(queue)
        for index in range(2):
            server.kill()
            added = queue.add("t", index, id=str(index))
            server.start()
            await aw.Promise.all_settled([added])  # It fails if the restart is slow.
            await (await queue.add("t", index, id=str(index))).wait()

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(connection, "REPLY_TIMEOUT_SECONDS", 0.3)
            patch.setattr(connection, "CONNECT_TIMEOUT_SECONDS", 0.3)
            patch.setattr(threaded, "RECONNECT_SECONDS", 0)
            await queue.counts()  # No earlier request is now waiting with the long timeout.
            caplog.clear()
            server.process.send_signal(signal.SIGSTOP)
            try:
                for _ in range(2):  # The first ends the connection, so the second needs a new one.
                    with pytest.raises(aw.StoreUnavailable, match="no reply"):
                        await queue.add("t", 2, id="2")
                worker.register("u", print)  # It claims again at once.
                await support.wait_until(lambda: "The store has failed" in caplog.text)
            finally:
                server.process.send_signal(signal.SIGCONT)
        await support.wait_until(lambda: "works again" in caplog.text)
        await (await queue.add("t", 2, id="2")).wait()
        assert runs == [0, 1, 2]
        assert sum((await queue.counts()).values()) == 3


async def test_a_large_request_to_a_frozen_manager_times_out(manager, monkeypatch):
    token = sign_token("add")  # So that it shares no connection with an earlier test.
    async with aw.Queue(create_name(), manager.url, token=token) as queue:
        await queue.counts()
        monkeypatch.setattr(connection, "REPLY_TIMEOUT_SECONDS", 0.2)
        manager.process.send_signal(signal.SIGSTOP)
        try:
            with pytest.raises(aw.StoreUnavailable, match="no reply"):
                await queue.add_many("t", ["x" * 7_000_000] * 2)
        finally:
            manager.process.send_signal(signal.SIGCONT)


@pytest.mark.parametrize("failing", ["manager", "redis"])
async def test_a_subscription_outlives_a_restart_and_reports_the_gap(manager, failing, request):
    server, name, events = request.getfixturevalue(failing), create_name(), []
    store = open_store(manager.url)
    async with aw.Bus(manager.url) as bus, bus.subscribe(name) as messages:
        await store.listen(Feed("bus", name), events.extend)
        server.kill()
        server.start()
        await support.wait_until(lambda: Event(GAP) in events)
        store.unlisten(events.extend)
        await aw.Promise.all([bus.publish(name, index) for index in range(3)])
        assert [(await anext(messages))[1:] for _ in range(3)] == [(0, True), (1, False), (2, False)]


def test_a_manager_that_is_down_gives_store_unavailable():
    with pytest.raises(aw.StoreUnavailable), aw.Queue(store=f"http://127.0.0.1:{free_port()}") as queue:
        queue.counts().result()


@pytest.mark.parametrize("variable", ["https_proxy", "socks_proxy"])
def test_a_manager_on_loopback_is_reached_without_the_proxy(manager_url, monkeypatch, variable):
    for name in "no_proxy", "NO_PROXY":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(variable, f"http://127.0.0.1:{free_port()}")
    for url in manager_url, manager_url.replace("127.0.0.1", "localhost"):
        connection.Connection(url, TOKEN).close()


def test_only_loopback_hosts_bypass_a_proxy():
    hosts = ["127.8.0.1", "[::1]", "LOCALHOST", "app.localhost", "localhost.example", "192.0.2.1"]
    assert [connection.is_loopback(f"http://{host}:1337") for host in hosts] == [True] * 4 + [False] * 2


def test_a_client_works_after_a_fork_and_the_childs_exit_does_not_affect_the_parent(manager_url, program):
    code = f"""
        queue, worker = aw.Queue({create_name()!r}, {manager_url!r}), aw.Worker()
        has_started, may_end, runs = threading.Event(), threading.Event(), []
        worker.register("held", lambda job: (runs.append(job.id), has_started.set(), may_end.wait()))
        worker.register("t", lambda job: job.data + 1)
        worker.start(queue).result()
        held = queue.add("held").result()
        has_started.wait()
        if not (child := os.fork()):
            print(queue.add("t", 1).result().wait().result(20))
            queue.close().result()
            os._exit(0)
        os.waitpid(child, 0)
        may_end.set()
        held.wait().result(20)
        print(len(runs))
        worker.stop().result()
    """
    assert program(code, flags=("-W", "ignore::DeprecationWarning")).output() == ["2", "1"]
