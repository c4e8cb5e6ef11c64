"""Finds a service's primary by asking its Sentinels.

`redis.Sentinel.discover_master` believes the first Sentinel that answers, which during a failover may still
name the old primary. This module sends redis-py's Sentinel commands to all of them.
"""

from contextlib import suppress
from typing import Any, NamedTuple

import redis

from anyworker.errors import StoreError
from anyworker.stores.redis.topology import create_discovery_error, get_discovery_options
from anyworker.stores.redis.url import Address, RedisUrl
from anyworker.stores.store import ConnectionLost


class _View(NamedTuple):
    epoch: int  # Each failover increases it.
    primary: Address | None  # None while a replica is being promoted.


class SentinelTopology:
    max_idle_seconds = 5.0  # A replica takes longer than this to attach, be discovered, and be promoted.

    def __init__(self, url: RedisUrl) -> None:
        self._url = url
        self._clients: dict[Address, Any] = {}
        self._seeds = url.addresses  # The first one is the last that has answered.
        self._primary: Address | None = None
        self._has_answered = False

    def get_address(self, key: str | None) -> Address:
        return self._primary or self._discover()

    def invalidate(self, failed_address: Address | None = None) -> None:
        self._primary = None

    def is_primary(self, address: Address) -> bool:
        return self._discover() == address

    def receives_events(self, address: Address) -> bool:
        with suppress(redis.RedisError):
            if self._read_primary(self._seeds[0]) == address:
                return True
        with suppress(StoreError):  # A subscription does not need the Sentinels.
            return self.is_primary(address)
        return True

    def copy(self) -> "SentinelTopology":
        topology = SentinelTopology(self._url)
        topology._seeds, topology._has_answered = self._seeds, self._has_answered
        return topology

    def close(self) -> None:
        self._primary = None
        while self._clients:
            _, client = self._clients.popitem()
            client.connection_pool.disconnect()

    def _discover(self) -> Address:
        self._primary = None
        views = self._read_views()
        epoch = max(view.epoch for view in views)
        primary, *others = {view.primary for view in views if view.epoch == epoch}
        if primary is None or others:
            message = f"{self._url.label}: a failover is in progress"
            raise ConnectionLost(message, retry_seconds=self._url.failover_timeout)
        self._primary = primary
        return primary

    def _read_views(self) -> list[_View]:
        """From one seed and all its peers, since the URL may omit the Sentinel that leads a failover."""
        url = self._url
        errors: dict[Address, BaseException] = {}
        for seed in self._seeds:
            try:
                views = [self._read_view(seed)]
                states = self._get_client(seed).sentinel_sentinels(url.service)
            except redis.RedisError as error:
                errors[seed] = error
                continue
            peers = [Address(state["ip"], state["port"]) for state in states if not state["is_sdown"]]
            for peer in peers:
                with suppress(redis.RedisError):
                    views.append(self._read_view(peer))
            self._seeds, self._has_answered = list(dict.fromkeys([seed, *peers, *url.addresses])), True
            return views
        for seed, cause in errors.items():
            if "No such master" in str(cause):
                raise StoreError(f"{url.label}: the Sentinel at {seed} monitors no service {url.service!r}")
            if "unknown command 'sentinel'" in str(cause).lower().replace("`", "'"):
                raise StoreError(f"{url.label}: {seed} is not a Sentinel. Use {url.base_scheme}://{seed}")
        summary = f"{url.label}: cannot ask any Sentinel"
        if not self._has_answered:
            summary += ", for which the URL's options are sentinel_username and sentinel_password"
        raise create_discovery_error(summary, errors, url.failover_timeout if self._has_answered else 0)

    def _read_view(self, sentinel: Address) -> _View:
        state = self._get_client(sentinel).sentinel_master(self._url.service)
        primary = self._read_primary(sentinel)  # Unlike `state`, it changes as soon as the promotion is seen.
        is_promoting = "failover_in_progress" in state["flags"] and primary == (state["ip"], state["port"])
        return _View(int(state["config-epoch"]), None if is_promoting else primary)

    def _read_primary(self, sentinel: Address) -> Address | None:
        reply = self._get_client(sentinel).sentinel_get_master_addr_by_name(self._url.service)
        return Address(*reply) if reply else None

    def _get_client(self, sentinel: Address) -> Any:
        if sentinel not in self._clients:
            options = get_discovery_options(self._url) | self._url.sentinel_credentials | sentinel._asdict()
            self._clients[sentinel] = redis.Redis(connection_pool=redis.ConnectionPool(**options))
        return self._clients[sentinel]
