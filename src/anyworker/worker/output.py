"""Sends what jobs print, warn and log to the caller, as (kind, details)."""

import io
import logging
import pickle
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from anyworker.serialization.buffers import ATOMS
from anyworker.serialization.results import ResultPickler, can_return
from anyworker.worker import protocol
from anyworker.worker.port import Port

MAX_REMEMBERED_WARNINGS = 1000


class OutputForwarder(logging.Handler):
    def __init__(self, port: Port) -> None:
        super().__init__()
        self._port = port
        self._streams = [
            self._create_stream(name, number) for number, name in enumerate(("stdout", "stderr"), 1)
        ]
        self._warned: set[object] = set()
        self._levels: dict[str, int] = {}
        self._show_warning = warnings.showwarning

    def install(self) -> None:
        sys.stdout, sys.stderr = self._streams
        logging.root.addHandler(self)
        warnings.resetwarnings()
        warnings.simplefilter("always")  # The caller's filters decide.
        warnings.showwarning = self._warn

    def uninstall(self) -> None:
        sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
        logging.root.removeHandler(self)
        warnings.showwarning = self._show_warning

    def _create_stream(self, name: str, number: int) -> io.TextIOWrapper:
        raw = _StreamForwarder(self._port, name, number)
        return io.TextIOWrapper(
            io.BufferedWriter(raw), "utf-8", "backslashreplace", "\n", line_buffering=True
        )

    @contextmanager
    def allow_basic_config(self) -> Iterator[None]:
        """For the initializer. `logging.basicConfig` does nothing while the root logger has a handler."""
        original = logging.basicConfig

        def configure(**options: Any) -> None:
            logging.root.removeHandler(self)
            try:
                original(**options)
            finally:
                logging.root.addHandler(self)

        logging.basicConfig = configure
        try:
            yield
        finally:
            logging.basicConfig = original

    def flush_streams(self) -> None:
        for stream in self._streams:
            try:
                stream.flush()
            except ValueError:
                pass  # A job has closed it.
        self._warned.clear()

    def follow_levels(self, levels: dict[str, int]) -> None:
        """So that a record which the caller would drop is never made."""
        for name in self._levels.keys() | levels.keys():
            if self._levels.get(name) != levels.get(name):
                logging.getLogger(name).setLevel(levels.get(name, logging.NOTSET))
        self._levels = levels

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.format(record)  # This fills in `message` and `exc_text`.
            fields = vars(record) | {"msg": record.message, "args": None, "exc_info": None}
            for name, value in fields.items():
                if type(value) not in ATOMS and not can_return(value):
                    fields[name] = repr(value)
            handled = [label for label, handler in iterate_handlers(record.name) if handler is not self]
            self._port.send(protocol.OUTPUT, ResultPickler().encode_bytes(("log", (fields, handled))))
        except Exception:
            self.handleError(record)

    def _warn(self, message: Any, category: Any, filename: str, lineno: int, *_: Any, **__: Any) -> None:
        details = (str(message), category, filename, lineno)
        if details not in self._warned:
            if len(self._warned) < MAX_REMEMBERED_WARNINGS:
                self._warned.add(details)
            self._port.send(
                protocol.OUTPUT,
                ResultPickler().encode_bytes(("warning", (*details, _find_module_name(filename)))),
            )


def iterate_handlers(name: str) -> Iterator[tuple[tuple[str, str], logging.Handler]]:
    """Those that a record of this logger passes, each with a label that means the same in every process."""
    logger: logging.Logger | None = logging.getLogger(name)
    while logger:
        for handler in logger.handlers:
            yield (logger.name, getattr(handler, "baseFilename", type(handler).__name__)), handler
        logger = logger.parent if logger.propagate else None


def _find_module_name(filename: str) -> str:
    callers = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_filename == filename)
    return next((str(frame.f_globals.get("__name__")) for frame in callers), filename)


class _StreamForwarder(io.RawIOBase):
    def __init__(self, port: Port, name: str, number: int) -> None:
        self._port = port
        self.name = name
        self._number = number

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        """For `subprocess` and the like, which write to the descriptor that the worker inherited."""
        return self._number

    def write(self, data: Any) -> int:
        self._port.send(protocol.OUTPUT, pickle.dumps((self.name, bytes(data))))
        return len(data)
