"""What the tests of Redis Cluster and Sentinel share."""

import asyncio
import itertools
from contextlib import asynccontextmanager

import pytest

import anyworker as aw
from support import wait_until

PASSWORD = "s3cret"


def capture_add_error(url, name="default"):
    """Also checks that neither the error nor the queue shows the password."""
    with aw.Queue(name, url) as queue, pytest.raises(aw.StoreError) as caught:
        queue.add("t").result()
    assert PASSWORD not in f"{caught.value!r}{queue!r}"
    return caught.value


class Load:
    """Producers that add jobs and wait for their results. The first error of any ends the test."""

    def __init__(self, queue):
        self._queue, self._numbers = queue, itertools.count()
        self.completed_ids, self.is_stopping = [], False
        self.tasks = [asyncio.create_task(self._produce()) for _ in range(4)]

    async def _produce(self):
        while not self.is_stopping:
            numbers = list(itertools.islice(self._numbers, 3))
            jobs = await aw.Promise.all([self._queue.add("echo", number) for number in numbers])
            assert await aw.Promise.all([job.wait() for job in jobs]) == numbers
            self.completed_ids += [job.id for job in jobs]

    async def wait_for_progress(self):
        """Until more jobs have completed than can have been in flight."""
        count = len(self.completed_ids) + 24
        await wait_until(
            lambda: len(self.completed_ids) > count or any(task.done() for task in self.tasks), 40
        )


@asynccontextmanager
async def run_load(name, url):
    """At the end, the store must have exactly the accepted jobs, all completed."""
    async with aw.Queue(name, url, lease=2) as queue, aw.Worker() as worker:
        worker.register("echo", lambda job: job.data)
        await worker.start(queue)
        load = Load(queue)
        try:
            await load.wait_for_progress()
            yield load
            await load.wait_for_progress()
        finally:
            load.is_stopping = True
            await asyncio.gather(*load.tasks)
        # A wait can end on an event from the old primary, and that job then runs again.
        await aw.Promise.all([(await queue.get(job_id)).wait() for job_id in load.completed_ids])
        assert sum((await queue.counts()).values()) == len(load.completed_ids)
