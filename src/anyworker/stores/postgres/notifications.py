"""Channel names, and Bus messages as NOTIFY payloads.

A payload of a queue's feed is a JSON array of events. A Bus message is such an array too, split into
payloads of the form "{message id} {index} {count} {fragment}".
"""

import hashlib
import json
import os

from anyworker.stores.messages import decode_events
from anyworker.stores.records import GAP, Event, Feed

MAX_FRAGMENT_BYTES = 7900  # A payload, with its header, must be shorter than 8,000 bytes.


def get_channel(schema: str, feed: Feed) -> str:
    """A hash, as a channel has at most 63 bytes. It needs no quoting."""
    queue = "" if feed.kind == "bus" else feed.name
    digest = hashlib.sha256(f"{feed.kind} {queue} {schema}".encode()).hexdigest()
    return f"anyworker_{feed.kind}_{digest[:32]}"


def encode_message(message: Event) -> list[str]:
    """The payloads are ASCII, and must be sent in order, in one transaction."""
    text = json.dumps([message], separators=(",", ":"))
    message_id = os.urandom(8).hex()  # PostgreSQL merges the identical payloads of a transaction.
    offsets = range(0, len(text), MAX_FRAGMENT_BYTES)
    return [
        f"{message_id} {index} {len(offsets)} {text[offset : offset + MAX_FRAGMENT_BYTES]}"
        for index, offset in enumerate(offsets)
    ]


class MessageDecoder:
    """PostgreSQL never interleaves the notifications of two transactions, so one buffer is enough."""

    def __init__(self) -> None:
        self._fragments: list[bytes] = []

    def decode_payload(self, payload: bytes) -> list[Event]:
        """Returns nothing until a message is complete. A malformed payload counts as a gap."""
        try:
            _, index_text, count_text, fragment = payload.split(b" ", 3)
            index, count = int(index_text), int(count_text)
        except ValueError:
            return [Event(GAP)]
        if index == 0:
            self._fragments.clear()
        self._fragments.append(fragment)
        if index + 1 < count:
            return []
        fragments, self._fragments = self._fragments, []
        return decode_events(b"".join(fragments))
