"""The caller's files as its workers should see them, and which of them each worker has out of date."""

import os
import re
import stat
import sys
from collections.abc import Iterable
from typing import Any

import cloudpickle
import js
from pyodide.ffi import create_proxy, to_js

from anyworker.backends.browser import packs
from anyworker.backends.browser.file_events import Activity, FileEvents
from anyworker.backends.browser.packs import Entry, Extent, Pack, Stamp
from anyworker.backends.browser.page import IN_NODE
from anyworker.runtime import get_notebook_shell
from anyworker.serialization import javascript

REFRESH_SECONDS = 10  # This bounds the log of events while no job is sent.
PACKAGE_DIRECTORIES = [os.path.abspath(each.__path__[0]) for each in (sys.modules["anyworker"], cloudpickle)]


class Replica:
    """One worker's view."""

    def __init__(self) -> None:
        # Paths to send, each with whether someone other than this worker has changed it.
        self.stale_paths: dict[str, bool] = {}
        self.pattern = ""


class Tree:
    """The files under some directories."""

    def __init__(self, roots: Iterable[str], excluded_roots: Iterable[str]) -> None:
        self.entries: dict[str, Entry] = {}
        self.roots: set[str] = set()
        self._excluded_roots = set(excluded_roots)
        self.add_roots(roots, ())

    def add_roots(self, roots: Iterable[str], excluded_roots: Iterable[str]) -> None:
        self.roots.update(roots)
        self._excluded_roots.update(excluded_roots)
        # JavaScript reads this pattern too.
        self.pattern = f"^(?!{_match_any(self._excluded_roots)}){_match_any(self.roots)}"
        self.contains = re.compile(self.pattern).match

    def read_stamps(self, paths: Iterable[str], trees: set[str]) -> dict[str, Stamp | None]:
        trees = {*filter(self.contains, trees), *(root for root in self.roots if _is_under(root, trees))}
        stamps: dict[str, Stamp | None] = {tree: None for tree in trees if tree in self.entries}
        if directories := {tree for tree in stamps if stat.S_ISDIR(self.entries[tree].stamp.mode)}:
            stamps |= {path: None for path in self.entries if _is_under(path, directories)}
        for tree in sorted(trees):
            if not stamps.get(tree):
                stamps.update(packs.walk_tree(tree, self.contains))
        return stamps | {path: packs.read_stamp(path) for path in paths if self.contains(path)}

    def update_entries(self, stamps: dict[str, Stamp | None], activity: Activity) -> list[str]:
        """Returns the paths that have changed."""
        changed_paths = []
        removed = [self.entries[path] for path, stamp in stamps.items() if not stamp and path in self.entries]
        is_content_unchanged = not (activity.written_bytes or activity.unlocated_count)
        moved = {entry.stamp: entry for entry in removed if is_content_unchanged}
        for path, stamp in stamps.items():
            known = self.entries.get(path)
            if stamp == (known and known.stamp) and (stamp is None or path not in activity.written_bytes):
                continue
            changed_paths.append(path)
            if stamp is None:
                del self.entries[path]
                continue
            is_append = (
                known
                and not activity.unlocated_count
                and stamp.inode == known.stamp.inode
                and 0 < stamp.size - known.stamp.size == activity.written_bytes[path]
            )
            self.entries[path] = moved.get(stamp) or Entry(
                stamp, known.extents if known and is_append else []
            )
        return changed_paths


def _is_under(path: str, directories: set[str]) -> bool:
    while path := path.rpartition("/")[0]:
        if path in directories:
            return True
    return "/" in directories


def _match_any(roots: Iterable[str]) -> str:
    alternatives = "|".join(re.escape(root.rstrip("/")) for root in sorted(roots))
    return f"(?:{alternatives})(?:/|$)" if roots else "(?!)"


def _find_existing_parent(path: str) -> str:
    """For a package inside an archive, that is the archive."""
    return path if os.path.exists(path) else _find_existing_parent(os.path.dirname(path))


