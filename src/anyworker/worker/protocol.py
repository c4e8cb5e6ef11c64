"""The protocol. A frame is a header and a body; a large body may be an attachment beside the stream."""

from collections import deque
from struct import Struct
from typing import NamedTuple

# From the caller. Bodies are marshalled unless a comment says otherwise.
ENVIRONMENT = 1  # (sys.path, working directory, os.environ, logging levels)
SETUP = 2  # (the initializer's templates and body or None, whether jobs' changes last). See READY.
# ([function], [(flags, templates, body)]), with consecutive delivery ids from that of the frame. With no
# functions, all jobs have that of the last job before them.
RUN = 3
SHARE = 5  # (share number, whether it is a map's context, templates, body)
UNSHARE = 6  # share number
PAYLOAD = 7  # Encoded values: the body in the next frame, which has None in its position.
CONSUMED = 8  # (count, bytes) of the YIELDED frames that have been read since the last such frame.

# From a worker, with the delivery id of the job that it runs or has last run.
READY = 20  # The answer to SETUP, unless that is RAISED.
STARTED = 21  # Only for a TIMED job.
RESULT = 22  # Encoded values.
RAISED = 23  # An encoded failure.
NOT_SERIALIZABLE = 24  # An encoded failure: the job could not be decoded, or its result not encoded.
SUSPENDED = 25  # A handle, with which a later job continues this one.
RETURNED = 26  # No job of this batch will start, from the delivery id in the body on.
SPLIT = 27  # Encoded (results so far, items kept, whether any is a pickle): the other items will not run.
PROGRESS = 28  # (done, total, message)
OUTPUT = 29  # Encoded: see output.py.
YIELDED = 30  # Encoded values: one value of a GENERATOR job.
FLUSH = 40  # No body. It makes the caller read the results that were sent quietly.
FIRST_CUSTOM_KIND = 64  # From here on, for the packages that send jobs of their own.

# Flags of a job.
TIMED = 1
CHUNK = 2  # The arguments are items, and the function is called on each.
GENERATOR = 4  # The function returns an iterable, whose values are sent one by one.

# A GENERATOR job pauses while this much of what it has sent is not CONSUMED.
MAX_UNREAD_VALUES = 1024
MAX_UNREAD_BYTES = 16 * 2**20

# After this long, a worker returns the rest of its batch, and the caller tries to revoke it.
MAX_BATCH_OVERRUN_SECONDS = 0.025

ATTACHED = 128
HEADER = Struct("<BQQf")  # The kind, the size of the body, the delivery id, and the job's seconds.


class Capabilities(NamedTuple):
    """What a backend can do with the jobs that it has sent."""

    can_prefetch: bool
    can_revoke: bool
    keeps_results_on_kill: bool


class Frame(NamedTuple):
    kind: int
    body: bytes | memoryview
    delivery_id: int
    seconds: float


class Suspended(NamedTuple):
    """What a job returns if it has not finished, and frees its worker meanwhile."""

    handle: int


class FrameReader:
    """Turns a stream of bytes, cut anywhere, back into frames."""

    def __init__(self) -> None:
        self.attachments: deque[memoryview] = deque()  # Each must be here before its header is fed.
        self.missing_bytes = 0  # Of a frame that has begun.
        self._pieces: list[bytes] = []

    def feed(self, data: bytes) -> list[Frame]:
        if self._pieces:
            self._pieces.append(data)
            self.missing_bytes -= len(data)
            if self.missing_bytes > 0:
                return []
            data = b"".join(self._pieces)
            self._pieces, self.missing_bytes = [], 0
        frames: list[Frame] = []
        offset, end, header_size, create = 0, len(data), HEADER.size, tuple.__new__
        while offset < end:
            stop = start = offset + header_size
            if start <= end:
                kind, size, delivery_id, seconds = HEADER.unpack_from(data, offset)
                stop += size
            if stop > end:
                self._pieces, self.missing_bytes = [data[offset:]], stop - end
                break
            if kind & ATTACHED:
                frames.append(Frame(kind - ATTACHED, self.attachments.popleft(), delivery_id, seconds))
            else:
                frames.append(create(Frame, (kind, data[start:stop], delivery_id, seconds)))
            offset = stop
        return frames
