"""A job with all that it takes to send it and to settle its promise."""

import pickle
from collections.abc import Sequence
from math import inf
from typing import Any, Protocol

from anyworker.backends.output import OutputReplayer
from anyworker.errors import Superseded
from anyworker.pool.priority_queue import JobOptions, ScheduledJob
from anyworker.promise.progress import Progress
from anyworker.promise.promise import Resolver
from anyworker.serialization import results
from anyworker.serialization.buffers import LARGE_BYTES, PICKLE_START, Body, Received, load_block
from anyworker.serialization.encoder import Function
from anyworker.serialization.shared import Packet, Shared
from anyworker.worker import protocol

SUPERSEDED_GRACE_SECONDS = 1.0
DEFAULT_OPTIONS = JobOptions()


class JobOwner(Protocol):
    unfinished: dict[Resolver[Any], int]  # With their sequence numbers.

    def cancel(self, job: "PoolJob", grace: float = 0) -> None: ...

    def cancel_if_waiting(self, job: "PoolJob") -> bool: ...

    def send_to_job(self, job: "PoolJob", kind: int, body: Body) -> None: ...

    def read_result(self, job: "PoolJob", timeout: float) -> bool: ...


class PoolJob(ScheduledJob, Resolver[Any]):
    payload: Body | None = None
    shares: Sequence[Shared] = ()
    referenced_objects: Sequence[object] = ()
    progress: Progress | None = None
    output: OutputReplayer | None = None  # Of its worker, once it has yielded a value.
    request: tuple[int, tuple[bytes, ...], bytes | None]
    is_readable_by_caller = True  # False if the engine must record its outcome before anyone sees it.

    def __init__(
        self,
        engine: JobOwner,
        function: Function,
        packet: Packet,
        options: JobOptions,
        sequence_number: int,
        environment: bytes,
        flags: int = 0,
    ) -> None:
        Resolver.__init__(self)
        self.engine = engine
        self.function, function_shares, self.name, self.estimate = function
        self.sequence_number = sequence_number
        self.environment = self.group = environment
        self.worker_id, self.is_settled = None, False
        if options is not DEFAULT_OPTIONS:
            self.options = options
            flags |= protocol.TIMED if options.timeout else 0
        body = packet.body
        if type(body) is bytes and len(body) < LARGE_BYTES:
            self.request, self.size = (flags, packet.templates, body), len(body)
        else:
            self.request, self.size, self.payload = (flags, packet.templates, None), inf, body
        if packet.referenced_objects:
            self.referenced_objects = packet.referenced_objects
        if function_shares or packet.shares:
            self.shares = [*function_shares, *packet.shares]

    def is_last_attempt(self) -> bool:
        return self.failure_count == self.options.retries

    def handle_cancel(self, error: BaseException) -> None:
        self.engine.cancel(self, SUPERSEDED_GRACE_SECONDS if isinstance(error, Superseded) else 0)

    def handle_settle(self) -> None:
        self.engine.unfinished.pop(self, None)

    def wait_directly(self, timeout: float) -> bool:
        return self.engine.read_result(self, timeout)

    def release_request(self) -> None:
        """A cancelled job may stay in the queue for a long time."""
        self.function, self.request, self.payload, self.shares = b"", (0, (), None), None, ()

    def settle(self, kind: int, body: Received) -> None:
        if kind == protocol.RESULT:
            self.settle_encoded(_decode_result, (body, self.referenced_objects), self.name)
        else:
            text = f"{self.name} failed in its worker:\n{results.describe_failure(body)[1]}"
            failure = kind == protocol.RAISED, body, self.referenced_objects
            self.settle_encoded(_decode_failure, failure, self.name, text)

    def handle_frame(self, kind: int, body: Received) -> None:
        """For a job that sends more than its result. Called without the engine's lock."""
        raise NotImplementedError(f"{self.name} does not expect a frame of kind {kind}")


def _decode_result(result: tuple[Received, object], job_name: str) -> results.Outcome:
    """Beside the body are the classes that it may refer to, which must stay alive until now."""
    body = result[0]
    try:
        return pickle.loads(body) if body and body[0] == PICKLE_START else load_block(body), None
    except BaseException as error:
        return None, results.explain_decode_failure(error, job_name)


def _decode_failure(failure: tuple[bool, Received, object], job_name: str) -> results.Outcome:
    return None, results.decode_error(failure[0], failure[1], job_name)
