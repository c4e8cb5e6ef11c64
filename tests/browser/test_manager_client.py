"""A page's client for a manager, against a mock that the test scripts."""

import json
import threading
from contextlib import suppress

import pytest
from websockets import ConnectionClosed
from websockets.sync.server import serve

EMPTY_CLAIM = [200, {"refused_ids": [], "jobs": []}]
CLOSE = object()


class MockManager:
    """Answers each request with the next of `replies`, or else with null."""

    def __init__(self):
        self.requests, self.replies = [], []

    def handle_connection(self, connection):
        self.connection = connection
        with suppress(ConnectionClosed):
            connection.recv()
            connection.send("[]")
            for text in connection:
                for request in json.loads(text):
                    self.requests.append(request)
                    if (reply := self.replies.pop(0) if self.replies else [200, None]) is CLOSE:
                        connection.close(1012)
                    connection.send(json.dumps([None if reply is CLOSE else reply]))


@pytest.fixture
def manager(caller):
    """The page's `store` has had one reply from it, and `events` has those of a subscribed feed."""
    manager = MockManager()
    with serve(manager.handle_connection, "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with caller.page.expect_worker() as started:
            caller.run(f"""
                import asyncio
                from anyworker.stores.records import *
                from anyworker.stores.requests import *
                from anyworker.stores.urls import open_store

                def collect_events(received):
                    for event in received:
                        events.put_nowait(tuple(event))

                store = open_store("http://127.0.0.1:{server.socket.getsockname()[1]}", "token")
                events = asyncio.Queue()
                await store.listen(Feed("work", "q"), collect_events)
            """)
        manager.client_worker = started.value
        manager.requests.clear()
        yield manager
        caller.run("store.unlisten(collect_events); await store.flush()")


@pytest.mark.parametrize(
    ("status", "expected"),
    [
        (400, ("RequestRefused", 400)),
        (403, ("AccessDenied", 403)),
        (413, ("RequestRefused", 413)),
        (500, ("StoreError", None)),
        (503, ("StoreUnavailable", None)),
    ],
)
def test_an_error_has_the_type_of_its_status(caller, manager, status, expected):
    manager.replies = [[status, "The reason"]]

    assert caller.run("""
        error = await store.submit(CountJobs("q")).catch(lambda error: error)
        (type(error).__name__, getattr(error, "status", None)), str(error).removeprefix(store.label)
    """) == (expected, f": The reason ({status})")


def test_a_claim_whose_reply_is_lost_is_sent_again_as_a_repeat(caller, manager):
    manager.replies = [CLOSE, [200, None], EMPTY_CLAIM]

    caller.run("_ = await store.submit(SettleAndClaim('q', claim=Claim('token', None, 1, 1000)))")

    first, _, second = manager.requests
    assert "is_repeat" not in first["claim"]
    assert second["claim"] == first["claim"] | {"is_repeat": True}


def test_a_publish_whose_reply_is_lost_fails_and_is_not_sent_again(caller, manager):
    manager.replies = [CLOSE]

    kind, _ = caller.run("await error_of(store.submit(Publish('', Event(MESSAGE, 'channel', '', '1'))))")
    caller.run("await store.submit(SetPaused('q', True))")

    assert kind == "StoreUnavailable"
    assert [request["operation"] for request in manager.requests] == ["Publish", "Subscribe", "SetPaused"]


def test_numeric_ids_are_sent_in_their_order(caller, manager):
    manager.replies = [[200, {"created_at": 0, "existing_ids": []}]]

    caller.run("_ = await store.submit(AddJobs('q', JobOptions('t'), dict.fromkeys(['b', '10', '9'], '0')))")

    assert list(manager.requests[0]["data_by_id"]) == ["b", "10", "9"]


def test_the_numeric_ids_of_children_are_sent_in_their_order(caller, manager):
    caller.run("""
        children = [Children(JobOptions("t"), dict.fromkeys(ids, "0")) for ids in (["10", "9"], ["b", "1"])]
        await store.submit(SyncHistory("q", Lease("parent", "token"), 0, "step", 0, children))
    """)

    assert [list(group["data_by_id"]) for group in manager.requests[0]["children"]] == [
        ["10", "9"],
        ["b", "1"],
    ]


def test_an_expired_token_is_reported_to_listeners(caller, manager):
    manager.connection.close(4401, "The token has expired")

    assert caller.run("await events.get()") == ("unauthorized", "", "", "The token has expired (401)")


def test_a_subscription_that_goes_silent_reconnects_and_reports_a_gap(caller, manager):
    manager.connection.send = lambda _: None
    manager.client_worker.evaluate("""() => {
        const [now, setTimer] = [performance.now.bind(performance), setTimeout];
        performance.now = () => now() + 60_000;
        setTimeout = (action, ms) => setTimer(action, ms === 10_000 ? 0 : ms);
    }""")

    assert caller.run("await events.get()") == ("gap", "", "", None)
