"""Processes that run consumer.py, and the log of the jobs that they have run."""

import os
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

CONSUMER = Path(__file__).with_name("consumer.py")


class Consumers:
    def __init__(self, queue, url, directory):
        self.queue, self.url, self.log, self.processes = queue, url, directory / "runs", []
        self.log.touch()

    def start(self, *options, **environment):
        command = [sys.executable, CONSUMER, self.url, self.log, *map(str, options)]
        self.processes.append(
            subprocess.Popen(command, env=os.environ | environment, stderr=subprocess.DEVNULL)
        )
        return self.processes[-1]

    def count_runs(self):
        return Counter(self.log.read_text().split())

    def wait_until(self, condition, restart_options=None):
        deadline = time.monotonic() + 50
        while not condition():
            assert time.monotonic() < deadline, self.queue.counts().result()
            if restart_options is not None and all(each.poll() is not None for each in self.processes):
                self.start(*restart_options)
            time.sleep(0.02)

    def is_drained(self):
        counts = self.queue.counts().result()
        return not counts["waiting"] + counts["running"] + counts["delayed"]

    def get_job(self, name):
        return self.queue.get(name).result()

    def kill_all(self):
        for process in self.processes:
            process.kill()
            process.wait()
