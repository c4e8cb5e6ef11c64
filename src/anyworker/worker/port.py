"""What a backend gives the code that runs in a worker."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from anyworker.serialization.buffers import Body, Received


class Port(ABC):
    delivery_id = 0  # Of the current job. Every frame carries it.
    can_be_revoked = False  # Whether the caller can take back jobs without this worker's help.
    is_quiet = False  # Whether `send_quietly` may still be used in this batch.

    @abstractmethod
    def send(self, kind: int, body: Body = b"", seconds: float = 0) -> None:
        """When this returns, the frame arrives even if the worker dies."""

    @abstractmethod
    def attach(self, pieces: Sequence[Received]) -> Body: ...

    def send_quietly(self, kind: int, body: bytes, seconds: float) -> None:
        """Like `send`, but the caller need not notice before the next frame, a revocation or a death."""
        self.send(kind, body, seconds)

    def claim(self, delivery_id: int) -> bool:
        """Atomically, against a revocation. If it fails, so would that of every later job in the batch."""
        return True

    def call_in_background(self, callback: Callable[[], bool]) -> bool:
        """Call it periodically until it returns False. Returns False where there is no thread for that."""
        return False


_current: list[Port] = []


def set_port(port: Port) -> None:
    _current[:] = [port]


def get_port() -> Port:
    """For the few jobs that send frames of their own."""
    return _current[0]
