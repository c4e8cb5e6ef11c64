"""Ways to keep an object in another process or worker. Each gives `ask(name, arguments)`, which is async."""

from contextlib import asynccontextmanager

from benchmarks.contestants.page_pools import peer_pool
from benchmarks.jobs import Table
from benchmarks.row import OURS, WORKERS


def create_table(size=1000, workers=WORKERS):
    import anyworker as aw
    from benchmarks.contestants.marked_table import MarkedTable

    return aw.StateWorker.create(MarkedTable, (size,), max_workers=workers)


@asynccontextmanager
async def state_worker():
    async def ask(name, arguments):
        method = getattr(table, name)
        pending = [method(argument) for argument in arguments]
        return [await answer for answer in pending]

    async with await create_table() as table:
        while sum(map(bool, table.stats().worker_versions.values())) < WORKERS:
            await ask("crunch", [10**5] * 2 * WORKERS)
        yield ask


@asynccontextmanager
async def manager():
    """Its calls block, and its server runs one at a time, so a plain loop is its fastest client."""
    from multiprocessing.managers import BaseManager

    async def ask(name, arguments):
        return list(map(getattr(table, name), arguments))

    BaseManager.register("Table", Table)
    with BaseManager() as server:
        table = server.Table()
        yield ask


@asynccontextmanager
async def pyscript_worker():
    async def ask(name, arguments):
        method = getattr(Table, name)
        pending = [worker.submit(method, argument) for argument in arguments]
        return [await answer for answer in pending]

    async with peer_pool("pyscript", workers=1) as worker:
        yield ask


HOLDERS = {
    "cpython": {OURS: state_worker, "multiprocessing.managers": manager},
    "browser": {OURS: state_worker, "a PyScript worker": pyscript_worker},
}
