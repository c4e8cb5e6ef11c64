"""What the backend derives from the settings of a Django database connection."""

import re
from collections.abc import Mapping
from os import PathLike
from typing import Any
from urllib.parse import quote, urlencode

from django.db.backends.base.creation import TEST_DATABASE_PREFIX


def build_store_url(connection: Any, extra_parameters: Mapping[str, Any]) -> str:
    """The result must not be cached: the test runner changes the settings of a connection."""
    parameters = {
        name: str(value)
        for name, value in connection.get_connection_params().items()
        # The others are psycopg's own arguments, which libpq does not accept.
        if isinstance(value, str | int | PathLike) and name != "prepare_threshold"
    }
    if role := connection.settings_dict["OPTIONS"].get("assume_role"):
        escaped_role = re.sub(r"[\s\\]", r"\\\g<0>", role)
        parameters["options"] = f"{parameters.get('options', '')} -c role={escaped_role}".strip()
    parameters |= extra_parameters
    # Not in the query, which the store leaves out of its messages.
    host, port, database = (
        quote(str(parameters.pop(name, "")), safe="") for name in ("host", "port", "dbname")
    )
    return f"postgresql://{host}{port and ':'}{port}/{database}?{urlencode(parameters, quote_via=quote)}"


def is_test_database(connection: Any) -> bool:
    """The test runner cannot drop or clone a database that has connections, and sends no signal first.

    So none is kept open to such a database. A false positive only costs reconnections.
    """
    settings = connection.settings_dict
    return str(settings["NAME"]).startswith(str(settings["TEST"]["NAME"] or TEST_DATABASE_PREFIX))
