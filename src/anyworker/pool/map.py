"""`Pool.map`: it keeps the workers fed by itself, whatever the caller does meanwhile."""

from typing import Any

from anyworker.duration import DurationEstimate
from anyworker.pool.chunking import CHUNKS_PER_WORKER
from anyworker.pool.feeder import Feeder
from anyworker.pool.job import PoolJob
from anyworker.pool.priority_queue import PLACEHOLDER_INDEX
from anyworker.promise.executors import internal_executor
from anyworker.promise.progress import Progress
from anyworker.promise.promise import add_consumer, get_rejection
from anyworker.serialization.encoder import Function
from anyworker.serialization.shared import Packet


class MapDriver:
    def __init__(self, feeder: Feeder) -> None:
        engine, item_count = feeder.engine, len(feeder.items)
        self._feeder = feeder
        self._shares = feeder.encoder.take_shares()
        self._results: list[Any] = [None] * item_count
        self._max_chunk_size = -(-item_count // (CHUNKS_PER_WORKER * feeder.worker_count))
        self._fed_count = self._done_count = 0
        self._is_scheduled = False
        number = feeder.sequence_number = next(engine.sequence_numbers)
        function = Function(b"", (), "map", DurationEstimate())
        self._placeholder = PoolJob(engine, function, Packet((), b"", ()), feeder.options, number, b"")
        self._placeholder.index = PLACEHOLDER_INDEX
        add_consumer(self._placeholder.promise, self._forward_rejection)
        feeder.notify = self._schedule_step
        engine.track(feeder, number)
        engine.submit(self._placeholder)
        self._schedule_step()

    def _forward_rejection(self, _: object) -> None:
        """As when the pool is closed, or no worker can start."""
        if (error := get_rejection(self._placeholder.promise)) is not None:
            self._feeder.reject(error)

    def _schedule_step(self) -> None:
        if not self._is_scheduled:
            self._is_scheduled = True
            internal_executor.post(self._feeder, self._run_step)

    def _run_step(self) -> None:
        self._is_scheduled = False
        feeder, item_count = self._feeder, len(self._results)
        try:
            self._collect_results()
            self._feed_items()
        except BaseException as error:
            feeder.reject(error)
        if (feeder.promise.done() or self._fed_count == item_count) and self._placeholder.fulfill(None):
            feeder.engine.cancel(self._placeholder)
        feeder.report_progress(Progress(self._done_count, item_count))
        if self._done_count == item_count:
            feeder.fulfill(self._results)

    def _collect_results(self) -> None:
        for start, values, error in self._feeder.collect():
            if error is not None:
                self._feeder.reject(error)
            self._results[start : start + len(values)] = values
            self._done_count += len(values)

    def _feed_items(self) -> None:
        feeder, sizer = self._feeder, self._feeder.sizer
        while (start := self._fed_count) < len(feeder.items) and not feeder.promise.done():
            if not sizer.has_room(start - self._done_count, feeder.pending_bytes):
                return
            items = feeder.items[start : start + min(sizer.size, self._max_chunk_size)]
            self._fed_count += feeder.feed(start, items, self._shares)
