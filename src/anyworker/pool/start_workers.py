"""`start_workers`: a pool for one function or one file, which remembers its results."""

import os
from collections.abc import Awaitable, Callable, Iterable, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from anyworker.backends import native
from anyworker.backends.interface import Backend
from anyworker.errors import MissingFile
from anyworker.pool.context_manager import WorkerContextManager
from anyworker.pool.pool import MAX_WORKERS, Pool
from anyworker.pool.stats import PoolStats
from anyworker.promise.promise import Promise, mark_handled
from anyworker.runtime import IN_BROWSER
from anyworker.validation import validate_integer, validate_names
from anyworker.worker import script


class Workers(WorkerContextManager):
    def __init__(self, pool: Pool, submit: Callable[[Any], Promise[Any]]) -> None:
        self._pool = pool
        self._submit = submit
        self._jobs: list[Promise[Any]] = []
        mark_handled(pool.start())  # If they cannot start, the jobs will say so.

    def submit(self, data: Any) -> Promise[Any]:
        job = self._submit(data)
        if not self._pool.closed:
            self._jobs.append(job)
        return job

    def all(self, jobs: Iterable[Awaitable[Any]] | None = None) -> Promise[list[Any]]:
        """Results in order, or the first failure. With no list: every job so far, None where one failed."""
        if jobs is not None:
            return Promise.all(jobs)
        return Promise.all_settled(self._jobs).then(lambda outcomes: [each.value for each in outcomes])

    def race(self, jobs: Iterable[Awaitable[Any]] | None = None) -> Promise[Any]:
        """The first to succeed, of these jobs or of every job so far. `AllFailed` if none does."""
        return Promise.any(self._jobs if jobs is None else jobs)

    def pause(self) -> Promise[None]:
        return self._pool.pause()

    def resume(self) -> None:
        self._pool.resume()

    def stats(self) -> PoolStats:
        return self._pool.stats()

    def close(self) -> Promise[None]:
        return self._pool.close()

    clear = close

    def terminate(self) -> Promise[None]:
        return self._pool.terminate()


class _PoolWithBackend(Pool):
    def __init__(self, backend: Backend, workers: int, **options: Any) -> None:
        self._backend = backend
        super().__init__(workers, **options)

    def _choose_backend(self, workers: int, packages: list[str]) -> Backend:
        return self._backend


def start_workers(
    filename: str | os.PathLike[str] | Callable[[Any], Any],
    num_workers: int = 4,
    *,
    module: bool = False,
    packages: Sequence[str] = (),
) -> Workers:
    """Start workers that each run a function, or the `on_message(data)` of a Python file.

    In a browser the file may also be a URL, or a JavaScript worker: classic, or with `module=True`.
    """
    count = validate_integer("num_workers", num_workers, 1, MAX_WORKERS)
    packages = validate_names("packages", packages)
    if callable(function := filename):
        pool = Pool(count, packages=packages)
        return Workers(pool, lambda data: pool.submit(function, data))
    if not isinstance(filename, str | os.PathLike):
        raise TypeError(f"filename must be a path, a URL or a function, not {filename!r}")
    name = os.fspath(filename)
    if module or urlsplit(name).path.endswith((".js", ".mjs")) or name.startswith(("blob:", "data:")):
        return _start_javascript(name, count, module)
    source, directories = locate_script(name)
    pool = _PoolWithBackend(
        native.create_backend(count, packages, directories),
        count,
        initializer=script.load_handler,
        initargs=[source],
    )
    return Workers(pool, lambda data: pool.submit(script.on_message, data))


def locate_script(name: str) -> tuple[script.Source, list[str]]:
    """What a worker needs to load it, and the directories that hold its neighbours."""
    if os.path.isfile(name):
        path = Path(name).absolute()
        return (str(path), path.read_bytes()), [str(path.parent)]
    if not IN_BROWSER:
        raise MissingFile(f"There is no file {name!r} (the working directory is {os.getcwd()})")
    from anyworker.backends.browser.page import resolve_url

    return (resolve_url(name), None), []


def _start_javascript(url: str, count: int, module: bool) -> Workers:
    if not IN_BROWSER:
        raise ValueError(f"filename: {url!r} is a JavaScript worker, which only a browser can run")
    from anyworker.backends.browser.plain_worker import PlainBackend, remove_functions

    pool = _PoolWithBackend(PlainBackend(url, module), count)
    return Workers(pool, lambda data: pool.submit(script.on_message, remove_functions(data)))
