"""Who may connect to a manager's WebSocket, and what each token may do there."""

import asyncio
import logging
import socket
import time

import jwt
import pytest
from bare_client import (
    BareClient,
    build_add,
    build_children,
    build_claim,
    build_publish,
    build_step,
    build_subscribe,
    create_name,
    sign_token,
)
from websockets import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

import anyworker as aw
from anyworker.server.access import ACTIONS, Grant
from anyworker.server.client import Client
from anyworker.server.subscriptions import Subscriptions
from anyworker.server.time_slices import TimeSlicer
from anyworker.stores import requests
from anyworker.stores.records import (
    DEFAULT_KEEP_MS,
    FORMAT,
    LEASE_ENDED,
    UNAUTHORIZED,
    Event,
    Feed,
    Lease,
    Settlement,
)
from anyworker.stores.remote.protocol import get_socket_url
from anyworker.stores.urls import open_store
from support import wait_until
from tools.manager_server import TOKEN

REQUESTS = [  # With the actions, besides admin, that allow each.
    (build_add("mine", "job"), {"add"}),
    (requests.SendSignal("mine", "job", "1"), {"signal"}),
    (requests.GetJobs("mine", ["job"], ["history"]), set()),
    (requests.GetJobs("mine", ["job"]), {"add", "work"}),
    (requests.CountJobs("mine"), {"add", "work"}),
    (build_subscribe("jobs", "mine"), {"add", "work"}),
    (build_subscribe("work", "mine"), {"work"}),
    (build_claim("mine"), {"work"}),
    (requests.RenewLeases("mine", [Lease("job", "x")], 1000), {"work"}),
    (requests.UpdateJob("mine", Lease("job", "x"), progress="1"), {"work"}),
    (build_step("mine"), {"work"}),
    (build_step("mine", build_children("child")), set()),
    (requests.PruneJobs("mine", DEFAULT_KEEP_MS, None, 10), {"work"}),
    (requests.PruneJobs("mine", None, None, 10), {"work"}),
    (requests.PruneJobs("mine", DEFAULT_KEEP_MS - 1, None, 10), set()),
    (requests.PruneJobs("mine", DEFAULT_KEEP_MS, 0, 10), set()),
    (requests.CancelJob("mine", "job"), set()),
    (requests.RetryJob("mine", "job"), set()),
    (requests.RemoveJob("mine", "job"), set()),
    (requests.PurgeJobs("mine", "failed", 10), set()),
    (requests.ListJobs("mine", "waiting", 10), set()),
    (requests.SetPaused("mine", False), set()),
    (requests.SwapMetadata("mine", "schedule", "name", None, None), set()),
    (build_publish("mine%3Anews"), {"publish"}),
    (build_subscribe("bus", "mine%3A%2A"), {"subscribe"}),
]
IDLE_PREFIXES = [b"", b"GET /health HTTP/1.1\r\n", b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n"]


@pytest.fixture(scope="module", autouse=True)
def silent_client(lasting_manager):
    """It connects first, so that its deadline passes while the other tests run."""
    with BareClient(lasting_manager.url, None) as client:
        yield client


@pytest.fixture(scope="module", autouse=True)
def idle_sockets(lasting_manager):
    """As `silent_client`. Each has sent one of IDLE_PREFIXES."""
    sockets = [socket.create_connection(("127.0.0.1", lasting_manager.port), 20) for _ in IDLE_PREFIXES]
    for each, prefix in zip(sockets, IDLE_PREFIXES, strict=True):
        each.sendall(prefix)
    sockets[-1].recv(4096)
    sockets[-1].sendall(b"GET /")  # This cancels uvicorn's own keep-alive timer.
    yield sockets
    for each in sockets:
        each.close()


def test_a_missing_wrong_or_expired_token_gets_401(manager_url, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: 1e9)
        expired_token = sign_token("admin")
    claims = {"actions": ["admin"], "queues": None, "channels": None, "exp": 2**32}
    wrong_tokens = ["", TOKEN[:-1], f"{TOKEN}x", jwt.encode(claims, None, "none")]
    wrong_tokens.append(sign_token("admin", admin_token="another-managers-token"))
    for message, reason in [
        *(({"token": each, "format": FORMAT}, "A token is needed") for each in (None, 1, [TOKEN], "é")),
        ([requests.CountJobs("q")], "A token is needed"),
        *(({"token": each, "format": FORMAT}, "The token is wrong") for each in wrong_tokens),
        ({"token": expired_token, "format": FORMAT}, "The token has expired"),
    ]:
        with BareClient(manager_url, None) as client:
            client.send(message)
            assert client.receive_close() == (4401, reason)


async def test_an_expiring_token_ends_its_connection_subscriptions_and_waits(manager_url, caplog):
    """One test, since each expiry takes seconds."""
    token = sign_token("add", "subscribe", "work", seconds=3)
    async with (
        aw.Queue(create_name(), manager_url, token=token) as queue,
        aw.Bus(manager_url, token=token) as bus,
        aw.Worker() as worker,
    ):
        with BareClient(manager_url, token) as client:
            await worker.start(queue)
            for promise in (await queue.add("unhandled")).wait(), bus.listen("a"):
                with pytest.raises(aw.Unauthorized, match="expired"):
                    await promise
            assert client.receive_close() == (4401, "The token has expired")
        worker.register("t", print)  # It claims again at once.
        await wait_until(lambda: "The token has expired (401)" in caplog.text)


@pytest.mark.parametrize("action", ACTIONS)
def test_an_action_allows_only_its_own_requests_and_only_within_its_scope(manager_url, action):
    for scope, is_covered in (None, True), (["other", "mine"], True), (["other", "min", "mine2"], False):
        with BareClient(manager_url, sign_token(action, queues=scope, channels=scope)) as client:
            for request, actions in REQUESTS:
                is_allowed = is_covered and action in {"admin", *actions}
                assert client.try_call(request)[0] == (200 if is_allowed else 403), (scope, request)


def test_a_token_that_allows_work_and_add_may_add_children(manager_url):
    queue = create_name()
    with BareClient(manager_url, sign_token("work", "add", queues=[queue])) as client:
        client.call(build_step(queue, build_children("child"), lease=client.add_and_claim(queue)))
        assert client.call(requests.GetJobs(queue, ["child"]))[0].parent_id == "job"


def test_only_an_admin_lists_queues_and_only_those_in_its_scope(manager_url):
    visible, hidden = create_name(), create_name()
    with BareClient(manager_url) as admin:
        for queue in visible, hidden:
            admin.call(build_add(queue, "job"))
    with BareClient(manager_url, sign_token("admin", queues=[visible])) as scoped_admin:
        assert scoped_admin.call(requests.ListQueues("")) == [visible]
    with BareClient(manager_url, sign_token(*ACTIONS[:-1])) as client:
        assert client.try_call(requests.ListQueues(""))[0] == 403


def test_a_work_token_can_neither_change_nor_learn_another_consumers_lease(manager_url):
    queue = create_name()
    with BareClient(manager_url) as holder, BareClient(manager_url, sign_token("work")) as other:
        for kind in "jobs", "work":
            other.call(build_subscribe(kind, queue))
        holder.call(build_add(queue, "job"))
        (record,) = holder.call(claim_request := build_claim(queue)).jobs
        lease = Lease("job", "another-token")
        assert other.call(requests.SettleAndClaim(queue, [Settlement(*lease, "drop")])).refused_ids == ["job"]
        assert other.call(requests.UpdateJob(queue, lease, progress="1")) is False
        assert other.call(build_step(queue, lease=lease)) is None
        assert other.call(requests.RenewLeases(queue, [lease], 0)) == ["lost"]
        assert other.call(requests.GetJobs(queue, ["job"], ["data"])) == [record]
        reply = other.try_call(requests.GetJobs(queue, ["job"]))
        assert claim_request.claim.token not in str([reply, other.receive_events(3)])


async def test_events_about_the_managers_own_leases_and_credentials_reach_no_client():
    store, client = open_store(f"memory://{create_name()}"), Client("", "", Grant())
    await Subscriptions(store, TimeSlicer()).subscribe(client, Feed("work", "q"))
    store.deliver(None, [Event(LEASE_ENDED, "job", detail="secret"), Event(UNAUTHORIZED, detail="secret")])
    store.deliver(None, [Event("created", "marker", "t")])
    sent = asyncio.Queue()
    draining = asyncio.create_task(client.events.drain_forever(sent.put))
    assert await sent.get() == '{"feed":["work","q"],"events":[["created","marker","t",null]]}'
    draining.cancel()


async def test_a_subscriber_receives_no_channel_beyond_its_token(manager_url):
    scoped = aw.Bus(manager_url, token=sign_token("subscribe", channels=["room:?"]))
    async with scoped, aw.Bus(manager_url, token=TOKEN) as bus, scoped.subscribe("room:*") as messages:
        with pytest.raises(aw.Unauthorized, match="403"):
            await scoped.listen("*")
        await aw.Promise.all([bus.publish("room:12"), bus.publish("room:1")])
        assert (await anext(messages)).channel == "room:1"


async def test_scoped_tokens_suffice_to_add_await_and_run_a_composed_job_at_a_rate(manager_url):
    name = create_name()
    producer = aw.Queue(name, manager_url, token=sign_token("add", queues=[name]))
    consumer = aw.Queue(name, manager_url, token=sign_token("work", queues=[name]))
    async with producer, consumer, aw.Worker() as worker:
        steps = worker.compose([lambda job: {"n": job.data["n"] + 1}, "progress:half", lambda job: job.data])
        worker.register("t", steps, rate=(1, 0.05))
        jobs = await producer.add_many("t", [{"n": 1}, {"n": 2}], timeout=30)
        await worker.start(consumer)
        assert await aw.Promise.all([job.wait() for job in jobs]) == [{"n": 2}, {"n": 3}]


async def test_a_workflow_with_children_fails_with_the_cause_under_a_token_that_allows_only_work(manager_url):
    name = create_name()
    producer = aw.Queue(name, manager_url, token=sign_token("add"))
    async with (
        producer,
        aw.Queue(name, manager_url, token=sign_token("work")) as queue,
        aw.Worker() as worker,
    ):

        @queue.task
        def child():
            pass

        @queue.workflow
        async def parent():
            await child.submit()

        worker.register_tasks(queue)
        await worker.start()
        with pytest.raises(aw.JobFailed, match="allows both work and add"):
            await (await producer.add("parent", {}, attempts=1)).wait()


@pytest.mark.parametrize("text", ["", "[1]", "[" * 100_000], ids=["empty", "array", "nested"])
async def test_a_malformed_signal_does_not_fail_its_workflow(manager_url, text):
    async with aw.Queue(create_name(), manager_url, token=TOKEN) as queue, aw.Worker() as worker:

        @queue.workflow(attempts=1)
        async def wait_for_approval():
            return await aw.wait_for_signal("approval")

        job = await wait_for_approval.enqueue()
        with BareClient(manager_url, sign_token("signal")) as client:
            client.call(requests.SendSignal(queue.name, job.id, text))
        await job.send_signal("approval", True)
        worker.register_tasks(queue)
        await worker.start()
        assert await job.wait() is True


async def test_a_worker_logs_that_its_work_token_does_not_allow_its_keep_count(manager_url, caplog):
    queue = aw.Queue(create_name(), manager_url, token=sign_token("work"), keep_count=1)
    async with queue, aw.Worker() as worker:
        worker.register("t", print)
        await worker.start(queue)
        await wait_until(lambda: "keep_count needs a token that allows admin (403)" in caplog.text)


def test_an_add_token_receives_only_the_events_of_jobs_that_it_has_read(manager_url):
    queue = create_name()
    with BareClient(manager_url, sign_token("add")) as producer, BareClient(manager_url) as admin:
        producer.call(build_subscribe("jobs", queue))
        producer.call(requests.GetJobs(queue, ["own"]))
        admin.call(build_add(queue, "secret", "own"))
        assert producer.receive_events() == [Event("created", "own", "t")]


def test_a_token_in_a_url_is_refused_and_not_repeated(manager_url):
    for url in f"{manager_url}?token={TOKEN}", manager_url.replace("//", f"//:{TOKEN}@"):
        with pytest.raises(ValueError, match="cannot hold a token") as refusal:
            aw.Queue(store=url, token=TOKEN)
        assert TOKEN not in str(refusal.value)
    with connect(f"{get_socket_url(manager_url)}?token={TOKEN}", proxy=None) as connection:
        connection.send(f'{{"format":{FORMAT}}}')
        with pytest.raises(ConnectionClosed, match="4401"):
            connection.recv(20)


async def test_a_token_appears_in_no_log_or_error(manager_url, caplog):
    caplog.set_level(logging.DEBUG)
    async with aw.Queue(create_name(), manager_url, token=TOKEN) as queue, aw.Worker() as worker:
        await worker.start(queue)
        with pytest.raises(aw.Unauthorized, match="401") as refusal:
            await aw.Queue(store=manager_url, token=f"{TOKEN}x").counts()
    assert queue.name in caplog.text
    assert TOKEN[:12] not in f"{caplog.text}{refusal.value}{queue}"


def test_only_the_managers_own_origin_and_the_listed_ones_may_connect(manager_url):
    for origin in manager_url, "https://listed.example":
        BareClient(manager_url, origin=origin).socket.close()
    for origin in "http://listed.example", "https://listed.example.org", "http://127.0.0.1:1", "null":
        with pytest.raises(InvalidStatus, match="403"):
            BareClient(manager_url, origin=origin)


def test_a_client_that_sends_no_token_in_time_is_closed(silent_client):
    assert silent_client.receive_close() == (4401, "No token came within 5 s")


def test_a_connection_that_completes_no_http_request_in_time_is_closed(idle_sockets):
    for each in idle_sockets:
        with each.makefile("rb") as stream:
            assert b"HTTP" not in stream.read()
