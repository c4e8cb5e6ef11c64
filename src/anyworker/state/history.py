"""The committed state, as the caller keeps it: a checkpoint, and a log of the calls to replay on it."""

from typing import Any, NamedTuple

NO_STATE = 0
# What an entry costs besides its own time and size.
ENTRY_SECONDS = 10e-6
ENTRY_BYTES = 200
# A shorter log is never worth a checkpoint.
MIN_LOG_SECONDS = 0.02
MIN_LOG_BYTES = 2**20


class Encoded(NamedTuple):
    """A state or a call, which is opaque to the scheduler."""

    payload: Any
    size: int
    seconds: float  # To encode the state, or to run the call.


class Segment:
    def __init__(self, base: int, checkpoint: Encoded) -> None:
        self.base = base  # The checkpoint's version. Each entry of the log makes the next.
        self.checkpoint = checkpoint
        self.log: list[Encoded] = []


class Version(NamedTuple):
    """It references the checkpoint and the log that rebuild it."""

    number: int
    segment: Segment


class Divergence(NamedTuple):
    version_number: int  # The first that a replay could not rebuild.
    description: str


class History:
    def __init__(self) -> None:
        self.failure: str | None = None  # Why the state is lost, if it is.
        self._start_segment(NO_STATE, Encoded(None, 0, 0))

    @property
    def newest(self) -> Version:
        return Version(self.segment.base + len(self.segment.log), self.segment)

    @property
    def is_checkpoint_due(self) -> bool:
        """Once the log costs as much as the state, so each command's share of a checkpoint is constant."""
        checkpoint = self.segment.checkpoint
        is_slow = self._seconds > self._threshold_factor * max(MIN_LOG_SECONDS, 2 * checkpoint.seconds)
        return is_slow or self.log_bytes > self._threshold_factor * max(MIN_LOG_BYTES, checkpoint.size)

    def commit_state(self, state: Encoded) -> None:
        self._start_segment(self.newest.number + 1, state)

    def commit_call(self, call: Encoded) -> None:
        self.segment.log.append(call)
        self._seconds += call.seconds + ENTRY_SECONDS
        self.log_bytes += call.size + ENTRY_BYTES

    def take_checkpoint(self, version: Version, state: Encoded) -> None:
        if version.segment is self.segment:  # Otherwise a newer state has been committed.
            self._start_segment(version.number, state)
            for call in version.segment.log[version.number - version.segment.base :]:
                self.commit_call(call)

    def postpone_checkpoint(self) -> None:
        while self.is_checkpoint_due:
            self._threshold_factor *= 2
        self._threshold_factor *= 2

    def discard_state(self) -> None:
        self._start_segment(self.newest.number, Encoded(None, 0, 0))

    def _start_segment(self, base: int, checkpoint: Encoded) -> None:
        self.segment = Segment(base, checkpoint)
        self.log_bytes = 0
        self._seconds = 0.0
        self._threshold_factor = 1
