"""Cluster and Sentinel URLs, and servers that are refused at the first connection."""

import socket
import threading
from contextlib import contextmanager

import hiredis
import pytest
from redis_support import PASSWORD, capture_add_error

import anyworker as aw
from anyworker.stores.redis.url import RedisUrl
from tools.redis_server import free_port


@contextmanager
def serve_replies(replies):
    """Yields the address of a server for one connection. Its reply is OK for a command not in `replies`."""

    def serve():
        connection, _ = listener.accept()
        reader = hiredis.Reader()
        with connection:
            while data := connection.recv(2**16):
                reader.feed(data)
                while command := reader.gets():
                    connection.sendall(replies.get(command[0], b"+OK") + b"\r\n")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}"


def test_a_sentinel_url_has_hosts_a_service_a_database_and_two_passwords():
    url = RedisUrl("redis+sentinel://app:a%2Cb@one,[::1]:5/my%20service/2?sentinel_password=other")
    assert (url.addresses, url.service, url.database) == ([("one", 26379), ("::1", 5)], "my service", 2)
    assert (url.options["password"], url.sentinel_credentials["password"]) == ("a,b", "other")
    assert url.label == "redis+sentinel://one,[::1]:5/my%20service/2"


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("redis+sentinel://:s3cret@127.0.0.1", "/service/0"),
        ("redis+sentinel://:s3cret/x@127.0.0.1/jobs", "percent-encode"),
        ("redis+sentinel://:s3cret/jobs", "percent-encode"),
        ("redis+cluster://:s3cret#@127.0.0.1", "percent-encode"),
        ("redis+cluster://:s3cret@127.0.0.1,", "host1:6379,host2:6379"),
        ("redis+cluster://:s3cret@127.0.0.1/1", "only database 0"),
        ("redis+cluster://127.0.0.1?sentinel_password=s3cret", "sentinel_password"),
        ("redis+cluster://127.0.0.1?failover_timeout=-1", "failover_timeout .* seconds"),
        ("redis+cluster://127.0.0.1?wait_for_replicas=2", "wait_for_replicas .* true or false"),
    ],
)
def test_an_invalid_url_is_explained_without_its_password(url, message):
    with pytest.raises(ValueError, match=message) as caught:
        aw.Queue(store=url)
    assert PASSWORD not in str(caught.value)


@pytest.mark.parametrize("template", ["redis+cluster://:{}@{}", "redis+sentinel://:{}@{}/jobs"])
@pytest.mark.timeout(20)
def test_seeds_that_have_never_answered_fail_without_waiting_for_a_failover(template):
    error = capture_add_error(template.format(PASSWORD, f"127.0.0.1:{free_port()}"))
    assert isinstance(error, aw.StoreUnavailable)
    assert "refused" in str(error)


def test_an_old_redis_is_refused_by_name():
    with serve_replies({b"INFO": b"$20\r\nredis_version:6.0.16"}) as address:
        error = capture_add_error(f"redis://{address}")
    assert "runs Redis 6.0.16, and anyworker needs Redis 6.2 or later" in str(error)


def test_an_error_reply_that_quotes_the_password_is_shown_without_it():
    reply = f"-ERR unknown command 'AUTH', with args beginning with: '{PASSWORD}'".encode()
    with serve_replies({b"AUTH": reply}) as address:
        assert "unknown command 'AUTH'" in str(capture_add_error(f"redis://:{PASSWORD}@{address}"))
