"""Replaying in the caller what a worker has printed, warned and logged."""

import codecs
import logging
import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from anyworker.promise.executors import internal_executor, log
from anyworker.serialization import buffers
from anyworker.serialization.buffers import Received
from anyworker.worker.output import iterate_handlers

MAX_PENDING_BYTES = 64 * 2**20
ENTRY_OVERHEAD_BYTES = 300

_warned: dict[str, dict[Any, Any]] = {}


class OutputReplayer:
    def __init__(self) -> None:
        self._decoders = {
            name: codecs.getincrementaldecoder("utf-8")("replace") for name in ("stdout", "stderr")
        }
        # Each counter has one writer, so they need no lock.
        self.queued_bytes = self.replayed_bytes = 0
        self._is_dropping = False

    @property
    def is_pending(self) -> bool:
        return self.queued_bytes != self.replayed_bytes

    def replay(self, body: Received) -> None:
        if self.queued_bytes - self.replayed_bytes < MAX_PENDING_BYTES:
            self._is_dropping = False
            self.call_after_output(partial(self._replay_now, body), len(body))
        elif not self._is_dropping:
            self._is_dropping = True
            internal_executor.post(
                self, partial(log.warning, "Dropped some of a worker's output: it came too fast")
            )

    def call_after_output(self, callback: Callable[[], object], size: int = 0) -> None:
        self.queued_bytes += size + ENTRY_OVERHEAD_BYTES
        internal_executor.post(self, partial(self._run, callback, size + ENTRY_OVERHEAD_BYTES))

    def _run(self, callback: Callable[[], object], size: int) -> None:
        try:
            callback()
        finally:
            self.replayed_bytes += size

    def _replay_now(self, body: Received) -> None:
        kind, details = buffers.load_block(body)
        if kind == "log":
            _replay_record(logging.makeLogRecord(details[0]), details[1])
        elif kind == "warning":
            text, category, filename, line, module = details
            warning = category.__new__(category, text)  # Its constructor may want more than the text.
            warnings.warn_explicit(
                warning, category, filename, line, module, registry=_warned.setdefault(filename, {})
            )
        elif stream := getattr(sys, kind):
            stream.write(self._decoders[kind].decode(details))


def _replay_record(record: logging.LogRecord, handled: list[tuple[str, str]]) -> None:
    """A handler that a library adds as it is imported is in the worker too, and has had the record there."""
    logger = logging.getLogger(record.name)
    if not logger.isEnabledFor(record.levelno):
        return
    if not handled:
        logger.handle(record)
    elif logger.filter(record):
        for label, handler in iterate_handlers(record.name):
            if label not in handled and record.levelno >= handler.level:
                handler.handle(record)
