"""What a manager does with messages that are too large, too many or malformed."""

import json
from contextlib import suppress

import processes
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
from hypothesis import example, given, settings
from hypothesis import strategies as st
from websockets import ConnectionClosed

import anyworker as aw
from anyworker.queue.client import MAX_SIGNAL_BYTES
from anyworker.server import parsing
from anyworker.server.access import ACTIONS
from anyworker.server.event_buffer import MAX_UNREAD_BYTES
from anyworker.server.executor import MAX_RECORD_COUNT
from anyworker.server.schemas import decode_request
from anyworker.server.subscriptions import MAX_FEED_COUNT
from anyworker.server.time_slices import TimeSlicer
from anyworker.stores import codec, requests
from anyworker.stores.messages import to_json_value
from anyworker.stores.records import Claim, Lease, Position, Rate, Settlement
from anyworker.stores.remote.driver import ManagerDriver
from anyworker.stores.remote.protocol import (
    MAX_JOB_COUNT,
    MAX_MESSAGE_BYTES,
    MAX_REQUEST_COUNT,
    MAX_TYPE_COUNT,
    MAX_VALUE_BYTES,
)
from anyworker.stores.requests import MAX_REPLY_BYTES, CountJobs, GetJobs
from anyworker.stores.store import RequestRefused
from tools.manager_server import TOKEN, ManagerServer
from tools.redis_server import RedisServer

FORMAT_1_REASON = "uses format 2 and the client uses format 1. Upgrade anyworker"


@pytest.mark.parametrize(
    ("token", "text", "expected_code", "expected_reason"),
    [
        (None, json.dumps({"token": "x" * 20_000}), 4413, "at most 16,384 bytes"),
        (None, json.dumps({"token": TOKEN, "format": 1}), 4400, FORMAT_1_REASON),
        (TOKEN, "[" * 50_000 + "]" * 50_000, 4400, "not nested too deeply"),
        (TOKEN, b"[]", 4400, "must be JSON text"),
        (TOKEN, "{}", 4400, "must be a list"),
        (TOKEN, json.dumps([0] * (MAX_REQUEST_COUNT + 1)), 4400, "up to 1000 requests"),
        (TOKEN, json.dumps([[0] * 400_000]), 4413, "1,048,576 bytes outside its strings"),
        (TOKEN, json.dumps([[]] * 50_000), 4413, "50,000 lists and objects"),
        (TOKEN, f'["{"é" * 50_000}"]', 4400, "must be ASCII"),
    ],
    ids=[
        "handshake",
        "format",
        "nesting",
        "binary",
        "object",
        "requests",
        "elements",
        "containers",
        "non-ASCII",
    ],
)
def test_a_bad_message_closes_its_connection_with_a_reason(
    manager_url, token, text, expected_code, expected_reason
):
    with BareClient(manager_url, token) as client:
        client.socket.send(text)
        code, reason = client.receive_close()
    assert code == expected_code
    assert expected_reason in reason


def test_a_message_is_accepted_up_to_the_maximum_size_and_refused_by_its_header_beyond(manager_url):
    with BareClient(manager_url) as client:
        head = '[{"operation":"CountJobs","queue":"q","padding":"'
        client.socket.send(head.ljust(MAX_MESSAGE_BYTES - 3) + '"}]')
        assert client.receive_reply()[0][0] == 200
        client.socket.socket.sendall(b"\x81\xff" + (MAX_MESSAGE_BYTES + 1).to_bytes(8) + b"mask")
        assert client.receive_close()[0] == 1009


@pytest.mark.parametrize("chunk_length", [1, 2, 3, 5, 100])
async def test_the_structure_limit_counts_exactly_what_is_outside_strings(monkeypatch, chunk_length):
    strings = ['"', "\\", '\\"', '\\\\"[,', "", '\n""\\']
    text, size = json.dumps(strings), len(json.dumps([""] * len(strings)))
    monkeypatch.setattr(parsing, "CHUNK_LENGTH", chunk_length)
    monkeypatch.setattr(parsing, "MAX_STRUCTURE_BYTES", size)
    monkeypatch.setattr(parsing, "MAX_CONTAINER_COUNT", 1)
    assert await parsing.parse_message(text, TimeSlicer()) == strings
    with pytest.raises(RequestRefused, match="outside its strings"):
        await parsing.parse_message(f"{text} ", TimeSlicer())


