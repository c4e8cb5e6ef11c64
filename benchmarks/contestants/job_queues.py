"""Job queues behind one interface. Each is opened with a store's URL, and its jobs carry one number."""

import asyncio
import os
from contextlib import asynccontextmanager, suppress

from benchmarks.row import OURS

# For peers that poll. By default they sleep for 0.1 to 10 s.
POLL_SECONDS = 0.02
PREFETCH = 128


class Anyworker:
    def __init__(self, url):
        import anyworker as aw

        self._queue = aw.Queue("bench", url)

    async def add(self, number):
        await self._queue.add("job", number)

    def add_blocking(self, number):
        self._queue.add("job", number).result()

    async def add_many(self, numbers):
        await self._queue.add_many("job", numbers)

    async def count_unfinished(self):
        counts = await self._queue.counts()
        return sum(counts.values()) - counts["completed"]

    async def clear(self):
        await self._queue.purge("waiting")
        await self._queue.purge("completed")

    @asynccontextmanager
    async def run_worker(self, handle, concurrency):
        import anyworker as aw

        async with aw.Worker(concurrency) as worker:
            self._register(worker, handle)
            await worker.start(self._queue)
            yield

    async def aclose(self):
        await self._queue.close()

    def _register(self, worker, handle):
        async def run(job):
            handle(job.data)
            return job.data  # Its result is stored. Those of the peers are not.

        worker.register("job", run)


class AnyworkerWithPlainHandlers(Anyworker):
    def _register(self, worker, handle):
        def run(job):
            handle(job.data)
            return job.data

        worker.register("job", run)


class AnyworkerWithTasks(Anyworker):
    def __init__(self, url):
        super().__init__(url)

        @self._queue.task
        async def job(number: int) -> int:
            self._handle(number)
            return number

        self._task = job

    async def add(self, number):
        await self._task.enqueue(number)

    async def add_many(self, numbers):
        await self._queue.add_many(self._task.name, [{"number": number} for number in numbers])

    def _register(self, worker, handle):
        self._handle = handle
        worker.register(self._task)


class ThreadedPeer:
    """A peer whose calls block, and whose handlers run on threads. None has a bulk add."""

    async def add(self, number):
        self.add_blocking(number)

    async def add_many(self, numbers):
        for number in numbers:
            self.add_blocking(number)

    def run(self, number):
        self._handle(number)


class Huey(ThreadedPeer):
    def __init__(self, url):
        import huey

        if url.startswith("sqlite"):
            path = url.removeprefix("sqlite:///")
            self._huey = huey.SqliteHuey(filename=f"{path}-huey", fsync=True, results=False)
        else:
            self._huey = huey.RedisHuey(url=url, read_timeout=0.2, results=False)
        self.add_blocking = self._huey.task()(self.run)

    async def count_unfinished(self):
        return self._huey.pending_count()

    async def clear(self):
        self._huey.flush()

    @asynccontextmanager
    async def run_worker(self, handle, concurrency):
        self._handle = handle
        consumer = self._huey.create_consumer(
            workers=concurrency, periodic=False, initial_delay=POLL_SECONDS, backoff=1
        )
        consumer.start()
        try:
            yield
        finally:
            consumer.stop(graceful=True)

    async def aclose(self):
        self._huey.storage.close()


class Dramatiq(ThreadedPeer):
    def __init__(self, url):
        # By default it fetches two jobs for each thread, and then sleeps.
        os.environ["dramatiq_queue_prefetch"] = str(PREFETCH)  # noqa: SIM112
        self._url = url
        self._broker, actor = self._connect()
        self.add_blocking = actor.send

    def _connect(self):
        import dramatiq
        from dramatiq.brokers.redis import RedisBroker

        broker = RedisBroker(url=self._url)
        return broker, dramatiq.actor(self.run, broker=broker)

    async def count_unfinished(self):
        return self._broker.do_qsize("default")

    async def clear(self):
        self._broker.flush_all()

    @asynccontextmanager
    async def run_worker(self, handle, concurrency):
        import dramatiq

        self._handle = handle
        broker, _ = self._connect()  # A broker cannot be reused by a second worker.
        broker.emit_after("process_boot")
        worker = dramatiq.Worker(broker, worker_threads=concurrency, worker_timeout=int(POLL_SECONDS * 1000))
        worker.start()
        try:
            yield
        finally:
            worker.stop()

    async def aclose(self):
        self._broker.close()


class Arq:
    def __init__(self, url):
        from arq import ArqRedis

        self._url = url
        self._redis = ArqRedis.from_url(url)

    async def add(self, number):
        await self._redis.enqueue_job("job", number)

    async def add_many(self, numbers):
        """It has no bulk call, and each add is several round trips, so they are overlapped."""

        async def add_remaining():
            for number in remaining:
                await self.add(number)

        remaining = iter(numbers)
        await asyncio.gather(*(add_remaining() for _ in range(16)))

    async def count_unfinished(self):
        return await self._redis.zcard("arq:queue")

    async def clear(self):
        if keys := await self._redis.keys("arq:*"):
            await self._redis.delete(*keys)

    @asynccontextmanager
    async def run_worker(self, handle, concurrency):
        from arq import ArqRedis, Worker, func

        async def run(context, number):
            handle(number)

        worker = Worker(
            [func(run, name="job")],
            redis_pool=ArqRedis.from_url(self._url),
            max_jobs=concurrency,
            poll_delay=POLL_SECONDS,
            queue_read_limit=PREFETCH,
            keep_result=0,
            handle_signals=False,
        )
        worker_task = asyncio.create_task(worker.async_run())
        try:
            yield
        finally:
            worker_task.cancel()
            with suppress(asyncio.CancelledError):
                await worker_task
            await asyncio.gather(*worker.tasks.values())
            await worker.pool.aclose()

    async def aclose(self):
        await self._redis.aclose()


class BullMq:
    def __init__(self, url):
        from bullmq import Queue

        self._options = {"connection": url}
        self._queue = Queue("bench", self._options)

    async def add(self, number):
        await self._queue.add("job", number)

    async def add_many(self, numbers):
        await self._queue.addBulk([{"name": "job", "data": number} for number in numbers])

    async def count_unfinished(self):
        return await self._queue.getJobCountByTypes("waiting", "active", "delayed", "failed")

    async def clear(self):
        await self._queue.obliterate()

    @asynccontextmanager
    async def run_worker(self, handle, concurrency):
        from bullmq import Worker

        async def run(job, token):
            handle(job.data)

        worker = Worker("bench", run, self._options | {"concurrency": concurrency})
        try:
            yield
        finally:
            await worker.close()

    async def aclose(self):
        await self._queue.close()


QUEUES = {
    "SQLite": {OURS: Anyworker, "huey": Huey},
    "Redis": {OURS: Anyworker, "huey": Huey, "dramatiq": Dramatiq, "arq": Arq, "BullMQ": BullMq},
}
