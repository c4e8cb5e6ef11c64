"""The snapshots of one set of installed files: a bare one, and one with the packages that jobs import."""

import asyncio
import json
import os
import sys
from collections.abc import Awaitable, Callable
from importlib.machinery import all_suffixes
from typing import Any

import js

from anyworker.backends.browser import page, snapshot_cache
from anyworker.backends.browser.mirror import mirror
from anyworker.backends.browser.snapshot_cache import Snapshot
from anyworker.promise.executors import log

MIN_NEW_BYTES = (
    500_000  # Of modules that the snapshot lacks. Fewer are quicker to import than it is to build.
)
MAX_CRASHES = 2  # Of the background worker, in one visit.
OWN_PACKAGES = ("anyworker", "cloudpickle")
HOME = "/home/pyodide"  # Also the working directory, while a snapshot is made.

Recipe = dict[str, list[Any]]


class SnapshotSlot:
    """One snapshot, in memory and in Cache Storage."""

    def __init__(self, name: str, key: Awaitable[str | None]) -> None:
        self.snapshot: Snapshot | None = None
        self.compiled = js.Map.new()  # Its libraries by path, once a worker has compiled them.
        self._key: str | None = None
        self._loading = page.start_task(self._load(name, key))
        self._saving = asyncio.Lock()

    async def _load(self, name: str, key: Awaitable[str | None]) -> None:
        if digest := await key:
            self._key = f"{digest}/{name}"
            self.snapshot = await snapshot_cache.load_snapshot(self._key)

    async def get_snapshot(self) -> Snapshot | None:
        await asyncio.shield(self._loading)
        return self.snapshot

    def set_snapshot(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        if self._key:
            page.start_task(self._save(self._key, snapshot))

    async def _save(self, key: str, snapshot: Snapshot) -> None:
        async with self._saving:
            await snapshot_cache.save_snapshot(key, snapshot)

    def discard_memory(self, problem: str) -> None:
        """One from the cache may only be damaged, so it is made again. A new one would fail again."""
        log.info("A snapshot could not be restored: %s", problem)
        if (snapshot := self.snapshot) and snapshot.memory:
            self.set_snapshot(Snapshot() if snapshot.digest else snapshot._replace(memory=None))
            if snapshot.digest:
                self.snapshot = None


def read_report(report: Any) -> Snapshot:
    """What `takeSnapshot` in worker.mjs has sent."""
    if report.problem:
        log.info("A snapshot could not be made: %s", report.problem)
    variables, top_level_names, uses_working_directory = json.loads(report.requirements)
    return Snapshot(
        memory=None if report.problem else report.memory,
        files=getattr(report, "files", None),
        layout=getattr(report, "layout", ""),
        variables=variables,
        missing_paths=[path for path in report.probedPaths if not path.startswith(("/lib", "/usr", "/dev"))],
        top_level_names=top_level_names,
        uses_working_directory=uses_working_directory,
    )


def is_applicable(snapshot: Snapshot) -> bool:
    """Whether importing its packages now, in the caller's environment, would give the same result."""
    if snapshot.uses_working_directory and os.getcwd() != HOME:
        return False
    entries = mirror.shared.entries
    relative_paths = (path.removeprefix(f"{HOME}/") for path in snapshot.missing_paths)
    paths = [*snapshot.missing_paths, *map(os.path.abspath, relative_paths)]
    suffixes = ["/__init__.py", *all_suffixes()]
    for root in filter(mirror.shared.contains, map(os.path.abspath, sys.path)):
        paths += [f"{root}/{name}{suffix}" for name in snapshot.top_level_names for suffix in suffixes]
    return all(os.environ.get(name) in values for name, values in snapshot.variables.items()) and not any(
        path in entries and os.path.isfile(path) for path in paths
    )


def list_libraries(snapshot: Snapshot) -> list[str]:
    return [path for path in snapshot.modules.values() if path.endswith(".so")]


class PackageLearner:
    """Builds a snapshot in the background whenever jobs have imported enough that the last one lacks."""

    def __init__(
        self, slot: SnapshotSlot, layers: list[Any], build: Callable[[Recipe, Any], Awaitable[Any]]
    ) -> None:
        self._slot = slot
        self._layers = layers
        self._build = build
        self._modules: dict[str, str] = {}
        self._variable_names: set[str] = set()
        self._remaining_attempts = MAX_CRASHES
        self._task: asyncio.Future[None] | None = None

    def record_imports(self, modules: dict[str, str], variable_names: list[str]) -> None:
        self._modules |= {
            name: path for name, path in modules.items() if _get_package(name) not in OWN_PACKAGES
        }
        self._variable_names.update(variable_names)
        if self._remaining_attempts and (self._task is None or self._task.done()):
            self._task = asyncio.ensure_future(self._build_while_needed())

    async def _build_while_needed(self) -> None:
        snapshot = await self._slot.get_snapshot() or Snapshot()
        while self._measure_modules(self._modules.keys() - snapshot.modules.keys()) >= MIN_NEW_BYTES:
            try:
                snapshot = await self._build_snapshot(
                    snapshot._replace(modules={**snapshot.modules, **self._modules})
                )
            except OSError as error:
                log.info("A snapshot could not be made: its worker %s", error)
                self._remaining_attempts -= 1
                return
            self._slot.set_snapshot(snapshot)

    def _measure_modules(self, names: set[str]) -> int:
        """From the layers, since the caller lacks the packages that only its workers load."""
        paths = {self._modules[name] for name in names}
        rows = (row for layer in self._layers for row in json.loads(layer.entries)) if paths else ()
        return sum(size for path, _, extents, *_ in rows if path in paths for _, _, size in extents)

    async def _build_snapshot(self, previous: Snapshot) -> Snapshot:
        packages: dict[str, str] = {}
        for name in previous.modules:
            if (package := _get_package(name)) not in previous.excluded_packages:
                packages[package] = f"{packages.get(package, '')} {name}"
        recipe: Recipe = {"packages": [*map(list, packages.items())], "libraries": list_libraries(previous)}
        report = await self._build(recipe, previous.files)
        built = read_report(report)._replace(
            modules=previous.modules, excluded_packages=previous.excluded_packages
        )
        if report.problem and report.current:
            built = built._replace(excluded_packages=[*built.excluded_packages, report.current])
            return await self._build_snapshot(built) if len(packages) > 1 else built
        for name in self._variable_names - os.environ.keys():
            if built.variables.get(name) == [None, None]:
                log.info("A snapshot could not be made: an import reads %s, which only workers have", name)
                return built._replace(memory=None)
        return built


def _get_package(module_name: str) -> str:
    return module_name.partition(".")[0]
