"""A PostgreSQL server and a PgBouncer, each on a free loopback port, for tests and benchmarks."""

import os
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

from tools.redis_server import free_port

# PostgreSQL refuses to run as root.
USER_OPTIONS = {"user": "nobody", "group": "nogroup", "extra_groups": []} if os.geteuid() == 0 else {}
PASSWORD_USER = "password_user"  # The one role that needs a password. A test creates it.


def find_program(name):
    """Debian keeps the server's programs off PATH."""
    installed = Path("/usr/lib/postgresql").glob(f"*/bin/{name}")
    if not (
        path := shutil.which(name) or shutil.which(name, path="/usr/sbin") or max(installed, default=None)
    ):
        raise RuntimeError(f"{name} is missing. On Debian, run: sudo apt-get install postgresql pgbouncer")
    return path


def create_directory(parent_directory=None):
    """Not pytest's own, which another user cannot enter."""
    directory = Path(tempfile.mkdtemp(prefix="anyworker-postgres-", dir=parent_directory))
    if USER_OPTIONS:
        shutil.chown(directory, USER_OPTIONS["user"])
    return directory


def start_process(command, log_path, ready_text):
    with log_path.open("w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, cwd=log_path.parent, **USER_OPTIONS)
    while ready_text not in log_path.read_text():
        if process.poll() is not None:
            raise RuntimeError(f"{command[0]} did not start:\n{log_path.read_text()}")
        time.sleep(0.005)
    return process


class PostgresServer:
    """`settings` are those of postgresql.conf. Its files outlive a restart, and are deleted on exit."""

    def __init__(self, parent_directory=None, **settings):
        self._parent_directory = parent_directory
        self.port = free_port()
        self.url = f"postgresql://postgres@127.0.0.1:{self.port}/postgres"
        self._settings = {
            "listen_addresses": "127.0.0.1",
            "port": self.port,
            "unix_socket_directories": "",
        } | settings

    def start(self):
        command = [find_program("postgres"), "-D", self.directory / "data"]
        command += [f"--{name}={value}" for name, value in self._settings.items()]
        self.process = start_process(command, self.log, "ready to accept connections")

    def execute(self, query, parameters=None):
        """Returns the rows, if the statement has any."""
        import psycopg  # Some users of this module have no psycopg.

        with psycopg.connect(self.url, autocommit=True) as connection:
            cursor = connection.execute(query, parameters)
            return cursor.fetchall() if cursor.description else None

    def kill(self):
        """An immediate shutdown: no process flushes anything, and the next start is a crash recovery."""
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()

    def __enter__(self):
        self.directory = create_directory(self._parent_directory)
        self.log = self.directory / "postgres.log"
        command = [
            find_program("initdb"),
            "-D",
            self.directory / "data",
            "--username=postgres",
            "--auth=trust",
        ]
        command += ["--no-sync", "--encoding=UTF8", "--locale=C"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, cwd=self.directory, **USER_OPTIONS)
        rules = self.directory / "data" / "pg_hba.conf"
        rules.write_text(f"host all {PASSWORD_USER} 127.0.0.1/32 scram-sha-256\n{rules.read_text()}")
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
        shutil.rmtree(self.directory)


class PgBouncer:
    """`url` is in transaction mode, with `POOL_SIZE` server connections. `session_url` is in session mode."""

    POOL_SIZE = 3

    def __init__(self, server):
        port = free_port()
        self.url = f"postgresql://postgres@127.0.0.1:{port}/postgres"
        self.session_url = f"postgresql://postgres@127.0.0.1:{port}/session"
        target = f"host=127.0.0.1 port={server.port} dbname=postgres user=postgres"
        self._configuration = [
            "[databases]",
            f"postgres = {target} pool_mode=transaction pool_size={self.POOL_SIZE}",
            f"session = {target} pool_mode=session",
            "[pgbouncer]",
            "listen_addr = 127.0.0.1",
            f"listen_port = {port}",
            "unix_socket_dir =",
            "auth_type = any",
            "server_round_robin = 1",  # So that any reliance on session state fails.
        ]

    def __enter__(self):
        self.directory = create_directory()
        (path := self.directory / "pgbouncer.ini").write_text("\n".join(self._configuration))
        command = [find_program("pgbouncer"), path]
        self.process = start_process(command, self.directory / "pgbouncer.log", "process up")
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        shutil.rmtree(self.directory)
