"""A batch of requests as pipelined commands, and its outcomes as the replies arrive."""

import struct
from json.encoder import encode_basestring_ascii as quote
from typing import Any

from anyworker.errors import StoreError
from anyworker.stores.driver import POSTPONED
from anyworker.stores.format1 import RATES_SUFFIX, SCHEDULES_SUFFIX
from anyworker.stores.redis.connection import Connection, ReplyError
from anyworker.stores.redis.operations import OPERATIONS
from anyworker.stores.redis.scripts import BUS_NAME, QUEUES_KEY, get_channel, pack_command
from anyworker.stores.redis.server import Server, requires_reconnect
from anyworker.stores.requests import ListQueues, Publish, Request

# A PUBLISH, and a round trip, end with the item that takes them past this size. Redis disconnects a
# subscriber that falls 32 MB behind.
MAX_BATCH_BYTES = 2**18

UNDECIDED = object()  # In place of the outcome of a request that has none yet.

Command = tuple[bytes, int, int]  # With the range of the requests that it answers.


class Pipeline:
    __slots__ = ("_commands", "_read_count", "_requests", "_sent_count", "_server", "outcomes")

    def __init__(self, server: Server, requests: list[Request[Any]]) -> None:
        self._server, self._requests = server, requests
        self.outcomes: list[Any] = [UNDECIDED] * len(requests)
        self._commands: list[Command] = []
        self._sent_count = self._read_count = 0

    def pack(self) -> None:
        """Builds the commands for the undecided requests."""
        server, requests, start = self._server, self._requests, 0
        while start < len(requests):
            request, end = requests[start], start + 1
            try:
                if self.outcomes[start] is not UNDECIDED:
                    pass
                elif operation := OPERATIONS.get(type(request)):
                    packed = operation.script.pack(
                        server.database, request.queue, operation.encode(request), server.is_cluster
                    )
                    self._commands.append((packed, start, end))
                elif type(request) is ListQueues:
                    self._commands.append((pack_command("SMEMBERS", QUEUES_KEY), start, end))
                else:
                    end = self._pack_messages(start)
            except (UnicodeEncodeError, struct.error) as error:
                self.outcomes[start] = StoreError(f"{self._server.label} cannot store the request: {error}")
            start = end

    def _pack_messages(self, start: int) -> int:
        """Consecutive messages share one PUBLISH. Returns the position after the last."""
        texts, size, end = [], 0, start
        while end < len(self._requests) and size <= MAX_BATCH_BYTES:
            if type(request := self._requests[end]) is not Publish:
                break
            name, channel, job_type, data = request.message
            detail = "null" if data is None else quote(data)
            texts.append(text := f"[{quote(name)},{quote(channel)},{quote(job_type)},{detail}]")
            size, end = size + len(text), end + 1
        packed = pack_command("PUBLISH", get_channel(self._server.database, BUS_NAME), f"[{','.join(texts)}]")
        self._commands.append((packed, start, end))
        return end

    def exchange(self, connection: Connection, timeout: float | None = None) -> None:
        """Sends the commands and reads their replies. After a `TimeoutError`, another call continues."""
        commands = self._commands
        while self._read_count < len(commands):
            if self._read_count == self._sent_count:
                self._write_round_trip(connection)
            _, start, end = commands[self._read_count]
            try:
                outcome = decode_reply(self._requests[start], connection.read(timeout))
            except ReplyError as error:
                outcome = self._convert_reply_error(error)
            self.outcomes[start:end] = [outcome] * (end - start)
            self._read_count += 1

    def _convert_reply_error(self, error: ReplyError) -> object:
        if requires_reconnect(str(error)):
            raise error
        return POSTPONED if "NOTOPEN" in str(error) else self._server.convert_error(error)

    def _write_round_trip(self, connection: Connection) -> None:
        pieces, size = [], 0
        while self._sent_count < len(self._commands) and size <= MAX_BATCH_BYTES:
            packed, _, _ = self._commands[self._sent_count]
            pieces.append(packed)
            size += len(packed)
            self._sent_count += 1
        connection.write(b"".join(pieces))

    def _get_sent_positions(self) -> set[int]:
        sent = self._commands[: self._sent_count]
        return {position for _, start, end in sent for position in range(start, end)}

    def discard_replies(self) -> None:
        """Makes the requests that were sent undecided again, as their effects may not last."""
        for position in self._get_sent_positions():
            self.outcomes[position] = UNDECIDED

    def fail(self, error: Exception) -> None:
        """Gives each undecided request the error of a failed connection."""
        sent_positions = self._get_sent_positions()
        for position, outcome in enumerate(self.outcomes):
            if outcome is UNDECIDED:
                self.outcomes[position] = self._server.convert_error(error, position in sent_positions)


def decode_reply(request: Request[Any], reply: Any) -> Any:
    if operation := OPERATIONS.get(type(request)):
        return operation.decode(request, reply)
    if type(request) is Publish:
        return None
    names = [name.decode("latin-1") for name in reply]
    return [name for name in names if not name.endswith((RATES_SUFFIX, SCHEDULES_SUFFIX))]
