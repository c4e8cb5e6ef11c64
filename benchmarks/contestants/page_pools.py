"""Ways for Python on a page to call Python in workers. The peers' JavaScript is in `page/`."""

import asyncio
import json
from contextlib import asynccontextmanager
from functools import partial
from itertools import cycle

from benchmarks.row import COMLINK, OURS, PYSCRIPT, WORKERS


class OurPool:
    def __init__(self, pool):
        self.submit = self.submit_array = self.submit_payload = pool.submit
        self.map = pool.map


class PeerPool:
    """The peers have no pool, so this is what their users write: take turns, and split a map evenly."""

    def __init__(self, workers):
        self.calls = [worker.call for worker in workers]
        self._turns = cycle(self.calls)

    def submit(self, job, argument):
        return next(self._turns)(job.__name__, argument)

    async def submit_array(self, job, array):
        import numpy as np
        from pyodide.ffi import to_js

        returned = await next(self._turns)(f"{job.__name__}_buffer", to_js(array.data))
        return np.asarray(returned.to_memoryview())

    async def submit_payload(self, job, payload):
        """Records go as JSON, which is faster than converting them to JavaScript objects."""
        from pyodide.ffi import to_js

        call = next(self._turns)
        if isinstance(payload, bytes):
            return (await call(f"{job.__name__}_bytes", to_js(payload))).to_bytes()
        if isinstance(payload, str):
            return await call(f"{job.__name__}_string", payload)
        return json.loads(await call(f"{job.__name__}_records", json.dumps(payload)))

    async def map(self, job, items):
        from pyodide.ffi import to_js

        size = -(-len(items) // len(self.calls))
        parts = [
            call(f"{job.__name__}_each", to_js(list(items[index * size : (index + 1) * size])))
            for index, call in enumerate(self.calls)
        ]
        return [result for part in parts for result in (await part).to_py()]


@asynccontextmanager
async def anyworker_pool(workers=WORKERS, packages=()):
    import anyworker as aw

    async with aw.Pool(workers, packages=list(packages)) as pool:
        await pool.start()
        yield OurPool(pool)


@asynccontextmanager
async def peer_pool(peer, workers=WORKERS, packages=()):
    from pyodide.code import run_js
    from pyodide.ffi import to_js

    script = await run_js(f"import('/benchmarks/page/{peer}.mjs')")
    started = await asyncio.gather(*(script.startWorker(to_js(packages)) for _ in range(workers)))
    try:
        yield PeerPool(started)
    finally:
        for worker in started:
            worker.terminate()


POOLS = {
    OURS: anyworker_pool,
    PYSCRIPT: partial(peer_pool, "pyscript"),
    COMLINK: partial(peer_pool, "comlink"),
}
