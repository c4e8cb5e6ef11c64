"""The store that all of a row's contestants use. Their processes learn its URL from the environment."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

SETTING = "BENCHMARK_STORE"
# Unlike /tmp it is never in memory, and unlike .build the user that runs PostgreSQL can enter it.
DISK_TEMPORARY_DIRECTORY = "/var/tmp"


def create_disk_directory() -> TemporaryDirectory[str]:
    """The system's temporary directory may be in memory, where a synced commit costs nothing."""
    return TemporaryDirectory(dir=Path(__file__).parent.parent / ".build")


@contextmanager
def shared_store(kind: str) -> Iterator[None]:
    with create_disk_directory() as directory, ExitStack() as stack:
        if kind == "Redis":
            from tools.redis_server import RedisServer  # A page has no tools.

            url = stack.enter_context(RedisServer(Path(directory))).url
        elif kind == "PostgreSQL":
            from tools.postgres_server import PostgresServer

            url = stack.enter_context(PostgresServer(parent_directory=DISK_TEMPORARY_DIRECTORY)).url
        else:
            url = f"sqlite:///{directory}/jobs.db"
        with patch.dict(os.environ, {SETTING: url}):
            yield


def store_url() -> str:
    return os.environ.get(SETTING, "indexeddb://bench")