class Mirror:
    def __init__(self) -> None:
        install_roots = ["/lib", "/usr", *map(_find_existing_parent, PACKAGE_DIRECTORIES)]
        self.installed = Tree(install_roots, ())
        self.shared = Tree(["/tmp"], ["/dev", "/proc", *install_roots])
        self.replicas: set[Replica] = set()
        self.events = FileEvents()
        self._blobs: dict[str, Entry] = {}
        self._mounts: dict[str, str] = {}
        self._unscanned = {"/"}
        self._last_cell = 0
        self._installed_update: Any = None
        timer = js.setInterval(create_proxy(self.refresh_if_needed), REFRESH_SECONDS * 1000)
        if IN_NODE:
            timer.unref()

    def share_directories(self, directories: Iterable[str]) -> None:
        if roots := {path for path in directories if not self.shared.contains(path)} - self.shared.roots:
            self.shared.add_roots(roots, ())
            self._unscanned |= roots

    def create_replica(self) -> Replica:
        """For a worker that starts with `get_installed_update`."""
        replica = Replica()
        replica.stale_paths = dict.fromkeys([*self.shared.entries, *self._blobs], True)
        self.replicas.add(replica)
        return replica

    def get_installed_update(self) -> Any:
        """The standard library and the packages. It is the same object while they do not change."""
        self.refresh_if_needed()
        if self._installed_update is None:
            self._installed_update = self._create_update(self.installed.entries)
        return self._installed_update

    def take_update(self, replica: Replica) -> Any:
        """None if the worker is up to date."""
        # JupyterLite's editor saves files without Emscripten's knowledge, so look once in each cell.
        if (shell := get_notebook_shell()) and shell.execution_count != self._last_cell:
            self._last_cell = shell.execution_count
            self._unscanned |= self.shared.roots
        self.refresh_if_needed()
        if not replica.stale_paths and replica.pattern is self.shared.pattern:
            return None
        paths, replica.stale_paths = replica.stale_paths, {}
        update = self._create_update({path: self._get_entry(path) for path in paths})
        update.sharedPattern = replica.pattern = self.shared.pattern
        return update

    def _get_entry(self, path: str) -> Entry | None:
        return self.shared.entries.get(path) or self.installed.entries.get(path) or self._blobs.get(path)

    def _create_update(self, entries: dict[str, Any]) -> Any:
        with packs.ignore_permissions():
            update = packs.create_update(entries)
        self.events.clear()  # They are our own reads.
        update.mounts = to_js([*map(list, self._mounts.items())])
        return update

    def refresh_if_needed(self) -> None:
        if self.events.log.length or self._unscanned or javascript.blob_changes:
            self.refresh(self.events.read_activity())

    def refresh(self, activity: Activity, writer: Replica | None = None) -> None:
        if (mounts := packs.list_host_mounts()) != self._mounts:
            self._mounts = mounts
            for tree in self.installed, self.shared:
                tree.add_roots((), mounts)
        with packs.ignore_permissions():
            changed_paths = self._update_blobs() + self._update_trees(activity)
            while self._unscanned:  # The targets of new links.
                changed_paths += self._update_trees(Activity())
        self.events.clear()
        for replica in self.replicas:
            for path in changed_paths:
                replica.stale_paths[path] = replica is not writer or replica.stale_paths.get(path, False)

    def _update_trees(self, activity: Activity) -> list[str]:
        paths, trees = activity.paths | activity.written_bytes.keys(), activity.trees | self._unscanned
        self._unscanned = set()
        # A file that was renamed while it was open reports its writes under its old path.
        if any(
            self.shared.contains(path) and path not in trees and not os.path.lexists(path)
            for path in activity.written_bytes
        ):
            activity.unlocated_count += 1
        if activity.unlocated_count:
            trees = trees | self.shared.roots
        installed_paths = self.installed.update_entries(self.installed.read_stamps(paths, trees), activity)
        if installed_paths:
            self._installed_update = None
        changed_paths = installed_paths + self.shared.update_entries(
            self.shared.read_stamps(paths, trees), activity
        )
        for path in changed_paths:
            entry = self._get_entry(path)
            if entry and stat.S_ISLNK(entry.stamp.mode):
                self.share_directories([os.path.realpath(path)])
        return changed_paths

    def _update_blobs(self) -> list[str]:
        changed_paths = []
        while javascript.blob_changes:
            path, blob = javascript.blob_changes.popleft()
            if blob is None:
                del self._blobs[path]
                changed_paths.append(os.path.dirname(path))
            else:
                stamp = Stamp(stat.S_IFREG | 0o444, mtime_ms=getattr(blob, "lastModified", 0))
                self._blobs[path] = Entry(stamp, [Extent(Pack(blob.slice()), 0, blob.size)], True)
            changed_paths.append(path)
        return changed_paths


mirror = Mirror()
