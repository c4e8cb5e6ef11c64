"""PostgreSQL job queues, with the interface of those in `job_queues`. All use logged tables."""

import asyncio
import logging
from contextlib import AsyncExitStack, asynccontextmanager, suppress


class PgQueuer:
    """On asyncpg, as in its README."""

    def __init__(self, url, batch_size=32):
        self._url, self._batch_size = url, batch_size
        self._queries = None
        self._resources = AsyncExitStack()

    async def _get_queries(self):
        if self._queries is None:
            import asyncpg
            from pgqueuer import AsyncpgDriver, Queries

            connection = await asyncpg.connect(self._url)
            self._resources.push_async_callback(connection.close)
            self._queries = Queries(AsyncpgDriver(connection))
            if not await connection.fetchval("SELECT to_regclass('pgqueuer') IS NOT NULL"):
                await self._queries.install()
        return self._queries

    async def add(self, number):
        await (await self._get_queries()).enqueue("job", b"%d" % number)

    async def add_many(self, numbers):
        payloads = [b"%d" % number for number in numbers]
        await (await self._get_queries()).enqueue(["job"] * len(payloads), payloads, [0] * len(payloads))

    async def count_unfinished(self):
        return sum(group.count for group in await (await self._get_queries()).queue_size())

    async def clear(self):
        queries = await self._get_queries()
        await queries.clear_queue()
        await queries.clear_queue_log()

    @asynccontextmanager
    async def run_worker(self, handle, concurrency):
        import asyncpg
        import pgqueuer

        connection = await asyncpg.connect(self._url)
        manager = pgqueuer.QueueManager(pgqueuer.Queries(pgqueuer.AsyncpgDriver(connection)))

        @manager.entrypoint("job")
        async def run(job):
            handle(int(job.payload))

        worker_task = asyncio.create_task(
            manager.run(batch_size=self._batch_size, max_concurrent_tasks=concurrency)
        )
        try:
            yield
        finally:
            manager.shutdown.set()
            await worker_task
            await connection.close()

    async def aclose(self):
        await self._resources.aclose()


class Procrastinate:
    def __init__(self, url):
        import procrastinate

        async def run(number):
            self._handle(number)

        logging.getLogger("procrastinate").setLevel(logging.ERROR)
        self._app = procrastinate.App(connector=procrastinate.PsycopgConnector(conninfo=url))
        self._task = self._app.task(name="job")(run)
        self._is_open = False

    async def _open(self):
        if not self._is_open:
            self._is_open = True
            await self._app.open_async()
            await self._app.schema_manager.apply_schema_async()

    async def add(self, number):
        await self._open()
        await self._task.defer_async(number=number)

    async def add_many(self, numbers):
        await self._open()
        await self._task.batch_defer_async(*({"number": number} for number in numbers))

    async def count_unfinished(self):
        query = "SELECT count(*) FROM procrastinate_jobs WHERE status <> 'succeeded'"
        return (await self._app.connector.execute_query_one_async(query))["count"]

    async def clear(self):
        await self._app.connector.execute_query_async("TRUNCATE procrastinate_jobs CASCADE")

    @asynccontextmanager
    async def run_worker(self, handle, concurrency):
        self._handle = handle
        worker_task = asyncio.create_task(
            self._app.run_worker_async(concurrency=concurrency, install_signal_handlers=False)
        )
        try:
            yield
        finally:
            worker_task.cancel()  # It finishes the jobs that it has started.
            with suppress(asyncio.CancelledError):
                await worker_task

    async def aclose(self):
        await self._app.close_async()
