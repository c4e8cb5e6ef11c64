"""One Redis server: how to connect to it, whether it suits its URL, and what its errors mean."""

import re
from math import inf
from typing import NamedTuple

import redis
from redis.exceptions import AuthenticationError, NoPermissionError

from anyworker.errors import StoreError, StoreUnavailable, Unauthorized
from anyworker.stores.redis.connection import Connection, ReplyError
from anyworker.stores.redis.scripts import pack_command
from anyworker.stores.redis.url import Address, RedisUrl
from anyworker.stores.store import ConnectionLost

MIN_VERSION = (6, 2)

# Redis 6.2 reports an error inside a script as ERR, followed by the original text.
is_denial = re.compile(r"\b(NOAUTH|NOPERM|WRONGPASS)\b|user executing the script|ACL failure").search
_is_outage = re.compile(r"\b(BUSY|CLUSTERDOWN|MISCONF|NOREPLICAS|TRYAGAIN)\b").search
# A new connection loads the scripts again, and after a failover it reaches the new primary.
requires_reconnect = re.compile(r"\b(LOADING|MASTERDOWN|NOSCRIPT|READONLY)\b|max number of clients").search
is_slot_refusal = re.compile(r"(ASK|CLUSTERDOWN|MOVED|TRYAGAIN) ").match
_is_from_cluster = re.compile(r"(ASK|MOVED) \d+ |SELECT is not allowed in cluster mode").match
_is_from_sentinel = re.compile(r"unknown command .SELECT").match


class SlotUnavailable(ConnectionLost):
    """A cluster node has refused a command, since the key's slot is migrating, elsewhere or down."""

    is_migrating = False


class ServerStatus(NamedTuple):
    is_replica: bool = False
    risks: tuple[str, ...] = ()  # The settings that can lose jobs, each with its remedy.


def parse_info(text: str) -> ServerStatus:
    """From the reply to INFO, since hosted servers forbid CONFIG."""
    info = dict(re.findall(r"(?m)^(role|loading|aof_enabled|maxmemory|maxmemory_policy):(\S*)", text))
    if info.get("loading") == "1":  # Meanwhile aof_enabled is 0, whatever the setting.
        raise ReplyError("LOADING Redis is loading the dataset in memory")
    if info.get("role") == "slave":  # It refuses jobs anyway.
        return ServerStatus(is_replica=True)
    risks = []
    if info.get("aof_enabled") == "0":
        risks.append("appendonly is no, so a restart loses jobs (set it to yes)")
    # A volatile policy evicts only keys that expire, and none of these do.
    if (policy := info.get("maxmemory_policy", "")).startswith("allkeys") and info.get("maxmemory") != "0":
        risks.append(f"maxmemory-policy is {policy}, so a full server evicts jobs (set it to noeviction)")
    return ServerStatus(risks=tuple(risks))


def describe_error(error: BaseException) -> str:
    """Redis quotes the arguments of an unknown command, which for AUTH are the credentials."""
    return str(error).partition(", with args beginning with")[0]


def _count_shards(connection: Connection) -> int:
    try:
        match = re.search(rb"cluster_size:(\d+)", connection.execute(pack_command("CLUSTER", "INFO")))
    except ReplyError:  # As from a cluster's proxy.
        return 1
    return int(match[1]) if match else 1


class Server:
    """The server of a plain URL, or with `address`, a node that discovery has found."""

    def __init__(self, url: RedisUrl, address: Address | None = None) -> None:
        self.url, self.database, self.is_cluster = url, url.database, url.is_cluster
        self.label = f"{url.label} (node {address})" if address else url.label
        self._is_discovered = address is not None
        self._pool = redis.ConnectionPool(**url.options | (address._asdict() if address else {}))
        self.timeout: float = url.options["socket_timeout"]

    def create_connection(self, max_timeout: float = inf) -> Connection:
        """It connects on first use."""
        options = self._pool.connection_kwargs | {"socket_timeout": min(self.timeout, max_timeout)}
        return Connection(self._pool.connection_class(**options))

    def read_info(self, connection: Connection) -> str:
        """Raises a `StoreError` if the server is too old, or needs another kind of URL."""
        text: str = connection.execute(pack_command("INFO")).decode("latin-1")
        version = re.search(r"(?m)^redis_version:((\d+)\.(\d+)\S*)", text)
        if version and (int(version[2]), int(version[3])) < MIN_VERSION:
            raise StoreError(
                f"{self.label} runs Redis {version[1]}, and anyworker needs Redis "
                f"{'.'.join(map(str, MIN_VERSION))} or later."
            )
        modes = re.findall(r"(?m)^(?:redis|server)_mode:(\w+)", text)  # Valkey has the second name.
        if "sentinel" in modes:
            raise self._create_sentinel_error()
        if "cluster" in modes and not self.is_cluster and _count_shards(connection) > 1:
            raise self._create_cluster_error()
        return text

    def convert_error(self, error: Exception, was_sent: bool = False) -> StoreError:
        if isinstance(error, StoreError):
            return error
        text = describe_error(error)
        message, retry_seconds = f"{self.label}: {text}", self.url.failover_timeout
        if self.is_cluster and is_slot_refusal(text):
            return self._create_slot_error(text)
        if _is_from_cluster(text):
            return self._create_cluster_error()
        if _is_from_sentinel(text):
            return self._create_sentinel_error()
        if isinstance(error, ReplyError):
            if requires_reconnect(text):
                return ConnectionLost(message, was_sent, retry_seconds)
            if is_denial(text):
                return Unauthorized(message)
            return StoreUnavailable(message) if _is_outage(text) else StoreError(message)
        if isinstance(error, AuthenticationError | NoPermissionError):
            return Unauthorized(message)
        if isinstance(error, TimeoutError | redis.TimeoutError):
            message = f"{self.label}: Timeout while waiting for the server"
            if not self._is_discovered:  # No other server can take over.
                return StoreUnavailable(message)
        elif not isinstance(error, OSError | redis.ConnectionError):
            return StoreError(message)
        return ConnectionLost(message, was_sent, 0 if "CERTIFICATE_VERIFY_FAILED" in text else retry_seconds)

    def _create_slot_error(self, text: str) -> SlotUnavailable:
        is_migrating = text.startswith(("ASK", "TRYAGAIN"))
        cause = (
            "the migration of the hash slot has not ended" if is_migrating else "the hash slot is not served"
        )
        error = SlotUnavailable(f"{self.label}: {cause} ({text})", retry_seconds=self.url.failover_timeout)
        error.is_migrating = is_migrating
        return error

    def _create_cluster_error(self) -> StoreError:
        return StoreError(f"{self.label} is a node of a Redis Cluster. Use {self._suggest_url('cluster')}")

    def _create_sentinel_error(self) -> StoreError:
        return StoreError(
            f"{self.label} is a Sentinel. Use {self._suggest_url('sentinel')}/SERVICE/{self.database}, "
            "where SERVICE is the name under which it monitors the primary."
        )

    def _suggest_url(self, suffix: str) -> str:
        options = self._pool.connection_kwargs
        address = Address(options.get("host", "localhost"), options.get("port", 6379))
        return f"{self.url.base_scheme}+{suffix}://{address}"
