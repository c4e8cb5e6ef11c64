"""What a backend does: start workers, carry frames to and from them, and keep time."""

import marshal
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from anyworker.backends.output import OutputReplayer
from anyworker.serialization.buffers import LARGE_BYTES, Body, Received
from anyworker.serialization.shared import Packet, Shared
from anyworker.worker import protocol
from anyworker.worker.environment import encode_environment
from anyworker.worker.protocol import Capabilities, Frame


class Setup(NamedTuple):
    initializer: Packet | None
    keeps_job_changes: bool = False


class Request(Protocol):
    """A job, as a connection sends it."""

    environment: bytes
    function: bytes
    request: tuple[int, tuple[bytes, ...], bytes | None]  # Flags, templates, and the body unless it is large.
    payload: Body | None  # A large body.
    shares: Sequence[Shared]

    def is_last_attempt(self) -> bool: ...


class Listener(Protocol):
    def handle_frames(self, connection: "Connection", frames: list[Frame]) -> None: ...

    def handle_death(self, connection: "Connection", cause: str) -> None:
        """Comes after the worker's last frame. `cause` completes the sentence "The worker ..."."""


class Connection(ABC):
    """The caller's side of one worker. It remembers what the worker has already been sent."""

    def __init__(self, listener: Listener, worker_id: int) -> None:
        self.listener = listener
        self.worker_id = worker_id
        self.output = OutputReplayer()
        self.next_delivery_id = 1
        self._environment = self._last_function = b""
        self._shares: set[int] = set()

    @abstractmethod
    def send(self, kind: int, body: Body, delivery_id: int = 0, may_transfer: bool = False) -> None:
        """Never blocks. With `may_transfer`, an attachment may be moved instead of copied."""

    @abstractmethod
    def stop(self, is_forced: bool, on_exit: Callable[[], object]) -> None:
        """The listener gets no more calls. A forced stop ends the running job before this returns."""

    def allow_claims(self, first_id: int, count: int) -> None:  # noqa: B027
        """Called before these jobs are sent."""

    def revoke(self) -> int:
        """With `can_revoke`: returns the delivery id from which the worker can claim no job that it has."""
        raise NotImplementedError

    def get_first_unclaimed_id(self) -> int | None:
        """After its death. None if that is unknown."""
        return None

    def kill(self) -> None:
        """With `keeps_results_on_kill`: the listener still gets its results, and then its death."""
        raise NotImplementedError

    def read_result(
        self,
        delivery_id: int,
        timeout: float,
        is_pending: Callable[[], bool],
        handle: Callable[[Frame], bool],
    ) -> bool:
        """Try to read this job's result on the calling thread. Returns whether `handle` accepted it."""
        return False

    def resume_reading(self) -> None:  # noqa: B027
        """Called when frames may come that nobody will read with `read_result`."""

    def send_setup(self, setup: Setup) -> None:
        self._environment = encode_environment()
        self.send(protocol.ENVIRONMENT, self._environment)
        initializer = None
        if packet := setup.initializer:
            self._send_shares(packet.shares)
            initializer = packet.templates, self._send_if_large(packet.body)
        self.send(protocol.SETUP, marshal.dumps((initializer, setup.keeps_job_changes)))

    def send_jobs(self, jobs: Sequence[Request], first_id: int) -> None:
        if (environment := jobs[0].environment) is not self._environment:
            self._environment = environment
            self.send(protocol.ENVIRONMENT, environment)
        functions, requests = [], []
        for job in jobs:
            if job.shares:
                self._send_shares(job.shares)
            if job.payload is not None:
                self.send(protocol.PAYLOAD, job.payload, 0, job.is_last_attempt())
            functions.append(job.function)
            requests.append(job.request)
        last, self._last_function = self._last_function, functions[-1]
        if functions.count(last) == len(functions):
            functions.clear()
        self.next_delivery_id = first_id + len(jobs)
        self.allow_claims(first_id, len(jobs))
        self.send(protocol.RUN, marshal.dumps((functions, requests)), first_id)

    def unshare(self, number: int) -> None:
        if number in self._shares:
            self._shares.remove(number)
            self.send(protocol.UNSHARE, marshal.dumps(number))

    def _send_shares(self, shares: Sequence[Shared]) -> None:
        for share in shares:
            if share.number not in self._shares and share.packet.body:  # A Blob's handle is empty.
                packet = share.packet
                self._send_shares(packet.shares)
                self._shares.add(share.number)
                message = (
                    share.number,
                    share.is_map_context,
                    packet.templates,
                    self._send_if_large(packet.body),
                )
                self.send(protocol.SHARE, marshal.dumps(message))

    def _send_if_large(self, body: Body) -> bytes | None:
        if isinstance(body, bytes) and len(body) < LARGE_BYTES:
            return body
        self.send(protocol.PAYLOAD, body)
        return None


class Backend(Protocol):
    capabilities: Capabilities

    def attach(self, pieces: Sequence[Received]) -> Body: ...

    def start_worker(self, listener: Listener, worker_id: int) -> Connection: ...

    def set_timer(self, callback: Callable[[], object], time: float) -> None:
        """Replaces the time, on `perf_counter`, that this callback had. Infinity cancels it.

        Results that have already arrived should be delivered first, so that they are not taken for timeouts.
        """