ESCAPES = st.integers(0, 255).map("%{:02X}".format) | st.sampled_from(["a", "%", "%2f", "%80", "%BF", "\n"])


@given(
    st.lists(ESCAPES | st.characters().map(lambda each: codec.encode_name("", each)), max_size=4).map("".join)
)
@example("%E2%82%AC" * 1024)
@example("%E2%82%AC" * 1024 + "a")
@example("a" * 1025)
@example("%ED%A0%80")
@example("%F4%90%80%80")
@example("%C0%80")
def test_a_name_is_accepted_exactly_if_the_codec_can_produce_it(name):
    try:
        decode_request(to_json_value(CountJobs(name)))
    except RequestRefused:
        assert not codec.is_encoded_name(name)
    else:
        assert codec.is_encoded_name(name)


def test_a_request_beyond_a_limit_is_refused_and_its_connection_stays_open(manager_url):
    queue, names = create_name(), list(map(str, range(MAX_JOB_COUNT + 1)))
    with BareClient(manager_url) as client:
        for request, expected_reason in [
            (build_add(queue, "a", data="1" * (MAX_VALUE_BYTES + 1)), "may have 8,388,608 bytes"),
            (build_add(queue, *names), "at most 10000 items"),
            (build_add(queue, *names[:2000], headers="1" * 10_000), "once for each job"),
            (build_step(queue, build_children(*names[1:]), build_children("a")), "may add 10,000 jobs"),
            (build_step(queue, *map(build_children, names[:1001])), "at most 1000 items"),
            (build_step(queue, build_children(*names[:2000], headers="1" * 10_000)), "once for each job"),
            (requests.SendSignal(queue, "a", "1" * 3 * MAX_SIGNAL_BYTES), "SendSignal.text"),
            (requests.UpdateJob(queue, Lease("a", "x"), permille=1001), "less than or equal to 1000"),
            (build_claim(queue, types=names), "at most 10000 items"),
            (build_subscribe("bus", "a" * 257), "from 1 to 256 characters"),
            (GetJobs(queue, ["a b"]), "GetJobs.ids.0: String should be a percent-encoded name"),
        ]:
            status, reason = client.try_call(request)
            assert (status, expected_reason in reason) == (400, True), reason
        assert not client.call(build_claim(queue, types=names[:MAX_TYPE_COUNT])).jobs
        assert not any(client.call(CountJobs(queue)).counts.values())


@pytest.mark.parametrize(("child_count", "size"), [(1000, 4000), (1, MAX_VALUE_BYTES)])
def test_the_largest_steps_that_the_library_sends_are_accepted(manager_url, child_count, size):
    queue = create_name()
    children = [build_children(str(index), data="1" * size, priority=index) for index in range(child_count)]
    with BareClient(manager_url) as client:
        client.call(build_step(queue, *children, lease=client.add_and_claim(queue)))
        assert client.call(CountJobs(queue)).counts["waiting"] == child_count


