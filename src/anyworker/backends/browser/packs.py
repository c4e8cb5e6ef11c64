"""Files in the form in which workers get them: by reference to packs, which they read on demand.

A pack is a Blob, or under Node.js shared memory. An update is `{entries, packs}`, where `entries` is a JSON
list of [path, mode, content, mtime in ms, inode]. The mode of a deleted path is 0. The content is a link's
target, or a file's extents as [index of the pack, offset, size].
"""

import json
import os
import stat
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import js
from pyodide.ffi import JsException, to_js
from pyodide_js import FS

from anyworker.backends.browser.page import IN_NODE

# Each pack is slow to create and to send, but one file keeps the whole of its pack in memory.
MAX_PACK_BYTES = 4 * 2**20


class Stamp(NamedTuple):
    mode: int
    inode: int = 0
    size: int = 0
    mtime_ms: float = 0


class Pack:
    def __init__(self, data: Any = None) -> None:
        self.data = data
        self.size = 0
        self._parts: list[Any] = []

    def add(self, part: Any) -> "Extent":
        extent = Extent(self, self.size, len(part))
        self.size += extent.size
        self._parts.append(part)
        return extent

    def seal(self) -> None:
        parts, self._parts = self._parts, []
        if not IN_NODE:
            self.data = js.Blob.new(to_js(parts))
            return
        self.data, offset = js.Uint8Array.new(js.SharedArrayBuffer.new(self.size)), 0
        for part in parts:
            self.data.set(part, offset)
            offset += len(part)


class Extent(NamedTuple):
    pack: Pack
    offset: int
    size: int


@dataclass(slots=True)
class Entry:
    stamp: Stamp
    extents: list[Extent] = field(default_factory=list)  # They may cover only the start of the file.
    is_packed: bool = False


@contextmanager
def ignore_permissions() -> Iterator[None]:
    """A file that cannot be read is copied with its mode, so that a job gets the caller's error."""
    previous, FS.ignorePermissions = FS.ignorePermissions, True
    try:
        yield
    finally:
        FS.ignorePermissions = previous


def read_stamp(path: str) -> Stamp | None:
    try:
        status = os.lstat(path)
    except OSError:
        return None
    if stat.S_ISDIR(status.st_mode):
        return Stamp(status.st_mode, status.st_ino, 0, status.st_mtime_ns / 1e6)
    is_supported = stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)
    return (
        Stamp(status.st_mode, status.st_ino, status.st_size, status.st_mtime_ns / 1e6)
        if is_supported
        else None
    )


def walk_tree(root: str, is_included: Callable[[str], object]) -> Iterator[tuple[str, Stamp]]:
    paths = [root]
    for path in paths:  # It grows during the iteration.
        if is_included(path) and (stamp := read_stamp(path)):
            yield path, stamp
            if stat.S_ISDIR(stamp.mode):
                paths += [f"{path.rstrip('/')}/{name}" for name in _list_directory(path)]


def _list_directory(path: str) -> list[str]:
    try:
        return os.listdir(path)
    except OSError:  # A mounted drive has failed.
        return []


def create_update(entries: Mapping[str, Entry | None], max_pack_bytes: float = MAX_PACK_BYTES) -> Any:
    """Packs what is not packed yet."""
    rows: list[tuple[str, int, object, float, int]] = []
    indexes: dict[Pack, int] = {}
    pack = Pack()
    for path in sorted(entries):
        content: object = None
        entry = entries[path]
        if entry and stat.S_ISLNK(entry.stamp.mode):
            content = os.readlink(path)
        elif entry and stat.S_ISREG(entry.stamp.mode):
            if not entry.is_packed:
                if pack.size and pack.size + entry.stamp.size > max_pack_bytes:
                    pack.seal()
                    pack = Pack()
                _pack_file(path, entry, pack)
            content = [(indexes.setdefault(each.pack, len(indexes)), *each[1:]) for each in entry.extents]
        stamp = entry.stamp if entry else Stamp(0)
        rows.append((path, stamp.mode, content, stamp.mtime_ms, stamp.inode))
    if pack in indexes:
        pack.seal()
    return to_js({"entries": json.dumps(rows), "packs": [each.data for each in indexes]})


def _pack_file(path: str, entry: Entry, pack: Pack) -> None:
    """Extents merge as they double, so a file that keeps growing is copied O(log n) times."""
    extents, size = entry.extents, entry.stamp.size
    start = sum(extent.size for extent in extents)
    while extents and extents[-1].size <= size - start:
        start -= extents.pop().size
    try:
        extents.append(pack.add(_read_range(path, start, size) if start else FS.readFile(path)))
    except JsException:  # A mounted drive has failed, or memory is short. Reading it must fail in a job too.
        entry.stamp = entry.stamp._replace(mode=stat.S_IFREG)
    entry.is_packed = True


def _read_range(path: str, start: int, end: int) -> Any:
    data, stream = js.Uint8Array.new(end - start), FS.open(path, "r")
    try:
        FS.read(stream, data, 0, end - start, start)
    finally:
        FS.close(stream)
    return data


def list_host_mounts() -> dict[str, str]:
    """Under Node.js: each mounted directory of the real disk, by its mount point. Workers mount them too."""
    mounts = FS.getMounts(FS.root.mount) if IN_NODE else ()
    return {mount.mountpoint: mount.opts.root for mount in mounts if mount.type == FS.filesystems.NODEFS}


def pack_new_files(first_inode: int) -> Any:
    """In a worker: all that has been created from that inode on, in one pack."""
    excluded = {"/dev", "/proc", *list_host_mounts()}
    tree = walk_tree("/", lambda path: path not in excluded)
    # The inodes are left out, since those of the caller may have the same numbers.
    entries = {path: Entry(stamp._replace(inode=0)) for path, stamp in tree if stamp.inode >= first_inode}
    return create_update(entries, float("inf"))
