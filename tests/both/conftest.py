"""Fixtures for both runtimes. Tests that take `store` run once on each kind of store, and get its URL."""

import itertools
import os
import sys
import textwrap

import pytest

import anyworker as aw
from support import IN_BROWSER
from waiting import finish

KINDS = ["memory", "indexeddb", "manager"] if IN_BROWSER else ["memory", "sqlite", "redis", "manager"]
if sys.platform not in ("emscripten", "win32"):
    KINDS.append("postgres")

redis_databases = itertools.cycle(range(16))


@pytest.fixture(scope="session")
def managers(tmp_path_factory):
    """A URL with a manager at each path under it, and their token."""
    if IN_BROWSER or "TEST_REDIS_URL" in os.environ:  # In a page or under Wine, it runs on the host.
        yield os.environ["MANAGERS"].split()
        return
    from tools.manager_server import ONE_PER_PATH, TOKEN, ManagerServer

    with ManagerServer(tmp_path_factory.mktemp("managers"), ONE_PER_PATH) as server:
        yield server.url, TOKEN
    assert server.log.read_text() == ""


@pytest.fixture(params=KINDS)
def store(request, tmp_path, managers, monkeypatch):
    if request.param == "sqlite":
        yield f"sqlite:///{tmp_path / 'jobs.db'}"
    elif request.param == "redis" and (redis_url := os.environ.get("TEST_REDIS_URL")):  # Under Wine.
        import redis

        with redis.Redis.from_url(redis_url) as client:
            client.flushall()
        yield f"{redis_url}/{next(redis_databases)}"  # Queues with equal URLs share a store.
    elif request.param == "redis":
        from tools.redis_server import RedisServer

        with RedisServer(tmp_path) as server:
            yield server.url
    elif request.param == "postgres":
        yield f"{request.getfixturevalue('postgres_server').url}?schema=test_{os.urandom(6).hex()}"
    elif request.param == "manager":
        url, token = managers
        monkeypatch.setenv("ANYWORKER_TOKEN", token)
        yield f"{url}/{os.urandom(6).hex()}"
    else:
        yield f"{request.param}://{os.urandom(6).hex()}"


@pytest.fixture
def queue(store):
    queue = aw.Queue("test", store)
    yield queue
    finish(queue.close())


@pytest.fixture
def cell():
    """Runs code as a notebook does, in `__main__`, and returns that module."""
    main = sys.modules["__main__"]
    before = dict(vars(main))

    def run(code):
        exec(textwrap.dedent(code), vars(main))
        return main

    yield run
    for name in vars(main).keys() - before.keys():
        delattr(main, name)
