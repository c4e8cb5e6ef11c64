"""The CPython pools, each used the way its own documentation shows."""

import asyncio
import multiprocessing
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from operator import methodcaller
from typing import Any

from benchmarks.row import OURS, WORKERS


@dataclass(frozen=True)
class Face:
    submit: Callable[[Callable, Any], Any]
    result: Callable[[Any], Any]
    awaited: Callable[[Callable, Any], Awaitable]
    map: Callable[..., list]  # It takes a function, items, and the pool's own options.


def futures_face(submit: Callable, map_items: Callable) -> Face:
    return Face(
        submit,
        methodcaller("result"),
        lambda job, argument: asyncio.wrap_future(submit(job, argument)),
        lambda *work, **options: list(map_items(*work, **options)),
    )


def apply_face(pool: Any) -> Face:
    def awaited(job: Callable, argument: Any) -> Awaitable:
        loop = asyncio.get_running_loop()
        future = loop.create_future()
        pool.apply_async(
            job,
            (argument,),
            callback=partial(loop.call_soon_threadsafe, future.set_result),
            error_callback=partial(loop.call_soon_threadsafe, future.set_exception),
        )
        return future

    return Face(
        lambda job, argument: pool.apply_async(job, (argument,)), methodcaller("get"), awaited, pool.map
    )


def context_for(method: str | None, module: str) -> Any:
    if method == "forkserver":
        multiprocessing.set_forkserver_preload([module])  # Or every new worker would import the pool again.
    return multiprocessing.get_context(method)


@contextmanager
def anyworker_pool(workers: int = WORKERS) -> Iterator[Face]:
    import anyworker as aw

    with aw.Pool(workers) as pool:
        pool.start().result()
        yield Face(pool.submit, methodcaller("result"), pool.submit, lambda *work: pool.map(*work).result())


@contextmanager
def executor_pool(workers: int = WORKERS, method: str | None = None) -> Iterator[Face]:
    from concurrent.futures import ProcessPoolExecutor

    with ProcessPoolExecutor(workers, context_for(method, "concurrent.futures.process")) as pool:
        yield futures_face(pool.submit, pool.map)


@contextmanager
def multiprocessing_pool(workers: int = WORKERS, method: str | None = None) -> Iterator[Face]:
    with context_for(method, "multiprocessing.pool").Pool(workers) as pool:
        yield apply_face(pool)


@contextmanager
def loky_pool(workers: int = WORKERS, method: str | None = None) -> Iterator[Face]:
    import loky

    with loky.ProcessPoolExecutor(workers, context=method and context_for(method, "loky")) as pool:
        yield futures_face(pool.submit, pool.map)


@contextmanager
def pebble_pool(workers: int = WORKERS, method: str | None = None) -> Iterator[Face]:
    import pebble

    with pebble.ProcessPool(workers, context=context_for(method, "pebble")) as pool:
        yield futures_face(
            lambda job, argument: pool.schedule(job, (argument,)),
            lambda *work, **options: pool.map(*work, **options).result(),
        )


@contextmanager
def mpire_pool(workers: int = WORKERS, method: str | None = None) -> Iterator[Face]:
    import mpire

    method = context_for(method, "mpire").get_start_method()
    with mpire.WorkerPool(workers, start_method=method, keep_alive=True) as pool:
        yield apply_face(pool)


@contextmanager
def our_executor() -> Iterator[Face]:
    from anyworker.futures import ProcessPoolExecutor

    with ProcessPoolExecutor(WORKERS) as pool:
        yield futures_face(pool.submit, pool.map)


@contextmanager
def our_multiprocessing_pool() -> Iterator[Face]:
    from anyworker.multiprocessing import Pool

    with Pool(WORKERS) as pool:
        yield apply_face(pool)


PEERS = {
    "ProcessPoolExecutor": executor_pool,
    "multiprocessing.Pool": multiprocessing_pool,
    "loky": loky_pool,
    "pebble": pebble_pool,
    "mpire": mpire_pool,
}
POOLS = {OURS: anyworker_pool, **PEERS}
# For the many rows that vary the work. One of these peers is the best, or close to it, on each basic row.
FASTEST = {name: POOLS[name] for name in (OURS, "ProcessPoolExecutor", "multiprocessing.Pool", "pebble")}
POOLS_THAT_DO_NOT_FORK = {OURS: anyworker_pool} | {
    f"{name} ({method})": partial(open_pool, method=method)
    for name, open_pool in PEERS.items()
    for method in multiprocessing.get_all_start_methods()
    if method != "fork"
}
