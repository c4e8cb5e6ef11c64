"""What the routing driver needs to know of a deployment in which the primary can change."""

from typing import Any, Protocol

from redis.exceptions import AuthenticationError, NoPermissionError

from anyworker.errors import StoreError, Unauthorized
from anyworker.stores.redis.server import describe_error
from anyworker.stores.redis.url import Address, RedisUrl
from anyworker.stores.store import ConnectionLost

DISCOVERY_TIMEOUT_SECONDS = 2.0  # Another address may answer, so a silent one must not delay it for long.


class Topology(Protocol):
    """One thread at a time uses it. Every failure is a `StoreError`."""

    # After this long without a request, a failover may have left no trace in the old primary's replicas.
    max_idle_seconds: float

    def get_address(self, key: str | None) -> Address:
        """The primary that has `key`, or with None, the server for publishing and subscribing."""

    def invalidate(self, failed_address: Address | None = None) -> None:
        """Makes `get_address` repeat the discovery."""

    def is_primary(self, address: Address) -> bool:
        """Asks other servers than that at `address`, which is the last to learn of its replacement."""

    def receives_events(self, address: Address) -> bool:
        """Whether a subscription at `address` is still of use. It is called every few seconds."""

    def copy(self) -> "Topology":
        """One that knows the same addresses and shares no connection, for another thread or process."""

    def close(self) -> None: ...


def get_discovery_options(url: RedisUrl) -> dict[str, Any]:
    names = ("socket_timeout", "socket_connect_timeout")
    timeouts = {name: min(url.options[name], DISCOVERY_TIMEOUT_SECONDS) for name in names}
    options = url.options | timeouts | {"decode_responses": True}
    return {name: value for name, value in options.items() if name not in ("host", "port", "db")}


def create_discovery_error(
    summary: str, errors: dict[Address, BaseException], retry_seconds: float
) -> StoreError:
    details = "; ".join(f"{address}: {describe_error(error)}" for address, error in errors.items())
    if any(isinstance(error, AuthenticationError | NoPermissionError) for error in errors.values()):
        return Unauthorized(f"{summary} ({details})")
    return ConnectionLost(f"{summary} ({details})", retry_seconds=retry_seconds)
