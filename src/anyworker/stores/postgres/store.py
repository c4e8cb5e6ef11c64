"""`PostgresStore`, which also prepares the statements that add jobs inside a caller's transaction."""

import json
import weakref
from functools import partial
from typing import NamedTuple

from anyworker.errors import StoreError
from anyworker.promise.promise import Promise
from anyworker.stores.codec import to_json
from anyworker.stores.postgres.driver import GetSchemaId, PostgresDriver, get_queue_channels
from anyworker.stores.postgres.encoding import encode_jobs
from anyworker.stores.postgres.server import Server
from anyworker.stores.requests import AddJobs, AddResult
from anyworker.stores.threaded import ThreadedStore

_drivers: weakref.WeakSet[PostgresDriver] = weakref.WeakSet()


class Staging(NamedTuple):
    """The caller runs `SELECT function(argument)`, and passes the text to `decode_staging_result`."""

    function: str  # Quoted, and qualified with its schema.
    argument: str


class StagingResult(NamedTuple):
    result: AddResult
    transaction_id: str


class PostgresStore(ThreadedStore):
    def __init__(self, url: str) -> None:
        self._server = Server(url)
        self._postgres_driver = PostgresDriver(self._server)
        _drivers.add(self._postgres_driver)
        super().__init__(self._server.label, self._postgres_driver)

    def prepare_staging(self, request: AddJobs) -> Promise[Staging]:
        """It is already resolved, unless the store has never connected."""
        if schema_id := self._postgres_driver.schema_id:
            return Promise.resolve(self._create_staging(request, schema_id))
        return self.submit(GetSchemaId(""), partial(self._create_staging, request))

    def _create_staging(self, request: AddJobs, schema_id: str) -> Staging:
        argument = encode_jobs(request) | {
            "queue": request.queue,
            "may_replace": request.may_replace,
            "schema_id": schema_id,
            "channels": get_queue_channels(self._server.schema, request.queue),
        }
        return Staging(f"{self._server.quoted_schema}.stage_jobs", to_json(argument))


def decode_staging_result(text: str) -> StagingResult:
    values = json.loads(text)
    if missing_id := values.get("missing_schema_id"):
        for driver in list(_drivers):
            if driver.schema_id == missing_id:  # The schema may have been dropped and set up again.
                driver.schema_id = None
        raise StoreError("connection is to another database than the queue's store, so no job was added")
    return StagingResult(AddResult(values["created_at"], values["existing_ids"]), values["transaction_id"])
