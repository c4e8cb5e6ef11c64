"""The backend of this runtime, imported only once a pool needs it."""

from collections.abc import Sequence

from anyworker.backends.interface import Backend
from anyworker.runtime import IN_BROWSER


def count_usable_cpus() -> int:
    if IN_BROWSER:
        import js

        if hasattr(js, "navigator"):
            return int(js.navigator.hardwareConcurrency or 1)
        return int(js.process.getBuiltinModule("node:os").availableParallelism())  # Node.js 20
    from anyworker.backends.process import cpus

    return cpus.count_usable()


def create_backend(
    worker_count: int, packages: Sequence[str] = (), directories: Sequence[str] = ()
) -> Backend:
    """`directories` hold modules that workers must be able to import, besides those on `sys.path`."""
    if IN_BROWSER:
        from anyworker.backends.browser.backend import BrowserBackend

        return BrowserBackend(packages, directories)
    from anyworker.backends.process.backend import ProcessBackend

    return ProcessBackend(worker_count)
