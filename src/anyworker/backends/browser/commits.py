"""Applying, in the caller, what a job has done to the shared files."""

import errno
import os
import stat
import time
from contextlib import suppress
from typing import Any, NamedTuple

from pyodide.ffi import to_js
from pyodide_js import FS

from anyworker.backends.browser import packs
from anyworker.backends.browser.file_events import Activity
from anyworker.backends.browser.mirror import Replica, mirror

APPEND = 0  # The content follows whatever the source has by now. A plain rename appends nothing.
UPDATE = 1  # The content replaces all from `start` on. It is valid only if the source has not changed.
REPLACE = 2


class Change(NamedTuple):
    path: str
    mode: int
    mtime_ms: float
    source: str  # Its path before the job.
    kind: int
    start: int
    content: Any  # A Uint8Array, or a link's target.

    @property
    def is_move(self) -> bool:
        return stat.S_ISREG(self.mode) and self.kind != REPLACE and self.source != self.path


def apply_commit(replica: Replica, commit: Any) -> None:
    """After a conflict, nothing has been applied."""
    changes = sorted(Change(*row.to_py(depth=1)) for row in commit.changed)
    removed_paths: set[str] = set(commit.removed)
    paths = {*removed_paths, *(change.path for change in changes)}
    mirror.refresh_if_needed()
    activity, writer = Activity(paths=set(paths)), None
    try:
        with packs.ignore_permissions():
            for change in changes:
                _check_conflict(replica, change)
            # Through temporary names, since two files may have been swapped.
            staged = {each.path: _stage_file(each.source, removed_paths) for each in changes if each.is_move}
            for path in sorted(removed_paths, reverse=True):
                _remove_path(path)
            for change in changes:
                _apply_change(change, staged.get(change.path), activity)
        writer = replica
    finally:
        mirror.refresh(activity, writer)
        for path in paths:  # Also if they have not changed here, since the worker's own copies have.
            replica.stale_paths[path] = writer is None or replica.stale_paths.get(path, False)


def _check_conflict(replica: Replica, change: Change) -> None:
    if change.kind == UPDATE and replica.stale_paths.get(change.source):
        message = "The job changed this file in place, but another job or the caller changed it first"
        raise OSError(errno.ESTALE, message, change.source)
    if change.is_move:
        os.stat(change.source)  # It raises if another job has moved the file first.


def _stage_file(path: str, removed_paths: set[str]) -> str:
    directory = os.path.dirname(path)
    while directory in removed_paths:
        directory = os.path.dirname(directory)
    os.rename(path, staged_path := f"{directory}/anyworker-{os.urandom(8).hex()}")
    return staged_path


def _remove_path(path: str) -> None:
    with suppress(FileNotFoundError):
        if not stat.S_ISDIR(os.lstat(path).st_mode):
            os.unlink(path)
        elif not os.listdir(path):  # Otherwise it has what another job has written meanwhile.
            os.rmdir(path)


def _apply_change(change: Change, staged_path: str | None, activity: Activity) -> None:
    path = change.path
    if not os.path.isdir(directory := os.path.dirname(path)):  # Another job has deleted it meanwhile.
        os.makedirs(directory)
        activity.trees.add(directory)
    if stat.S_ISDIR(change.mode):
        os.makedirs(path, exist_ok=True)
    elif os.path.islink(path) or (change.source != path and os.path.isfile(path)):
        os.unlink(path)  # As in a rename, whoever has the old file open keeps it.
    if stat.S_ISLNK(change.mode):
        os.symlink(change.content, path)
        return
    if staged_path:
        import shutil  # Not at the top, since it is slow to import.

        shutil.move(staged_path, path)  # The caller may have the two on different mounts.
    if stat.S_ISREG(change.mode):
        _write_content(change, activity)
    with suppress(OSError):  # Not every mounted drive has these attributes.
        os.chmod(path, stat.S_IMODE(change.mode))
        os.utime(path, (time.time(), change.mtime_ms / 1000))


def _write_content(change: Change, activity: Activity) -> None:
    path, size = change.path, len(change.content)
    with open(path, "wb" if change.kind == REPLACE else "ab") as file:
        if change.kind == UPDATE and file.tell() != change.start:
            file.truncate(change.start)
            activity.written_bytes[path] = -1  # It is no append, whatever its size is.
        elif size or change.kind == REPLACE:
            activity.written_bytes[path] = -1 if change.kind == REPLACE else size
    if size:  # Not through Python, whose memory would grow for good.
        is_empty = not os.path.getsize(path)
        FS.writeFile(path, change.content, to_js({"flags": "a", "canOwn": is_empty}))
