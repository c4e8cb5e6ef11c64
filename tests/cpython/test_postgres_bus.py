"""Bus messages and channel names within the limits of NOTIFY."""

import pytest

import anyworker as aw
from anyworker.stores.postgres.notifications import (
    MAX_FRAGMENT_BYTES,
    MessageDecoder,
    encode_message,
    get_channel,
)
from anyworker.stores.records import BUS_FEED, MESSAGE, Event, Feed


def test_a_message_of_any_length_near_a_fragment_boundary_is_decoded_unchanged():
    decoder = MessageDecoder()
    for length in range(MAX_FRAGMENT_BYTES - 40, MAX_FRAGMENT_BYTES + 1):
        message = Event(MESSAGE, "a", "", " " * length)
        payloads = [payload.encode() for payload in encode_message(message)]
        assert [event for payload in payloads for event in decoder.decode_payload(payload)] == [message]


def test_long_names_that_differ_at_the_end_get_distinct_channels_of_at_most_63_bytes():
    channels = {
        get_channel("é" * 30 + schema_suffix, Feed(kind, "q" * 200 + queue_suffix))
        for schema_suffix in "ab"
        for queue_suffix in "ab"
        for kind in ("jobs", "work")
    }
    assert len(channels) == 8
    assert max(len(channel.encode()) for channel in channels) <= 63


@pytest.mark.parametrize(
    "data",
    ["x" * 1_000_000, "\\\"'\0é😀" * 30_000, bytes(range(256)) * 2000],
    ids=["repetitive", "escaped", "bytes"],
)
async def test_a_large_message_arrives_whole(postgres_url, data):
    async with aw.Bus(postgres_url) as bus, bus.subscribe("a") as messages:
        await bus.publish("a", data)
        assert await anext(messages) == ("a", data, False)


async def test_identical_messages_in_one_batch_all_arrive(postgres_url):
    async with aw.Bus(postgres_url) as bus, bus.subscribe("a") as messages:
        await aw.Promise.all([bus.publish("a", data) for data in [*["same"] * 50, "last"]])
        assert [(await anext(messages)).data for _ in range(51)] == [*["same"] * 50, "last"]


async def test_large_messages_from_concurrent_publishers_arrive_whole_and_in_order(postgres_url):
    def create_data(name, index):
        return [index, name * 100_000]

    async with (
        aw.Bus(postgres_url) as first,
        aw.Bus(f"{postgres_url}&application_name=second") as second,
        first.subscribe("*") as messages,
    ):
        for index in range(10):
            await aw.Promise.all(
                [first.publish("a", create_data("a", index)), second.publish("b", create_data("b", index))]
            )
        received = [await anext(messages) for _ in range(20)]
    for name in "ab":
        expected = [(name, create_data(name, index), False) for index in range(10)]
        assert [message for message in received if message.channel == name] == expected


async def test_a_message_does_not_reach_another_schema(postgres_url):
    async with (
        aw.Bus(postgres_url) as bus,
        aw.Bus(f"{postgres_url}_2") as other,
        bus.subscribe("a") as messages,
    ):
        await other.publish("a", "other")
        await bus.publish("a", "own")
        assert (await anext(messages)).data == "own"


@pytest.mark.parametrize("payload", ["", "id x 1 []", "id 0 1 {", "id 1 2 tail"])
async def test_a_malformed_notification_is_reported_as_a_gap(postgres_server, payload):
    async with aw.Bus(f"{postgres_server.url}?schema=malformed") as bus, bus.subscribe("a") as messages:
        postgres_server.execute("SELECT pg_notify(%s, %s)", [get_channel("malformed", BUS_FEED), payload])
        await bus.publish("a", 1)
        assert await anext(messages) == ("a", 1, True)
