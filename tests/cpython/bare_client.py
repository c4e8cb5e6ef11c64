"""A manager's client that sends any message, and reads only on request."""

import json
import os
from functools import cache

import pytest
from websockets import ConnectionClosed
from websockets.sync.client import connect

from anyworker.server.access import Keeper
from anyworker.stores.messages import decode_result, to_json_value
from anyworker.stores.records import FORMAT, MESSAGE, Claim, Event, JobOptions, Lease
from anyworker.stores.remote.protocol import get_socket_url
from anyworker.stores.requests import AddJobs, Children, Publish, SettleAndClaim, SyncHistory
from tools.manager_server import TOKEN

RECEIVE_TIMEOUT_SECONDS = 20

get_keeper = cache(Keeper)


def sign_token(*actions, seconds=600, admin_token=TOKEN, **scopes):
    return get_keeper(admin_token).sign(actions, seconds, **scopes)


def create_name():
    return os.urandom(6).hex()


def build_add(queue, *ids, data="null", **options):
    return AddJobs(queue, JobOptions("t", **options), dict.fromkeys(ids, data))


def build_claim(queue, limit=1, types=("t",)):
    return SettleAndClaim(queue, claim=Claim(create_name(), types, limit, 60_000))


def build_children(*ids, data="null", **options):
    return Children(JobOptions("child", **options), dict.fromkeys(ids, data))


def build_step(queue, *children, lease=Lease("job", "x"), step="1"):  # noqa: B008
    return SyncHistory(queue, lease, 0, step, 0, children)


def build_publish(channel, data="null"):
    return Publish("", Event(MESSAGE, channel, "", data))


def build_subscribe(kind, name, operation="Subscribe"):
    return {"operation": operation, "feed": [kind, name]}


class BareClient:
    def __init__(self, url, token=TOKEN, **options):
        """With a `token` of None, it sends no first message."""
        self.events = []
        options |= {"max_size": None, "close_timeout": 1, "proxy": None}
        self.socket = connect(get_socket_url(url), **options).__enter__()
        if token is not None:
            self.send({"token": token, "format": FORMAT})
            assert self.receive_reply() == []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def send(self, message):
        self.socket.send(json.dumps(to_json_value(message)))

    def receive_message(self):
        if isinstance(message := json.loads(self.socket.recv(RECEIVE_TIMEOUT_SECONDS)), dict):
            self.events += map(Event._make, message["events"])
        return message

    def receive_reply(self):
        while isinstance(message := self.receive_message(), dict):
            pass
        return message

    def receive_events(self, count=1):
        while len(self.events) < count:
            self.receive_message()
        return self.events

    def try_call(self, request):
        """Returns the status, and the result or the error message."""
        self.send([request])
        return self.receive_reply()[0]

    def call(self, request):
        status, result = self.try_call(request)
        assert status == 200, result
        return decode_result(request, result)

    def add_and_claim(self, queue):
        """Returns the lease of a new job, whose id is "job"."""
        self.call(build_add(queue, "job"))
        self.call(request := build_claim(queue))
        return Lease("job", request.claim.token)

    def receive_close(self):
        """Returns the code and the reason with which the manager closes."""
        with pytest.raises(ConnectionClosed) as closed:
            self.receive_reply()
        return closed.value.rcvd.code, closed.value.rcvd.reason
