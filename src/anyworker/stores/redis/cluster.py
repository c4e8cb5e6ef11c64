"""Finds the nodes of a Redis Cluster, and the node for a key, with redis-py's `RedisCluster`."""

import copy
from collections.abc import Iterable
from math import inf
from time import monotonic
from typing import Any, Self

import redis
from redis.cluster import RedisCluster
from redis.exceptions import RedisClusterException, SlotNotCoveredError

from anyworker.errors import StoreError
from anyworker.stores.redis.topology import create_discovery_error, get_discovery_options
from anyworker.stores.redis.url import Address, RedisUrl
from anyworker.stores.store import ConnectionLost

MIN_DISCOVERY_INTERVAL_SECONDS = 0.25  # Each discovery takes tens of milliseconds of CPU time.


def _create_connection_class(url: RedisUrl) -> type:
    """It carries the URL's options, since `RedisCluster` drops some, such as `ssl_check_hostname` in 5.3."""
    options = get_discovery_options(url)
    base: Any = options.pop("connection_class", redis.Connection)

    class DiscoveryConnection(base):  # type: ignore[misc]
        def __init__(self, **arguments: Any) -> None:
            super().__init__(**arguments | options)

    return DiscoveryConnection


def _get_addresses(nodes: Iterable[Any]) -> list[Address]:
    return sorted(Address(node.host, node.port) for node in nodes)


def _get_cause(error: BaseException) -> BaseException:
    """redis-py reports every error reply, even a denial, as "Cluster mode is not enabled"."""
    while isinstance(error, RedisClusterException) and (cause := error.__cause__ or error.__context__):
        error = cause
    return error


class ClusterTopology:
    max_idle_seconds = inf  # The cluster itself tells a replaced primary at once.

    def __init__(self, url: RedisUrl) -> None:
        self._url = url
        self._connection_class = _create_connection_class(url)
        self._client: RedisCluster | None = None  # It is closed, and serves only as the map of slots.
        self._primaries: list[Address] = []  # The first one carries the events.
        self._seeds = url.addresses
        self._has_answered = False
        self._is_stale, self._discovered_at = True, -inf

    def get_address(self, key: str | None) -> Address:
        is_due = self._is_stale and monotonic() > self._discovered_at + MIN_DISCOVERY_INTERVAL_SECONDS
        client = self._client
        if client is None or is_due:
            try:
                client = self._discover(self._seeds)
            except ConnectionLost:
                if client is None:  # Otherwise the old map is still right for the nodes that are up.
                    raise
        if key is None:
            return self._primaries[0]
        try:
            node = client.get_node_from_key(key)  # type: ignore[no-untyped-call]
        except SlotNotCoveredError as error:
            self.invalidate()
            raise ConnectionLost(f"{self._url.label}: {error}", False, self._url.failover_timeout) from None
        return Address(node.host, node.port)

    def invalidate(self, failed_address: Address | None = None) -> None:
        self._is_stale = True
        self._seeds = sorted(self._seeds, key=lambda address: address == failed_address)
        self._primaries = sorted(self._primaries, key=lambda address: address == failed_address)

    def is_primary(self, address: Address) -> bool:
        self._discover([other for other in self._primaries if other != address] or self._seeds)
        return address in self._primaries

    def receives_events(self, address: Address) -> bool:
        return True  # Every node receives every message.

    def copy(self) -> Self:
        return copy.copy(self)  # No attribute is changed in place.

    def close(self) -> None:
        """No connection outlives a discovery."""

    def _discover(self, seeds: list[Address]) -> RedisCluster:
        errors: dict[Address, BaseException] = {}
        try:
            for seed in seeds:
                try:
                    return self._read_slots(seed)
                except RedisClusterException as error:
                    errors[seed] = _get_cause(error)
                except (redis.RedisError, IndexError) as error:
                    # The seed has answered, but the first primary has not, or no node has a slot yet.
                    errors[seed], self._has_answered = error, True
        finally:
            self._discovered_at = monotonic()
        for seed, cause in errors.items():
            if "cluster support disabled" in str(cause):
                raise StoreError(
                    f"{self._url.label}: {seed} is not in cluster mode. Use {self._url.base_scheme}://{seed}"
                )
        retry_seconds = self._url.failover_timeout if self._has_answered else 0
        raise create_discovery_error(f"{self._url.label}: cannot read the hash slots", errors, retry_seconds)

    def _read_slots(self, seed: Address) -> RedisCluster:
        client: Any = RedisCluster(
            url=f"redis://{seed}",
            connection_class=self._connection_class,
            require_full_coverage=False,
            protocol=2,
            decode_responses=True,
        )
        client.disconnect_connection_pools()
        client.close()
        primaries = _get_addresses(client.get_primaries())
        # A stable order keeps one publisher's messages on one node, and so in order.
        self._primaries = [each for each in dict.fromkeys(self._primaries + primaries) if each in primaries]
        nodes = _get_addresses(client.get_nodes()) + self._url.addresses
        # The seed goes last, so that a node with an outdated map is not asked each time.
        seeds = [each for each in dict.fromkeys(self._seeds + nodes) if each in nodes]
        self._seeds = sorted(seeds, key=lambda address: address == seed)
        self._client, self._has_answered, self._is_stale = client, True, False
        return client  # type: ignore[no-any-return]
