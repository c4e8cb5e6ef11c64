"""Parses the URL of a Redis server, of a Redis Cluster, or of a service that Sentinels monitor."""

import re
from math import inf, nan
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

import redis
from redis.connection import parse_url

DEFAULT_OPTIONS = {"socket_timeout": 30, "socket_connect_timeout": 5, "socket_keepalive": True}
DEFAULT_FAILOVER_TIMEOUT = "60"  # By default, Sentinel takes 30 seconds to declare a primary down.
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


class _Syntax(NamedTuple):
    example: str
    path_pattern: str
    default_port: int


_SYNTAX_BY_SUFFIX = {
    "": _Syntax("redis://:password@host:6379/0", r"/?(?P<database>\d*)", 6379),
    "cluster": _Syntax("redis+cluster://:password@host1:6379,host2:6379", r"/?(?P<database>\d*)", 6379),
    "sentinel": _Syntax(
        "redis+sentinel://:password@host1:26379,host2:26379/service/0",
        r"/(?P<service>[^/]+)(/(?P<database>\d*))?",
        26379,
    ),
}


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class RedisUrl:
    def __init__(self, url: str) -> None:
        self.base_scheme, _, suffix = url.partition("://")[0].partition("+")
        self.is_cluster, self.is_sentinel = suffix == "cluster", suffix == "sentinel"
        syntax = _SYNTAX_BY_SUFFIX[suffix]
        try:
            options = self._parse(url, syntax, has_host_list=bool(suffix))
        except ValueError:  # Its message may quote a part of the password.
            raise ValueError(
                f"store must be a Redis URL, such as {syntax.example}. "
                "In a password, percent-encode all but letters and digits."
            ) from None
        self.database: int = options.get("db", 0)
        if self.is_cluster and self.database:
            raise ValueError(f"A Redis Cluster has only database 0, got db={self.database}")
        self.allows_data_loss = _pop_boolean(options, "allow_data_loss", "false")
        self.waits_for_replicas = bool(suffix) and _pop_boolean(options, "wait_for_replicas", "true")
        self.failover_timeout = _pop_failover_timeout(options) if suffix else 0.0
        self.sentinel_credentials = {
            name: options.pop(f"sentinel_{name}", None)
            for name in ("username", "password")
            if self.is_sentinel
        }
        if self.base_scheme == "rediss":  # redis-py 5 accepts a certificate for any host name by default.
            options.setdefault("ssl_check_hostname", options.get("ssl_cert_reqs") != "none")
        try:
            pool = redis.ConnectionPool(**options)
            pool.connection_class(**pool.connection_kwargs)
        except (TypeError, redis.RedisError) as error:
            raise ValueError(f"store has an option that redis-py does not accept: {error}") from None
        self.options = options  # For `redis.ConnectionPool`.

    def _parse(self, url: str, syntax: _Syntax, has_host_list: bool) -> dict[str, Any]:
        scheme, _, rest = url.partition("://")
        authority, *_ = re.split(r"[/?#]", rest, maxsplit=1)
        credentials, separator, hosts = authority.rpartition("@")
        parts = urlsplit(f"//host{rest.removeprefix(authority)}")
        path = re.fullmatch(syntax.path_pattern, parts.path)
        if not path or url.count("@") > authority.count("@"):
            raise ValueError  # A part of the password would be taken for the host, and shown.
        self.label = f"{scheme}://{hosts}{parts.path}"
        self.service = unquote(path.groupdict().get("service", ""))
        self.addresses = [_parse_address(host, syntax) for host in hosts.split(",") if has_host_list]
        location = f"{self.addresses[0] if has_host_list else hosts}/{path['database'] or ''}"
        server_url = f"{self.base_scheme}://{credentials}{separator}{location}?{parts.query}"
        options: dict[str, Any] = parse_url(server_url)  # type: ignore[no-untyped-call]
        return DEFAULT_OPTIONS | options | {"protocol": 2}


def _parse_address(text: str, syntax: _Syntax) -> Address:
    parts = urlsplit(f"//{text}")
    if not parts.hostname:
        raise ValueError
    return Address(parts.hostname, parts.port or syntax.default_port)


def _pop_boolean(options: dict[str, Any], name: str, default: str) -> bool:
    if (text := options.pop(name, default).strip().lower()) not in _BOOLEANS:
        raise ValueError(f"{name} in the store's URL must be true or false, got {text!r:.20}")
    return _BOOLEANS[text]


def _pop_failover_timeout(options: dict[str, Any]) -> float:
    text = options.pop("failover_timeout", DEFAULT_FAILOVER_TIMEOUT)
    try:
        seconds = float(text)
    except ValueError:
        seconds = nan
    if not 0 <= seconds < inf:
        raise ValueError(f"failover_timeout in the store's URL must be a number of seconds, got {text!r:.20}")
    return seconds
