"""A Redis server on a free loopback port, for tests and benchmarks."""

import socket
import subprocess
import time


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class RedisServer:
    """`options` are arguments for redis-server. Its files are in `directory`, and outlive a restart."""

    def __init__(self, directory, *options, password=None):
        self.port = free_port()
        self.password = password
        self.url = f"redis://127.0.0.1:{self.port}"
        self._directory = directory
        self._options = list(map(str, options))
        if password:
            self._options += ["--requirepass", password, "--masterauth", password]

    def start(self):
        log = self._directory / "redis.log"
        log.write_text("")
        command = ["redis-server", "--bind", "127.0.0.1", "--port", str(self.port), "--logfile", log]
        command += ["--dir", self._directory, "--save", "", "--appendonly", "yes", *self._options]
        self.process = subprocess.Popen(command)
        while "ready to accept connections" not in log.read_text().lower():
            if self.process.poll() is not None:
                raise RuntimeError(f"redis-server did not start:\n{log.read_text()}")
            time.sleep(0.005)

    def execute(self, *command):
        import redis  # Some users of this module have no redis-py.

        with redis.Redis("127.0.0.1", self.port, password=self.password, protocol=2) as client:
            return client.execute_command(*command)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
