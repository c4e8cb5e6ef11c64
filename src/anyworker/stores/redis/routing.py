"""The driver for Redis Cluster and Sentinel. It sends each request to the current primary for its queue.

A request that meets a failover or a migrating slot ends as `ConnectionLost`, as do the later ones for its
queue, and the store sends them again in order.
"""

from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any

from anyworker.errors import StoreError
from anyworker.stores.records import Event, Feed
from anyworker.stores.redis.cluster import ClusterTopology
from anyworker.stores.redis.cluster_pipeline import ClusterPipeline
from anyworker.stores.redis.driver import REQUEST_ERRORS, RedisDriver
from anyworker.stores.redis.pipeline import Pipeline
from anyworker.stores.redis.replication import ReplicationBarrier
from anyworker.stores.redis.scripts import QUEUES_KEY, get_key
from anyworker.stores.redis.sentinel import SentinelTopology
from anyworker.stores.redis.server import Server, SlotUnavailable
from anyworker.stores.redis.subscriber import RedisSubscriber
from anyworker.stores.redis.topology import Topology
from anyworker.stores.redis.url import Address, RedisUrl
from anyworker.stores.requests import ListQueues, Request
from anyworker.stores.store import ConnectionLost

SUBSCRIPTION_CHECK_SECONDS = 1.0


def _get_routing_key(request: Request[Any]) -> str | None:
    if request.queue:
        return get_key(request.queue, "about")
    return QUEUES_KEY if type(request) is ListQueues else None


class _NodeDriver(RedisDriver):
    """Reports a result only when the node's replicas have it."""

    def __init__(
        self, url: RedisUrl, address: Address, topology: Topology, get_node: Callable[[str], "_NodeDriver"]
    ) -> None:
        super().__init__(Server(url, address))
        self._address, self._topology, self._get_node = address, topology, get_node
        self._barrier = ReplicationBarrier(self._server, self._is_primary, topology.max_idle_seconds)

    def run(self, requests: list[Request[Any]]) -> list[Any]:
        outcomes = super().run(requests)
        for error in {outcome for outcome in outcomes if isinstance(outcome, ConnectionLost)}:
            self._invalidate_topology(error)
        return outcomes

    def _create_pipeline(self, requests: list[Request[Any]]) -> Pipeline:
        return (ClusterPipeline if self._server.is_cluster else Pipeline)(self._server, requests)

    def _exchange(self, pipeline: Pipeline) -> None:
        try:
            pipeline.exchange(self._connection)
            self._wait_for_replicas()
        except REQUEST_ERRORS:
            pipeline.discard_replies()
            raise

    def _execute_for_key(self, key: str, command: bytes) -> Any:
        if (node := self._get_node(key)) is self:
            return self._connection.execute(command)
        return node._execute_alone(command)

    def _execute_alone(self, command: bytes) -> Any:
        try:
            self._load_scripts()
            reply = self._connection.execute(command)
            self._wait_for_replicas()
        except REQUEST_ERRORS as error:
            self.disconnect()
            raise self._server.convert_error(error) from None
        return reply

    def _wait_for_replicas(self) -> None:
        if self._server.url.waits_for_replicas:
            self._barrier.wait(self._connection)

    def _is_primary(self) -> bool:
        try:
            return self._topology.is_primary(self._address)
        except ConnectionLost as error:  # Unlike this error, the converted one has `was_sent`.
            raise ConnectionError(str(error).removeprefix(f"{self._server.url.label}: ")) from None

    def _invalidate_topology(self, error: ConnectionLost) -> None:
        if not isinstance(error, SlotUnavailable):
            self._topology.invalidate(self._address)
        elif not error.is_migrating:
            self._topology.invalidate()


class _NodeSubscriber(RedisSubscriber):
    """A replaced primary keeps its connections for several seconds, in which they receive nothing."""

    def __init__(self, url: RedisUrl, topology: Topology) -> None:
        self._topology, self._address = topology, topology.get_address(None)
        super().__init__(Server(url, self._address))
        self._checked_at = monotonic()

    def receive(self) -> list[tuple[Feed | None, Sequence[Event]]]:
        if monotonic() > self._checked_at + SUBSCRIPTION_CHECK_SECONDS:
            if not self._topology.receives_events(self._address):
                raise self._server.convert_error(ConnectionError("A failover has replaced this primary"))
            self._checked_at = monotonic()
        return super().receive()

    def close(self) -> None:
        super().close()
        self._topology.close()

    def _convert_error(self, error: Exception) -> StoreError:
        self._topology.invalidate(self._address)
        return super()._convert_error(error)


class RoutingDriver:
    def __init__(self, url: RedisUrl) -> None:
        self._url, self.label = url, url.label
        self._reset(ClusterTopology(url) if url.is_cluster else SentinelTopology(url))

    def _reset(self, topology: Topology) -> None:
        self._topology = topology
        self._event_topology: Topology | None = None
        self._nodes: dict[Address, _NodeDriver] = {}

    def run(self, requests: list[Request[Any]]) -> list[Any]:
        outcomes: list[Any] = [None] * len(requests)
        keys = [_get_routing_key(request) for request in requests]
        routes = self._route_keys(keys)
        positions_by_node: dict[_NodeDriver, list[int]] = {}
        for position, key in enumerate(keys):
            if isinstance(route := routes[key], StoreError):
                outcomes[position] = route
            else:
                positions_by_node.setdefault(route, []).append(position)
        for node, positions in positions_by_node.items():
            node_outcomes = node.run([requests[position] for position in positions])
            for position, outcome in zip(positions, node_outcomes, strict=True):
                outcomes[position] = outcome
        return outcomes

    def try_run(self, requests: list[Request[Any]], timeout: float) -> None:
        """Neither a discovery nor a wait for replicas fits in `timeout`."""

    def create_subscriber(self) -> RedisSubscriber:
        self._event_topology = self._event_topology or self._topology.copy()
        return _NodeSubscriber(self._url, self._event_topology)

    def disconnect(self) -> None:
        for node in self._nodes.values():
            node.disconnect()
        self._topology.close()

    def prepare_fork(self) -> Callable[[bool], object]:
        return lambda is_child: self._reset_in_child() if is_child else None

    def _reset_in_child(self) -> None:
        for node in self._nodes.values():
            node.disconnect()
        self._reset(self._topology.copy())  # Another thread may have held a lock of redis-py's.

    def _route_keys(self, keys: list[str | None]) -> dict[str | None, _NodeDriver | StoreError]:
        """Each key is looked up once, so that a discovery cannot split a queue's requests between nodes."""
        routes: dict[str | None, _NodeDriver | StoreError] = {}
        for key in dict.fromkeys(keys):
            try:
                routes[key] = self._get_node(key)
            except StoreError as error:
                routes[key] = error
        return routes

    def _get_node(self, key: str | None) -> _NodeDriver:
        address = self._topology.get_address(key)
        if address not in self._nodes:
            self._nodes[address] = _NodeDriver(self._url, address, self._topology, self._get_node)
        return self._nodes[address]


def create_driver(text: str) -> RedisDriver | RoutingDriver:
    url = RedisUrl(text)
    return RoutingDriver(url) if url.is_cluster or url.is_sentinel else RedisDriver(Server(url))
