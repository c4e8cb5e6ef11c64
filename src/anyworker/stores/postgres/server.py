"""The server that a URL names: how to connect to it, and what its errors mean."""

import os
import re
from math import inf
from typing import Any
from urllib.parse import quote, unquote

import psycopg
from psycopg.conninfo import conninfo_to_dict

from anyworker.errors import StoreError, StoreUnavailable, Unauthorized
from anyworker.stores.store import ConnectionLost

DEFAULT_SCHEMA = "anyworker"
DEFAULT_TIMEOUT_SECONDS = 30.0
MIN_MAJOR_VERSION = 14
MAX_SCHEMA_BYTES = 63  # The server silently truncates a longer name.
_DEFAULT_PARAMETERS: dict[str, Any] = {"fallback_application_name": "anyworker", "keepalives_idle": "30"}
_OWN_PARAMETERS = ("schema", "listen_host", "listen_port", "socket_timeout")

# It allows one "@" only: with another, libpq would take a part of the password for the host, and show it.
_match_url = re.compile(
    r"(?P<scheme>\w+://)(?:(?P<user>[^@/?:]*)(?::[^@/?]*)?@)?(?P<address>[^@?]*)(?:\?(?P<query>[^@]*))?"
).fullmatch
# A failure to connect has no SQLSTATE in libpq.
_is_denial = re.compile(
    r"authentication failed|no password supplied|pg_hba\.conf|permission denied for|not permitted to log in"
    r'|role ".*" does not exist|no such user'
).search
_is_misconfiguration = re.compile(
    r'database ".*" does not exist|no such database|invalid \w+ value|unsupported startup parameter'
).search
# A new connection reaches the new primary after a failover, and sets a dropped schema up again.
_RECONNECT_STATES = ("25006", "3F000")
_DENIAL_STATES = ("28", "42501")
_CONNECTION_STATES = ("08", "57P", "53300")
_OUTAGE_STATES = ("40", "53", "55P03", "57", "58")


class Server:
    def __init__(self, url: str) -> None:
        self.label, self._parameters, options = _parse_url(url)
        self.schema = _validate_schema(options.get("schema", DEFAULT_SCHEMA))
        self.quoted_schema = '"' + self.schema.replace('"', '""') + '"'
        if self.schema != DEFAULT_SCHEMA:
            self.label += f"?schema={quote(self.schema)}"
        self.timeout = _parse_timeout(options.get("socket_timeout"))
        self._listen_parameters = {
            name: value for name in ("host", "port") if (value := options.get(f"listen_{name}"))
        }

    def connect(self, for_listening: bool = False) -> psycopg.Connection[Any]:
        """In autocommit, with no prepared statements, which a pooler in transaction mode would lose."""
        parameters = _DEFAULT_PARAMETERS | self._parameters
        if for_listening:
            if "host" in self._listen_parameters:
                parameters.pop("hostaddr", None)
            parameters |= self._listen_parameters
        if "PGCONNECT_TIMEOUT" not in os.environ:
            parameters.setdefault("connect_timeout", "5")
        if "," in parameters.get("host", ""):
            parameters.setdefault("target_session_attrs", "read-write")
        parameters["client_encoding"] = "UTF8"
        connection = psycopg.connect(autocommit=True, prepare_threshold=None, **parameters)
        if (major_version := connection.info.server_version // 10_000) < MIN_MAJOR_VERSION:
            connection.close()
            raise StoreError(
                f"{self.label} is PostgreSQL {major_version}, "
                f"and anyworker needs PostgreSQL {MIN_MAJOR_VERSION} or later"
            )
        return connection

    def convert_error(self, error: Exception, was_sent: bool = False) -> StoreError:
        if isinstance(error, StoreError):
            return error
        if isinstance(error, TimeoutError | psycopg.errors.ConnectionTimeout):
            return StoreUnavailable(f"{self.label}: Timeout while waiting for the server")
        if isinstance(error, psycopg.Error) and (state := error.sqlstate):
            # The rest of the server's message may quote a job's data.
            return _convert_state(state, f"{self.label}: {error.diag.message_primary or error}", was_sent)
        text = " ".join(str(error).split())
        message = f"{self.label}: {text}"
        if _is_denial(text):
            return Unauthorized(message)
        if isinstance(error, OSError | psycopg.OperationalError) and not _is_misconfiguration(text):
            return ConnectionLost(message, was_sent)
        return StoreError(message)


def _convert_state(state: str, message: str, was_sent: bool) -> StoreError:
    if state in _RECONNECT_STATES:
        return ConnectionLost(message)
    if state.startswith(_DENIAL_STATES) or (state.startswith("08") and _is_denial(message)):
        return Unauthorized(message)
    if state.startswith(_CONNECTION_STATES):
        return ConnectionLost(message, was_sent)
    return StoreUnavailable(message) if state.startswith(_OUTAGE_STATES) else StoreError(message)


def _parse_url(url: str) -> tuple[str, dict[str, Any], dict[str, str]]:
    """Returns the label, libpq's parameters, and those of `_OWN_PARAMETERS`."""
    if match := _match_url(url):
        options, libpq_pairs = {}, []
        for pair in filter(None, (match["query"] or "").split("&")):
            name, _, value = pair.partition("=")
            if name in _OWN_PARAMETERS:
                options[name] = unquote(value)
            else:
                libpq_pairs.append(pair)
        base_url = url.partition("?")[0]
        parameters = _parse_libpq_url(f"{base_url}?{'&'.join(libpq_pairs)}")
        if parameters is not None:
            user = f"{match['user']}@" if match["user"] else ""
            return match["scheme"] + user + match["address"], parameters, options
        # A name that follows a password may be the rest of that password.
        for pair in libpq_pairs if _parse_libpq_url(base_url) is not None else ():
            if "password" in (name := pair.partition("=")[0]):
                break
            if _parse_libpq_url(f"postgresql://?{pair}") is None:
                raise ValueError(f"store has a URL parameter that libpq does not accept: {name!r:.40}")
    raise ValueError(
        "store must be a PostgreSQL URL, such as postgresql://user:password@host:5432/database. "
        "In a user name, password or parameter, percent-encode all but letters and digits."
    )


def _parse_libpq_url(url: str) -> dict[str, Any] | None:
    try:
        parameters = conninfo_to_dict(url)
    except (psycopg.Error, ValueError):  # Its message may quote the password.
        return None
    has_valid_ports = re.fullmatch(r"[\d,]*", str(parameters.get("port", "")))
    return parameters if has_valid_ports and "\0" not in url else None


def _validate_schema(schema: str) -> str:
    """A "$" could end the quoting of a function's body."""
    if not 0 < len(schema.encode()) <= MAX_SCHEMA_BYTES or re.search(r"^pg_|[$\0]", schema):
        raise ValueError(
            f"schema in the store's URL must have 1 to {MAX_SCHEMA_BYTES} bytes, "
            f"with no '$' and no 'pg_' prefix, got {schema!r:.80}"
        )
    return schema


def _parse_timeout(text: str | None) -> float:
    try:
        if 0 < (seconds := DEFAULT_TIMEOUT_SECONDS if text is None else float(text)) < inf:
            return seconds
    except ValueError:
        pass
    raise ValueError(
        f"socket_timeout in the store's URL must be a positive number of seconds, got {text!r:.20}"
    )
