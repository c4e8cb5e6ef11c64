"""Creating a worker's two pipes: one for claims, and one for the results of short prefetched jobs."""

import os
import sys
from typing import NamedTuple

from anyworker.backends.process.memory import Descriptor

HAS_PIPES = sys.platform != "win32"  # Windows has no non-blocking pipe for two readers.
PIPE_CAPACITY = 64 * 1024


class Pipes(NamedTuple):
    """The caller's ends."""

    claim_reader: Descriptor
    claim_writer: Descriptor
    result_reader: Descriptor


def create_pipes() -> tuple[Pipes, list[Descriptor]]:
    """Also returns the worker's ends: the claim reader and the result writer."""
    claim_reader, claim_writer = map(Descriptor, os.pipe())
    result_reader, result_writer = map(Descriptor, os.pipe())
    for each in claim_reader, result_reader, result_writer:
        os.set_blocking(each.number, False)
    try:  # On Linux one descriptor serves for both ends, which leaves room for more workers.
        both = Descriptor(os.open(f"/proc/self/fd/{claim_reader.number}", os.O_RDWR | os.O_NONBLOCK))
    except OSError:
        return Pipes(claim_reader, claim_writer, result_reader), [claim_reader, result_writer]
    return Pipes(both, both, result_reader), [claim_reader, result_writer]
