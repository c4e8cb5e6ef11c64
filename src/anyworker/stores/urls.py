"""From a URL to its store. Queues that name the same store share it."""

import os
import threading
import weakref
from collections.abc import Callable

from anyworker.errors import StoreError
from anyworker.runtime import IN_BROWSER
from anyworker.stores.remote.protocol import get_socket_url
from anyworker.stores.store import Store

SETTING, TOKEN_SETTING = "ANYWORKER_STORE", "ANYWORKER_TOKEN"
DEFAULT_URL = "indexeddb://anyworker" if IN_BROWSER else "sqlite:///anyworker.db"

_lock = threading.Lock()
_open_stores: weakref.WeakValueDictionary[object, Store] = weakref.WeakValueDictionary()
_memory_stores: list[Store] = []  # Their jobs must outlive any one Queue.


def _open_memory(url: str) -> Store:
    from anyworker.stores.sqlite.memory import MemoryStore

    _memory_stores.append(MemoryStore(url))
    return _memory_stores[-1]


def _open_sqlite(url: str) -> Store:
    from anyworker.stores.sqlite.store import SqliteStore

    return SqliteStore(url)


def _open_redis(url: str) -> Store:
    try:
        from anyworker.stores.redis.routing import create_driver
    except ModuleNotFoundError as error:
        raise StoreError(
            "A Redis store needs redis-py and hiredis: pip install 'anyworker[redis]'"
        ) from error
    from anyworker.stores.threaded import ThreadedStore

    driver = create_driver(url)
    return ThreadedStore(driver.label, driver)


def _open_postgres(url: str) -> Store:
    try:
        import psycopg  # noqa: F401
    except ImportError as error:  # Also if it finds no libpq.
        raise StoreError("A PostgreSQL store needs psycopg 3: pip install 'anyworker[postgres]'") from error
    from anyworker.stores.postgres.store import PostgresStore

    return PostgresStore(url)


def _open_indexeddb(url: str) -> Store:
    from anyworker.stores.indexeddb.store import IndexedDbStore

    return IndexedDbStore(url)


def _open_manager(url: str, token: str) -> Store:
    get_socket_url(url)
    if not token:
        raise ValueError(f"A manager needs a token. Pass it as `token`, or in {TOKEN_SETTING}.")
    if IN_BROWSER:
        from anyworker.stores.remote.browser import ManagerStore

        return ManagerStore(url, token)
    from anyworker.stores.remote.driver import ManagerDriver
    from anyworker.stores.threaded import ThreadedStore

    return ThreadedStore(url, ManagerDriver(url, token), is_remote=True)


SCHEMES: dict[str, Callable[[str], Store]] = {"memory": _open_memory} | (
    {"indexeddb": _open_indexeddb}
    if IN_BROWSER
    else {
        "sqlite": _open_sqlite,
        "postgresql": _open_postgres,
        "postgres": _open_postgres,
        "redis": _open_redis,
        "rediss": _open_redis,
        "redis+cluster": _open_redis,
        "rediss+cluster": _open_redis,
        "redis+sentinel": _open_redis,
        "rediss+sentinel": _open_redis,
    }
)
MANAGER_SCHEMES = ("http", "https")


def open_store(url: str | None, token: str | None = None) -> Store:
    """Connects only when it is first used."""
    url = (os.environ.get(SETTING) or DEFAULT_URL) if url is None else url
    if not isinstance(url, str):
        raise TypeError(f"store must be a URL, such as {DEFAULT_URL!r}, not a {type(url).__name__}")
    scheme, separator, rest = url.strip().partition("://")
    if not separator or (scheme := scheme.lower()) not in (*SCHEMES, *MANAGER_SCHEMES):
        known = ", ".join(f"{each}://" for each in (*SCHEMES, *MANAGER_SCHEMES))
        given = f"{scheme}://" if separator else "a plain path"  # No more, as it may hold a password.
        raise ValueError(f"store must be a URL that starts with one of {known} here, not {given}")
    if scheme == "sqlite":
        if not rest.startswith("/") or rest in ("/", "/:memory:"):
            raise ValueError(f"store must be sqlite:///relative.db or sqlite:////absolute.db, not {url!r}")
        rest = "/" + os.path.abspath(rest[1:])
    if not isinstance(token := os.environ.get(TOKEN_SETTING, "") if token is None else token, str):
        raise TypeError(f"token must be a string, not a {type(token).__name__}")
    url = f"{scheme}://{rest}"
    with _lock:
        if scheme in MANAGER_SCHEMES:
            url, token = url.rstrip("/"), token.strip()
            store = _open_stores[url, token] = _open_stores.get((url, token)) or _open_manager(url, token)
        else:
            store = _open_stores[url] = _open_stores.get(url) or SCHEMES[scheme](url)
    return store
