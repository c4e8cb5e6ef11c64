"""Deciding what a new worker boots from, and telling it so."""

import asyncio
import hashlib
import json
import os
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import js
import pyodide_js
from pyodide.ffi import create_proxy, to_js

from anyworker.backends.browser import downloads, page, scripts, snapshot_cache
from anyworker.backends.browser.mirror import PACKAGE_DIRECTORIES, mirror
from anyworker.backends.browser.page import IN_NODE
from anyworker.backends.browser.snapshot import (
    PackageLearner,
    Recipe,
    SnapshotSlot,
    is_applicable,
    list_libraries,
    read_report,
)
from anyworker.backends.browser.snapshot_cache import Snapshot

BUILD_TIMEOUT_SECONDS = 600


class Installation:
    """The files that a worker boots with, and their snapshots."""

    def __init__(self, layers: list[Any]) -> None:
        self.layers = layers
        self.key = page.start_task(snapshot_cache.compute_key(layers))
        self.preloaded = SnapshotSlot("packages", self.key)
        self.learner = PackageLearner(self.preloaded, layers, partial(_build_snapshot, layers))


class CallerInstallation(Installation):
    def __init__(self, update: Any) -> None:
        super().__init__([update])
        self.bare = SnapshotSlot("bare", self.key)
        self.bare_lock = asyncio.Lock()  # Held while the first worker boots and takes that snapshot.
        self.extensions: dict[tuple[str, ...], Installation] = {}  # With packages that only workers load.
        self._extension_slots: dict[tuple[str, ...], SnapshotSlot] = {}

    def add_extension(self, packages: tuple[str, ...], files: Any) -> None:
        if packages not in self.extensions:
            self.extensions[packages] = Installation([*self.layers, files])
            if (slot := self._extension_slots.get(packages)) and not slot.snapshot:
                slot.set_snapshot(Snapshot(files=files))

    async def load_extension(self, packages: tuple[str, ...]) -> None:
        """From an earlier visit. The lock file has the digests of named packages, but a URL has none."""
        if packages and not any(name.endswith(".whl") for name in packages):
            if packages not in self._extension_slots:
                digest = hashlib.sha256(f"{packages}{_get_lock_file()}".encode()).hexdigest()
                self._extension_slots[packages] = SnapshotSlot(digest, self.key)
            if stored := await self._extension_slots[packages].get_snapshot():
                self.add_extension(packages, stored.files)


_installation: CallerInstallation | None = None


def _get_installation() -> CallerInstallation:
    global _installation
    update = mirror.get_installed_update()
    if _installation is None or _installation.layers[0] is not update:
        _installation = CallerInstallation(update)
    return _installation


class Launch:
    """Boots one worker, and takes its reports about snapshots and packages."""

    def __init__(self, worker: Any, packages: Sequence[str], claim_array: Any) -> None:
        self._worker = worker
        self._packages = tuple(name for name in packages if not hasattr(pyodide_js.loadedPackages, name))
        self._claim_array = claim_array
        self._runtime = downloads.load_runtime()  # First, so that it goes on during the scan for files.
        self._base = _get_installation()
        self._slot = self._base.bare
        self._has_reported = asyncio.Event()

    def _find_installation(self, base: CallerInstallation) -> Installation | None:
        return base.extensions.get(self._packages) if self._packages else base

    async def boot_worker(self) -> None:
        """Raises `OSError` if Pyodide cannot be downloaded."""
        base, runtime = self._base, await self._runtime
        await base.load_extension(self._packages)
        installation = self._find_installation(base)
        setup = _create_setup(runtime, (installation or base).layers, () if installation else self._packages)
        setup["claimArray"] = self._claim_array
        if installation and (snapshot := await installation.preloaded.get_snapshot()):
            setup["bytecode"] = snapshot.files
            if snapshot.memory and is_applicable(snapshot):
                self._slot = installation.preloaded
                self._post_setup(setup, snapshot)
                return
        async with base.bare_lock:
            if snapshot := await base.bare.get_snapshot():
                self._post_setup(setup, snapshot)
            else:
                self._post_setup(setup | {"recipe": {"packages": []}}, Snapshot())
                await self._has_reported.wait()

    def _post_setup(self, setup: dict[str, Any], snapshot: Snapshot) -> None:
        if snapshot.memory:
            fields = {"memory": snapshot.memory, "digest": snapshot.digest, "layout": snapshot.layout}
            setup["snapshot"] = fields | {
                "libraries": list_libraries(snapshot),
                "compiled": self._slot.compiled,
            }
        self._worker.postMessage(to_js(setup))

    def handle_report(self, kind: str, report: Any) -> None:
        if kind == "snapshot":
            self._base.bare.set_snapshot(read_report(report))
            self._has_reported.set()
        elif kind == "restore-failure":
            self._slot.discard_memory(report.problem)
        elif kind == "libraries":
            self._slot.compiled = report.compiled
        elif kind == "packages":
            self._base.add_extension(self._packages, report.files)
        elif installation := self._find_installation(_get_installation()):
            installation.learner.record_imports(*json.loads(report.json))


def _create_setup(runtime: Any, layers: list[Any], packages: Sequence[str]) -> dict[str, Any]:
    config, index_url = pyodide_js._api.config, downloads.get_index_url()
    options = {
        "indexURL": index_url,
        "lockFileContents": _get_lock_file() if packages else _get_lock_file_without_packages(),
        "packageBaseUrl": page.resolve_url(getattr(config, "packageBaseUrl", None) or index_url),
        "env": {"LD_LIBRARY_PATH": ":".join(pyodide_js._api.defaultLdLibraryPath)},
    }
    return {
        "runtime": runtime,
        "options": options,
        "layers": layers,
        "packages": list(packages),
        "path": repr([*map(os.path.dirname, PACKAGE_DIRECTORIES)]),
        "canRevoke": page.HAS_SHARED_MEMORY,
    }


async def _build_snapshot(layers: list[Any], recipe: Recipe, bytecode: Any) -> Any:
    """In a worker of its own, which has none of the caller's data."""
    setup = _create_setup(await downloads.load_runtime(), layers, ()) | {
        "recipe": recipe,
        "bytecode": bytecode,
    }
    worker = scripts.start_worker(name="anyworker-snapshot")
    reply: asyncio.Future[Any] = asyncio.Future()
    handler = create_proxy(lambda event: None if reply.done() else reply.set_result(event), roundtrip=False)
    timeout = js.AbortSignal.timeout(BUILD_TIMEOUT_SECONDS * 1000)
    try:
        worker.onmessage = worker.onerror = timeout.onabort = handler
        if IN_NODE:  # It must not keep the process alive.
            worker.unref()
            worker.thread.unref()
        worker.postMessage(to_js(setup))
        event = await reply
    finally:
        worker.onmessage = worker.onerror = timeout.onabort = None
        worker.terminate()
        handler.destroy()
    if event.type != "message":
        raise OSError(
            "timed out" if timeout.aborted else f"crashed ({getattr(event, 'message', event.type)})"
        )
    if event.data.type == "death":
        raise OSError(event.data.cause)
    return event.data


@cache
def _get_lock_file() -> str:
    return str(js.JSON.stringify(pyodide_js.lockfile))


@cache
def _get_lock_file_without_packages() -> str:
    return json.dumps({"info": pyodide_js.lockfile.info.to_py(), "packages": {}})
