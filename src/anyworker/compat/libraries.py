"""What `patch()` changes in libraries that assume that Pyodide has no process pools."""

from contextlib import nullcontext
from importlib import import_module
from typing import Any, NoReturn


def raise_thread_error(*arguments: object, **options: object) -> NoReturn:
    """The type and the first words are CPython's, which libraries catch."""
    raise RuntimeError(
        "can't start new thread: Pyodide has no threads. Use multiprocessing.Pool, ProcessPoolExecutor "
        "or the library's process-based option, which run in workers after anyworker.patch()"
    )


class _NullLock(nullcontext[None]):
    """Sufficient where there is one thread, and unlike a real lock it can be sent to a worker."""

    def acquire(self, *arguments: object, **options: object) -> bool:
        return True

    def release(self) -> None:
        pass


def patch_tqdm(std: Any) -> None:
    """`process_map` installs `mp_lock` as the lock of all bars, even if it is None, as under Pyodide."""
    std.TqdmDefaultWriteLock.mp_lock = _NullLock()
    std.tqdm.monitor_interval = 0  # The monitor is a thread.


def patch_dask(base: Any) -> None:
    def compute_in_workers(*arguments: Any, **options: Any) -> Any:
        return import_module("dask.multiprocessing").get(*arguments, **options)

    class Schedulers(dict[str, Any]):
        # Collections choose their default by `get`. It stays synchronous, which needs no JSPI.
        get = base.named_schedulers.get

    base.named_schedulers = Schedulers(
        base.named_schedulers,
        processes=compute_in_workers,
        multiprocessing=compute_in_workers,
        threads=raise_thread_error,
        threading=raise_thread_error,
    )
