"""`anyworker.patch()`."""

from importlib.util import find_spec
from typing import Any

from anyworker.runtime import IN_BROWSER


def patch() -> None:
    """Under Pyodide, point the standard pools' names at ours, so that others' code runs unmodified.

    Call it before that code is imported. On CPython it does nothing.
    """
    if not IN_BROWSER:
        return
    import asyncio
    import concurrent.futures.process
    import multiprocessing.context
    import multiprocessing.pool
    import os
    import threading

    from pyodide.webloop import WebLoop

    from anyworker.compat.import_hooks import call_after_import
    from anyworker.compat.libraries import patch_dask, patch_tqdm, raise_thread_error
    from anyworker.compat.signal import Signal
    from anyworker.futures import ProcessPoolExecutor
    from anyworker.multiprocessing import Pool, cpu_count

    def make_pool(context: Any, *arguments: Any, **options: Any) -> Pool:
        return Pool(*arguments, **options | {"context": context})

    def run_in_executor(loop: Any, executor: Any, func: Any, *arguments: Any) -> Any:
        if isinstance(executor, ProcessPoolExecutor):
            return asyncio.wrap_future(executor.submit(func, *arguments), loop=loop)
        return run_here(loop, executor, func, *arguments)

    if multiprocessing.Pool is Pool:  # type: ignore[comparison-overlap]
        return
    run_here = WebLoop.run_in_executor  # It ignores the executor.
    for owner, name, ours in [
        (concurrent.futures, "ProcessPoolExecutor", ProcessPoolExecutor),
        (concurrent.futures.process, "ProcessPoolExecutor", ProcessPoolExecutor),
        (multiprocessing, "Pool", Pool),
        (multiprocessing.pool, "Pool", Pool),
        (multiprocessing.context.BaseContext, "Pool", make_pool),
        (os, "cpu_count", cpu_count),
        (os, "process_cpu_count", cpu_count),
        (WebLoop, "run_in_executor", run_in_executor),
        (threading, "_allocate_lock", Signal),  # On which a Condition waits, and so an Event and a Queue.
        (threading.Thread, "start", raise_thread_error),
        (multiprocessing.pool.ThreadPool, "__new__", raise_thread_error),
    ]:
        setattr(owner, name, ours)
    call_after_import("tqdm.std", patch_tqdm)
    call_after_import("dask.base", patch_dask)
    if find_spec("joblib"):
        import joblib

        from anyworker.joblib import NAME, Backend

        joblib.register_parallel_backend(NAME, Backend, make_default=True)
