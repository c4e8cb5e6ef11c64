"""The statements that check a schema, and that create it from the files in sql/."""

import os
import re
from importlib.resources import files

from anyworker.stores import records, requests
from anyworker.stores.postgres.server import Server

MAX_KEY_LENGTH = 256  # An index holds the hash of a longer name.

# Each file uses the types of those before it.
_FILE_NAMES = (
    "tables",
    "context",
    "transitions",
    "additions",
    "staging",
    "queries",
    "settlements",
    "claims",
    "administration",
    "maintenance",
    "requests",
    "plain_addition",
)
# By default, a fifth of a table must be dead rows before a vacuum starts.
_AUTOVACUUM = {"vacuum_scale_factor": 0.01, "vacuum_threshold": 1000, "vacuum_cost_delay": 1}
# Together they leave a query one plan, whatever the statistics were when it was cached.
_DISABLED_SETTINGS = ("enable_seqscan", "enable_bitmapscan", "enable_sort", "enable_memoize", "jit")

_CONSTANTS = {
    "AUTOVACUUM": ", ".join(f"autovacuum_{name} = {value}" for name, value in _AUTOVACUUM.items()),
    "EXPIRY_ERROR": f"$text${records.EXPIRY_ERROR}$text$",
    "FORMAT": records.FORMAT,
    "MAINTENANCE_INTERVAL_MS": 250,
    "MAX_ADOPTED_COUNT": 1000,
    "MAX_ERROR_COUNT": records.MAX_ERROR_COUNT,
    "MAX_EVENT_BYTES": 7990,  # A payload, with its brackets, must be shorter than 8,000 bytes.
    "MAX_HISTORY_LENGTH": records.MAX_HISTORY_LENGTH,
    "MAX_HISTORY_PAGE_LENGTH": requests.MAX_HISTORY_PAGE_LENGTH,
    "MAX_KEY_LENGTH": MAX_KEY_LENGTH,
    "MAX_LEASE_DOUBLINGS": records.MAX_LEASE_DOUBLINGS,
    "MAX_PRIORITY": records.MAX_PRIORITY,
    "MAX_REPLY_BYTES": requests.MAX_REPLY_BYTES,
    "MAX_TIMER_COUNT": requests.MAX_TIMER_COUNT,
    "NEVER": records.NEVER,
    "WORK_EVENTS": ", ".join(f"'{name}'" for name in sorted(records.WORK_EVENTS)),
}


def _select_namespace(server: Server) -> str:
    return f"SELECT oid FROM pg_catalog.pg_namespace WHERE nspname = $name${server.schema}$name$"


def _has_schema(server: Server) -> str:
    """Not `to_regclass`, whose cache can miss a table that was created during the wait for a lock."""
    return f"""EXISTS (SELECT FROM pg_catalog.pg_class
        WHERE relname = 'store_format' AND relnamespace = ({_select_namespace(server)}))"""


def build_status_query(server: Server) -> bytes:
    """Its value is a JSON array: whether the server is a standby, and whether the schema is set up."""
    return f"SELECT json_build_array(pg_is_in_recovery(), {_has_schema(server)})".encode()


def build_format_query(server: Server) -> bytes:
    """The id includes the database's name, as `stage_jobs` expects."""
    columns = "format, schema_id || ' ' || current_database() AS schema_id"
    query = f"SELECT {columns} FROM {server.quoted_schema}.store_format"
    return f"SELECT to_json(stored) FROM ({query}) AS stored".encode()


def build_setup_script(server: Server) -> bytes:
    """One transaction, which does nothing if another process has set the schema up first."""
    schema = server.quoted_schema
    search_path = f"search_path = {schema}, pg_temp"
    settings = [search_path, "plan_cache_mode = force_generic_plan"]
    settings += [f"{name} = off" for name in _DISABLED_SETTINGS]
    values = _CONSTANTS | {
        "LOCK_SEED": int.from_bytes(os.urandom(7)),
        "SCHEMA": schema,
        "SCHEMA_ID": os.urandom(16).hex(),
        "SETTINGS": " ".join(f"SET {setting}" for setting in settings),
    }
    directory = files("anyworker.stores.postgres") / "sql"
    template = "\n".join((directory / f"{name}.sql").read_text("utf-8") for name in _FILE_NAMES)
    definitions = re.sub(r"\{\{(\w+)\}\}", lambda match: str(values[match[1]]), template)
    return f"""SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
        SET LOCAL {search_path};
        DO $setup$ BEGIN
            PERFORM pg_advisory_xact_lock(hashtextextended($name$anyworker {server.schema}$name$, 0));
            IF NOT EXISTS ({_select_namespace(server)}) THEN
                CREATE SCHEMA {schema};
            END IF;
            IF NOT {_has_schema(server)} THEN
                EXECUTE $definitions${definitions}$definitions$;
            END IF;
        END $setup$""".encode()