async def test_the_largest_signal_that_the_library_sends_is_accepted(manager_url):
    async with aw.Queue(create_name(), manager_url, token=TOKEN) as queue:
        job = await queue.add("t")
        assert await job.send_signal("\N{TEAPOT}" * codec.MAX_NAME_LENGTH, "\\" * (MAX_SIGNAL_BYTES // 2 - 1))


def test_a_connection_has_a_limited_number_of_subscriptions(manager_url):
    with BareClient(manager_url) as client:
        client.send([build_subscribe("bus", str(index)) for index in range(MAX_FEED_COUNT + 1)])
        *accepted, refused = client.receive_reply()
        assert accepted == [[200, None]] * MAX_FEED_COUNT
        assert refused == [413, "A connection may have at most 256 subscriptions"]
        client.call(build_subscribe("bus", "0", "Unsubscribe"))
        client.call(build_subscribe("jobs", "q"))


async def test_the_library_names_the_limit_that_a_call_exceeds(manager_url):
    async with aw.Queue(create_name(), manager_url, token=TOKEN) as queue:
        with pytest.raises(aw.SerializationError, match="a manager takes 8,388,608 bytes"):
            await queue.add("t", "x" * MAX_VALUE_BYTES)
        with pytest.raises(aw.StoreError, match="takes 16,777,216 bytes at once"):
            await queue.add_many("t", ["x" * (MAX_MESSAGE_BYTES // 3)] * 3)


def test_the_driver_splits_a_batch_and_joins_its_replies(manager_url):
    driver, queue, data = ManagerDriver(manager_url, TOKEN), create_name(), "1" * MAX_REPLY_BYTES
    counts = [CountJobs(queue)] * (MAX_REQUEST_COUNT + 1)
    _, *outcomes = driver.run(
        [build_add(queue, "a", data=data), *counts, *[GetJobs(queue, ["a"], ["data"])] * 2]
    )
    driver.disconnect()
    assert [status.counts["waiting"] for status in outcomes[:-2]] == [1] * len(counts)
    assert [record.data == data for (record,) in outcomes[-2:]] == [True, True]


def test_a_result_has_a_bounded_number_of_records_and_says_that_more_remain(manager_url):
    queue, ids = create_name(), list(map(str, range(MAX_RECORD_COUNT + 1)))
    with BareClient(manager_url) as client:
        client.call(build_add(queue, *ids))
        page = client.call(requests.ListJobs(queue, "waiting", len(ids)))
        claimed = client.call(build_claim(queue, len(ids)))
        assert (
            len(client.call(GetJobs(queue, ids))) == len(page.jobs) == len(claimed.jobs) == MAX_RECORD_COUNT
        )
        assert (page.is_truncated, claimed.wait_ms) == (True, 0)


def test_unread_replies_suspend_only_their_own_client_and_each_is_bounded(manager_url):
    queue, data = create_name(), "1" * MAX_REPLY_BYTES
    with BareClient(manager_url, sign_token("add"), max_queue=1) as slow, BareClient(manager_url) as other:
        other.call(build_add(queue, "a", data=data))
        slow.send([*[GetJobs(queue, ["a"] * 40, ["data"])] * 25, build_add(queue, "last")])
        assert len(slow.socket.recv(20)) < 3 * MAX_REPLY_BYTES
        assert other.call(GetJobs(queue, ["last"])) == [None]


def test_another_client_is_served_in_the_middle_of_a_long_message(manager_url):
    queue = create_name()
    with BareClient(manager_url) as busy, BareClient(manager_url) as other:
        busy.call(build_add(queue, *map(str, range(MAX_RECORD_COUNT))))
        other.call(build_subscribe("bus", queue))
        busy.send(
            [build_publish(queue), *[requests.ListJobs(queue, "waiting", 1000)] * 60, build_add(queue, "z")]
        )
        other.receive_events()
        assert other.call(GetJobs(queue, ["z"])) == [None]


def test_a_client_that_does_not_read_events_is_closed_while_others_receive_them(manager_url):
    channel, data = create_name(), json.dumps("x" * 2**20)
    with BareClient(manager_url, max_queue=1) as slow, BareClient(manager_url) as fast:
        for client in slow, fast:
            client.call(build_subscribe("bus", channel))
        for _ in range(count := 3 * MAX_UNREAD_BYTES // len(data)):  # The sockets' own buffers hold some.
            fast.call(build_publish(channel, data))
        assert slow.receive_close() == (4429, "Over 16,777,216 bytes of events were left unread")
        assert len(fast.receive_events(count)) == count


def test_a_client_with_slow_patterns_is_closed_while_others_receive_messages(manager_url):
    channel = create_name().ljust(1024, "a")
    with BareClient(manager_url) as slow, BareClient(manager_url) as other:
        slow.send([build_subscribe("bus", f"%2A{'%3F' * 250}x{index}") for index in range(MAX_FEED_COUNT)])
        assert slow.receive_reply() == [[200, None]] * MAX_FEED_COUNT
        other.call(build_subscribe("bus", f"{channel[:12]}%2A"))
        other.send([build_publish(channel)] * MAX_REQUEST_COUNT)
        assert slow.receive_close() == (4429, "Its patterns took over 0.25 s in one second to match")
        assert len(other.receive_events(MAX_REQUEST_COUNT)) == MAX_REQUEST_COUNT


def test_connections_beyond_max_connections_are_refused_until_one_closes(cli):
    arguments = "serve", "--store", "memory://", "--port", "0", "--json", "--max-connections", "2"
    command = cli(*arguments, ANYWORKER_TOKEN=TOKEN).wait_for_output("\n")
    url = json.loads(command.stdout)["dashboard"].rstrip("/")

    def try_count():
        with suppress(aw.StoreUnavailable):
            return queue.counts().result()

    with aw.Queue("q", url, token=TOKEN) as queue, BareClient(url):
        with BareClient(url):
            assert try_count() is None
        processes.wait_until(try_count)


VALID_REQUESTS = [
    build_add(
        "q", "a", "b", priority=1, delay_ms=1, timeout_ms=1, keep_ms=1, concurrency_key="k", headers="{}"
    ),
    build_add("q", "c", max_attempts=2),
    requests.SettleAndClaim("q", claim=Claim("x", ["t"], 2, 1000, [Rate("r", "t", 5, 1000)], is_repeat=True)),
    requests.SettleAndClaim("q", [Settlement("a", "x", "fail", "1", "{}", 5, True)]),
    requests.UpdateJob("q", Lease("a", "x"), "[1]", 500, True),
    build_step("q", build_children("b", "d"), build_children("e", delay_ms=1), lease=Lease("a", "x")),
    requests.SendSignal("q", "a", "1"),
    requests.SettleAndClaim("q", [Settlement("a", "x", "suspend", delay_ms=1, read_length=1, wake_length=2)]),
    requests.RenewLeases("q", [Lease("a", "x")], 1000),
    GetJobs("q", ["a", "b"], ["data", "history"]),
    requests.ListJobs("q", "waiting", 10, Position(0, 0), "t", True, ["errors"]),
    requests.PurgeJobs("q", "running", 10),
    requests.PruneJobs("q", 0, 0, 10),
    requests.SetPaused("q", False),
    requests.SwapMetadata("q", "schedule", "name", None, "1"),
    requests.ListQueues(""),
    CountJobs("q"),
    *(each("q", "a") for each in (requests.CancelJob, requests.RetryJob, requests.RemoveJob)),
    build_publish("news"),
    *(
        build_subscribe(*feed, operation)
        for operation in ("Subscribe", "Unsubscribe")
        for feed in (("jobs", "q"), ("work", "q"), ("bus", "%2A"))
    ),
]
EDGE_VALUES = [-1, 0, 2**31, 2**53 - 1, 2**63, 10**400, "", " ", "%", "%ff", "\ud800", "x\n", "\0"]
JSON_VALUES = st.recursive(
    st.sampled_from([None, True, *EDGE_VALUES]) | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=4,
)


def find_slots(container):
    for key in container if isinstance(container, dict) else range(len(container)):
        yield container, key
        if isinstance(container[key], dict | list):
            yield from find_slots(container[key])


@st.composite
def mutate_request(draw):
    """A valid request, usually with one value replaced: random input would not pass the first check."""
    message = json.loads(json.dumps(to_json_value([draw(st.sampled_from(VALID_REQUESTS))])))
    if draw(st.integers(0, 3)):
        container, key = draw(st.sampled_from(list(find_slots(message))))
        container[key] = draw(JSON_VALUES)
    return message[0]


@pytest.mark.parametrize("kind", ["sqlite", "redis"])
def test_no_message_fails_in_the_store_or_harms_the_manager(tmp_path, kind):
    statuses = set()

    @settings(max_examples=60)
    @given(st.booleans(), st.lists(mutate_request(), min_size=8, max_size=16), JSON_VALUES)
    def fuzz(is_admin, mutated_requests, noise):
        with BareClient(manager.url, sign_token(*(ACTIONS if is_admin else ACTIONS[:-1]))) as client:
            client.send(mutated_requests)
            reply = client.receive_reply()
            assert len(reply) == len(mutated_requests)
            statuses.update(status for status, _ in reply)
            client.send(noise)
            with suppress(ConnectionClosed):
                client.receive_reply()
        assert statuses <= {200, 400, 403}, reply
        assert client.socket.close_code in (1000, 4400)

    with RedisServer(tmp_path) as redis:
        store = redis.url if kind == "redis" else f"sqlite:///{tmp_path}/jobs.db"
        with ManagerServer(tmp_path, store) as manager:
            fuzz()
            with aw.Queue("q", manager.url, token=TOKEN) as queue, aw.Worker() as worker:
                worker.register("valid", lambda job: job.data + 1)
                aw.Promise.all([queue.resume(), worker.start(queue)]).result()
                assert queue.add("valid", 1).result().wait().result(20) == 2
    assert statuses == {200, 400, 403}
    assert manager.log.read_text() == ""
