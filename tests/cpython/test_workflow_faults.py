"""A workflow whose worker process is killed again and again, on each durable store."""

import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from processes import wait_until

import anyworker as aw
from anyworker.stores.records import NEVER
from anyworker.stores.requests import GetJobs
from anyworker.stores.urls import open_store

CONSUMER = Path(__file__).with_name("workflow_consumer.py")
CHILD_COUNT = 1000


class Supervisor:
    """Restarts one worker process after each kill."""

    def __init__(self, url, directory):
        self.kill_count = 0
        self._url, self._directory = url, directory
        self._process = None

    def run_until(self, condition):
        """Then kills the worker."""
        self._start()
        try:
            wait_until(lambda: condition() or self._restart_if_killed(), 50)
        finally:
            self._process.kill()
            self._process.wait()

    def _start(self):
        self._process = subprocess.Popen([sys.executable, CONSUMER, self._url], cwd=self._directory)

    def _restart_if_killed(self):
        if self._process.poll() is not None:
            assert self._process.returncode == -signal.SIGKILL
            self.kill_count += 1
            self._start()


@pytest.mark.parametrize("url", ["sqlite", "redis", "postgres"], indirect=True)
def test_a_fan_out_with_a_sleep_and_a_signal_gives_its_result_through_repeated_kills(url, tmp_path):
    supervisor, store = Supervisor(url, tmp_path), open_store(url)

    def get_record():
        (record,) = store.submit(GetJobs("test", ["workflow"], ["errors"])).result()
        assert not record.errors
        return record

    def is_waiting_for_signal():
        record = get_record()
        return (record.state, record.due_at, record.child_permille) == ("delayed", NEVER, 1000 * CHILD_COUNT)

    with aw.Queue("test", url) as queue:
        job = queue.add("sum_cubes", {"count": CHILD_COUNT}, id="workflow").result()
        supervisor.run_until(is_waiting_for_signal)
        assert job.send_signal("offset", 7).result()
        supervisor.run_until(lambda: get_record().state == "completed")
        assert job.wait().result(30) == sum(number**3 for number in range(CHILD_COUNT)) + 7
        assert get_record().child_count == CHILD_COUNT
        assert +Counter(queue.counts().result()) == {"completed": CHILD_COUNT + 1}
    run_counts = Counter((tmp_path / "runs").read_text().split())
    assert (run_counts.pop("step"), len(run_counts)) == (1, CHILD_COUNT)
    assert supervisor.kill_count >= 6
