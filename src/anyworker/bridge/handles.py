"""The objects that JavaScript refers to by handle. A request calls one of their public methods."""

import re
from collections.abc import Callable
from dataclasses import asdict
from importlib import import_module
from itertools import count
from types import ModuleType
from typing import Any
from weakref import WeakSet

from anyworker.bridge.project import Project, annotate_import_errors
from anyworker.bridge.streams import MapStreamHandle, StreamHandle
from anyworker.pool.pool import Pool
from anyworker.pool.submitter import Submitter
from anyworker.promise.promise import Promise
from anyworker.state.state_worker import StateWorker

Options = dict[str, Any]
Register = Callable[[object], int]


class RootHandle:
    """Handle 0, which creates the others."""

    def __init__(self, project: Project) -> None:
        self.handles: dict[int, Any] = {0: self}
        self._handle_ids = count(1)
        self._project = project

    def add_files(self, urls_by_name: dict[str, str]) -> Promise[Any]:
        return self._project.add_files(urls_by_name)

    async def open_pool(self, name: str, url: str, /, **options: Any) -> int:
        path = await self._project.locate_file(name, url)
        with annotate_import_errors(url):
            module = self._project.import_file(path)
        return self._register(PoolHandle(module, options, self._register))

    async def open_state_worker(self, name: str, url: str, /, **options: Any) -> tuple[int, list[str]]:
        source: Any = await self._project.locate_file(name, url)
        with annotate_import_errors(url):
            if "class_name" in options:
                source = _get_callable(self._project.import_file(source), options.pop("class_name"))
            handle = StateHandle(await StateWorker.create(source, **options))
        return self._register(handle), handle.commands

    async def load_queues(self) -> int:
        await self._project.load_package("anyworker-queues", "anyworker.queue")
        from anyworker.bridge.queues import QueueFactory

        return self._register(QueueFactory(self._project, self._register))

    def free(self, handle_id: int) -> None:
        self.handles.pop(handle_id, None)

    def _register(self, target: object) -> int:
        self.handles[handle_id := next(self._handle_ids)] = target
        return handle_id


class PoolHandle:
    def __init__(self, module: ModuleType, options: Options, register: Register) -> None:
        self._module = module
        self._register = register
        if "initializer" in options:
            options["initializer"] = _get_callable(module, options["initializer"])
        elif "initargs" not in options:  # So that `start()` includes the time to import it.
            options |= {"initializer": import_module, "initargs": [module.__name__]}
        self._pool = Pool(**options)
        self._streams: WeakSet[MapStreamHandle] = WeakSet()

    def start(self) -> Promise[None]:
        return self._pool.start()

    def close(self) -> Promise[None]:
        return self._pool.close().finally_(self._wake_streams)

    def terminate(self) -> Promise[None]:
        return self._pool.terminate().finally_(self._wake_streams)

    def submit(self, name: str, /, *args: Any, **options: Any) -> Promise[Any]:
        return self._get_submitter(options).submit(_get_callable(self._module, name), *args)

    def map(self, name: str, items: list[Any], /, **options: Any) -> Promise[Any]:
        return self._get_submitter(options).map(_get_callable(self._module, name), items)

    def stream(self, name: str, /, ordered: bool = True, indexed: bool = False, **options: Any) -> int:
        function = _get_callable(self._module, name)
        self._streams.add(stream := MapStreamHandle(self._get_submitter(options), function, ordered, indexed))
        return self._register(stream)

    def submit_generator(self, name: str, /, *args: Any, **options: Any) -> int:
        stream: Any = self._get_submitter(options).submit_generator(_get_callable(self._module, name), *args)
        return self._register(StreamHandle(stream, stream.job.promise))

    def share(self, value: object) -> int:
        return self._register(self._pool.share(value))

    def stats(self) -> dict[str, Any]:
        stats = asdict(self._pool.stats())
        for worker in stats["workers"]:
            worker["progress"] = worker["progress"] and worker["progress"]._asdict()
        return stats

    def _wake_streams(self) -> None:
        """A stream that waits for input has no job whose failure would end it."""
        for stream in self._streams:
            stream.wake_reader()

    def _get_submitter(self, options: Options) -> Submitter:
        return self._pool.options(**options) if options else self._pool


class StateHandle:
    def __init__(self, state_worker: StateWorker[Any]) -> None:
        self._state_worker = state_worker
        self._methods = {name: each for name, each in vars(state_worker).items() if not name.startswith("_")}
        self.commands = [name for name, method in self._methods.items() if method._is_command]
        self.close, self.terminate = state_worker.close, state_worker.terminate

    def call(self, name: str, /, *args: Any, **options: Any) -> Promise[Any]:
        if options:
            raise TypeError(f"A StateWorker's calls take signal and onProgress, not {', '.join(options)}")
        if name not in self._methods:
            raise AttributeError(f"There is no query or command {name!r}, only {', '.join(self._methods)}")
        promise: Promise[Any] = self._methods[name](*args)
        return promise

    def stats(self) -> dict[str, Any]:
        return asdict(self._state_worker.stats())


def convert_options(options: Options) -> Options:
    """To snake case. In JavaScript, an option that is `undefined` is one that was not given."""
    return {
        re.sub("([A-Z])", r"_\1", name).lower(): value for name, value in options.items() if value is not None
    }


def _get_callable(module: ModuleType, name: object) -> Callable[..., Any]:
    function: Callable[..., Any] | None = vars(module).get(name) if isinstance(name, str) else None
    if not callable(function):
        filename = str(module.__file__).rpartition("/")[2]
        raise AttributeError(f"{filename} has no function or class {name!r}")
    return function
