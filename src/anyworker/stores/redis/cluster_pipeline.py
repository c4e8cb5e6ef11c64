"""A pipeline for a cluster node, which keeps each queue's requests in order when the node refuses some.

A slot's state can change between two pipelined commands, so that the node refuses the first and executes the
second. It accepts or refuses a transaction as a whole, so each queue has one transaction in flight at a time.
"""

from collections import deque
from typing import Any

from anyworker.stores.redis.connection import Connection, ReplyError
from anyworker.stores.redis.pipeline import MAX_BATCH_BYTES, Command, Pipeline, decode_reply
from anyworker.stores.redis.scripts import pack_command
from anyworker.stores.redis.server import is_slot_refusal

_MULTI, _EXEC = pack_command("MULTI"), pack_command("EXEC")


def _read_reply(connection: Connection) -> Any:
    try:
        return connection.read()
    except ReplyError as error:
        return error


class ClusterPipeline(Pipeline):
    __slots__ = ("_unbatched_queues", "_unsent")

    def exchange(self, connection: Connection, timeout: float | None = None) -> None:
        """It cannot be resumed, so it ignores `timeout`."""
        self._unsent: dict[str, deque[Command]] = {}
        self._unbatched_queues = {""}  # ListQueues and Publish have no slot in common.
        for command in self._commands:
            _, start, _ = command
            self._unsent.setdefault(self._requests[start].queue, deque()).append(command)
        self._commands = []  # From here on, those that have been sent.
        while batches := self._write_batches(connection):
            for queue, batch in batches.items():
                if len(batch) == 1:
                    self._record_replies(queue, batch, [_read_reply(connection)])
                else:
                    self._read_transaction(connection, queue, batch)

    def _write_batches(self, connection: Connection) -> dict[str, list[Command]]:
        batches: dict[str, list[Command]] = {}
        pieces, size = [], 0
        for queue, unsent in self._unsent.items():
            batch: list[Command] = []
            while unsent and size <= MAX_BATCH_BYTES and not (batch and queue in self._unbatched_queues):
                batch.append(command := unsent.popleft())
                packed, _, _ = command
                size += len(packed)
            if batch:
                batches[queue] = batch
                body = [packed for packed, _, _ in batch]
                pieces += body if len(batch) == 1 else [_MULTI, *body, _EXEC]
                self._commands += batch
        self._sent_count = len(self._commands)
        connection.write(b"".join(pieces))
        return batches

    def _read_transaction(self, connection: Connection, queue: str, batch: list[Command]) -> None:
        connection.read()  # MULTI
        *queuing_replies, replies = [_read_reply(connection) for _ in range(len(batch) + 1)]
        if type(replies) is not ReplyError:
            self._record_replies(queue, batch, replies)
            return
        for reply in (*queuing_replies, replies):
            if type(reply) is ReplyError and is_slot_refusal(str(reply)):
                self._record_replies(queue, batch, [reply] * len(batch))
                return
        # At maxmemory, Redis refuses every transaction, but not a script that frees memory.
        self._unbatched_queues.add(queue)
        self._unsent[queue].extendleft(reversed(batch))

    def _record_replies(self, queue: str, batch: list[Command], replies: list[Any]) -> None:
        unsent = self._unsent[queue]
        for (_, start, end), reply in zip(batch, replies, strict=True):
            if type(reply) is not ReplyError:
                self.outcomes[start:end] = [decode_reply(self._requests[start], reply)] * (end - start)
                continue
            outcome = self._convert_reply_error(reply)
            self.outcomes[start:end] = [outcome] * (end - start)
            while queue and unsent and is_slot_refusal(str(reply)):  # They must not overtake this one.
                _, position, _ = unsent.popleft()
                self.outcomes[position] = outcome
