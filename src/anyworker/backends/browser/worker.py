"""The Python side of a Web Worker. It is imported before the snapshot, which cannot refer to JavaScript."""

import asyncio
import json
import os
import re
import site
import sys
from collections.abc import Callable, Sequence
from typing import Any

from pyodide.ffi import to_js

from anyworker.backends.browser import messages
from anyworker.backends.browser.claims import ClaimCell
from anyworker.backends.browser.preloader import get_module_spec, preloader
from anyworker.serialization import results
from anyworker.serialization.buffers import Body, Received
from anyworker.worker import protocol
from anyworker.worker.port import Port
from anyworker.worker.protocol import FrameReader
from anyworker.worker.runner import Runner

# Whoever gets one of these may look for the files that the job has written.
KINDS_THAT_COMMIT = {
    protocol.READY,
    protocol.RESULT,
    protocol.RAISED,
    protocol.NOT_SERIALIZABLE,
    protocol.SUSPENDED,
    protocol.YIELDED,
}
SITE_PACKAGES = f"{site.getsitepackages()[0]}/"


class MessagePort(Port):
    def __init__(self, can_be_revoked: bool) -> None:
        self.can_be_revoked = can_be_revoked
        self._post_message: Any = None
        self._commit_and_post_message: Any = None
        self._known_modules: set[str] = set()
        self._module_count = 0

    def connect(self, post_message: Any, commit_and_post_message: Any, claim_array: Any) -> None:
        self._post_message, self._commit_and_post_message = post_message, commit_and_post_message
        self._known_modules, self._module_count = set(sys.modules), len(sys.modules)
        if self.can_be_revoked:
            self.claim = ClaimCell(claim_array).claim  # type: ignore[method-assign]

    def send(self, kind: int, body: Body = b"", seconds: float = 0) -> None:
        if kind in KINDS_THAT_COMMIT:
            if self._module_count != len(sys.modules):
                self._report_imports()
            messages.post_frame(self._commit_and_post_message, kind, body, self.delivery_id, seconds, True)
        elif self._post_message:  # Otherwise it is the output of an import for a snapshot.
            messages.post_frame(self._post_message, kind, body, self.delivery_id, seconds, True)

    def attach(self, pieces: Sequence[Received]) -> Body:
        return messages.Buffer(pieces)

    def _report_imports(self) -> None:
        """Those from installed packages, as candidates for a snapshot."""
        specs = [get_module_spec(name) for name in list(sys.modules) if name not in self._known_modules]
        self._known_modules, self._module_count = set(sys.modules), len(sys.modules)
        if modules := {
            spec.name: spec.origin for spec in specs if spec and spec.origin.startswith(SITE_PACKAGES)
        }:
            self._post_message(to_js({"type": "imports", "json": json.dumps([modules, list(os.environ)])}))


class Driver:
    def __init__(self, can_be_revoked: bool) -> None:
        self.port = MessagePort(can_be_revoked)
        self._runner = Runner(self.port)
        self._reader = FrameReader()
        self._task: asyncio.Future[None] | None = None
        self._shared_pattern = ""
        results.failure_annotators.append(self._explain_missing_file)

    def handle_message(self, data: Any) -> None:
        self._runner.inbox += messages.read_frames(self._reader, data)
        if not self._task:
            self._advance()

    def handle_file_update(self, shared_pattern: str) -> None:
        self._shared_pattern = shared_pattern
        sys.path_importer_cache.clear()

    def _advance(self, _finished: object = None) -> None:
        self._task = None
        if coroutine := self._runner.advance():
            self._task = asyncio.ensure_future(coroutine)
            self._task.add_done_callback(self._advance)

    def _explain_missing_file(self, error: BaseException) -> None:
        if isinstance(error, FileNotFoundError) and isinstance(error.filename, str | bytes | os.PathLike):
            path = os.path.abspath(os.fsdecode(error.filename))
            if not re.match(self._shared_pattern, path):
                results.add_note(
                    error,
                    f"{path} is outside the directories that the caller shares with its workers: the working "
                    "directory, /tmp and those on sys.path. Each worker has its own copy of the others.",
                )


_drivers: list[Driver] = []


def create_driver(can_be_revoked: bool) -> None:
    """Before any package is imported, since one may keep a reference to `sys.stdout`."""
    if _drivers:
        preloader.reseed_generators()
    else:
        _drivers.append(Driver(can_be_revoked))


def start_driver(*connection: Any) -> tuple[Callable[[Any], None], Callable[[str], None]]:
    [driver] = _drivers
    driver.port.connect(*connection)
    return driver.handle_message, driver.handle_file_update


def pack_new_files(first_inode: int) -> Any:
    from anyworker.backends.browser import packs

    return packs.pack_new_files(first_inode)
