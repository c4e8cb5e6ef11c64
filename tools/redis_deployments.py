"""A Redis Cluster, and a primary with replicas and Sentinels, all on loopback ports, for tests."""

import os
import subprocess
import time
from contextlib import ExitStack

import redis
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

from tools.redis_server import RedisServer, free_port

HOST = "127.0.0.1"
SERVICE = "jobs"
REPLICATION_OPTIONS = ("--repl-diskless-sync", "no", "--hz", 100)


def poll_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"The condition did not hold within {seconds} seconds")
        time.sleep(0.01)


def wait_for_replicas(primary, count):
    """Until they acknowledge a write."""
    with redis.Redis(HOST, primary.port, password=primary.password, protocol=2) as client:
        poll_until(lambda: client.publish("probe", "") >= 0 and client.wait(count, 50) == count)


class Deployment(ExitStack):
    """A subclass starts its servers in `_start`. `options` are arguments for each."""

    def __init__(self, directory, *options, password=None):
        super().__init__()
        self._directory, self._options, self._password = directory, options, password
        self._credentials = f":{password}@" if password else ""

    def __enter__(self):
        try:
            self._start()
        except BaseException:
            self.close()
            raise
        return self

    def _create_directory(self):
        (directory := self._directory / os.urandom(4).hex()).mkdir()
        return directory

    def _start_server(self, *options):
        options = (*REPLICATION_OPTIONS, *self._options, *options)
        return self.enter_context(RedisServer(self._create_directory(), *options, password=self._password))


class RedisCluster(Deployment):
    """Three primaries, the first with a replica. `--bind` applies to the cluster bus too."""

    def _start(self):
        self._bus_ports = {}
        self.nodes = [self._start_node() for _ in range(3)]
        for index, node in enumerate(self.nodes):
            start, end = (REDIS_CLUSTER_HASH_SLOTS * each // 3 for each in (index, index + 1))
            node.execute("CLUSTER", "ADDSLOTSRANGE", start, end - 1)
            node.execute("CLUSTER", "SET-CONFIG-EPOCH", index + 1)
        for node in self.nodes:
            self._introduce(node)
        self.replica = self._add_replica(self.nodes[0])
        poll_until(lambda: all(b"cluster_state:ok" in node.execute("CLUSTER", "INFO") for node in self.nodes))
        self.url = f"redis+cluster://{self._credentials}{HOST}:{self.nodes[0].port}"

    def _start_node(self):
        bus_port = free_port()
        node = self._start_server("--cluster-enabled", "yes", "--cluster-port", bus_port)
        self._bus_ports[node] = bus_port
        return node

    def _introduce(self, node):
        for other in self.nodes:
            if other is not node:
                node.execute("CLUSTER", "MEET", HOST, other.port, self._bus_ports[other])

    def _add_replica(self, primary):
        self._introduce(replica := self._start_node())
        primary_id, replica_id = get_node_id(primary), get_node_id(replica)
        poll_until(lambda: primary_id in replica.execute("CLUSTER", "NODES"))
        replica.execute("CLUSTER", "REPLICATE", primary_id)
        wait_for_replicas(primary, 1)
        for node in self.nodes:
            poll_until(
                lambda node=node: replica_id in b"".join(node.execute("CLUSTER", "REPLICAS", primary_id))
            )
        return replica

    def get_owner(self, key):
        slot = key_slot(key.encode())
        for start, end, (_, port, *_), *_ in self.nodes[0].execute("CLUSTER", "SLOTS"):
            if start <= slot <= end:
                return next(node for node in self._bus_ports if node.port == port)
        raise LookupError(f"No node has slot {slot}")

    def start_migration(self, key):
        """Opens the migration of the slot of `key` to the next node."""
        source = self.get_owner(key)
        target = self.nodes[(self.nodes.index(source) + 1) % len(self.nodes)]
        return SlotMigration(self.nodes, key_slot(key.encode()), source, target)


def get_node_id(node):
    return node.execute("CLUSTER", "MYID")


class SlotMigration:
    """The steps of `redis-cli --cluster reshard`."""

    def __init__(self, nodes, slot, source, target):
        self._nodes, self.slot, self.source, self.target = nodes, slot, source, target
        target.execute("CLUSTER", "SETSLOT", slot, "IMPORTING", get_node_id(source))
        source.execute("CLUSTER", "SETSLOT", slot, "MIGRATING", get_node_id(target))

    def move_keys(self, max_count=1000):
        """Returns how many it has moved."""
        if keys := self.source.execute("CLUSTER", "GETKEYSINSLOT", self.slot, max_count):
            auth = ("AUTH", self.target.password) if self.target.password else ()
            self.source.execute("MIGRATE", HOST, self.target.port, "", 0, 10_000, *auth, "KEYS", *keys)
        return len(keys)

    def finish(self):
        self.move_keys()
        for node in dict.fromkeys([self.target, self.source, *self._nodes]):
            node.execute("CLUSTER", "SETSLOT", self.slot, "NODE", get_node_id(self.target))


class Sentinel(RedisServer):
    """`configuration` is a list of lines for its file."""

    def __init__(self, directory, configuration=(), password=None):
        super().__init__(directory, password=password)
        self.configuration = configuration

    def start(self):
        path, log = self._directory / "sentinel.conf", self._directory / "sentinel.log"
        lines = [f"bind {HOST}", f"port {self.port}", f"dir {self._directory}", f"logfile {log}"]
        if self.password:
            lines.append(f"requirepass {self.password}")
        path.write_text("\n".join([*lines, *self.configuration, ""]))
        log.write_text("")
        self.process = subprocess.Popen(["redis-server", path, "--sentinel"])
        poll_until(lambda: "+monitor" in log.read_text() or self.process.poll() is not None)
        if self.process.poll() is not None:
            raise RuntimeError(f"The Sentinel did not start:\n{log.read_text()}")


class SentinelDeployment(Deployment):
    """A primary, two replicas and three Sentinels. Its URL names only the first Sentinel."""

    def _start(self):
        self.primary = self._start_server()
        self.replicas = [self._start_server("--replicaof", HOST, self.primary.port) for _ in range(2)]
        wait_for_replicas(self.primary, len(self.replicas))
        password = self._password and f"{self._password}-sentinel"
        self.sentinels = [Sentinel(self._create_directory(), password=password) for _ in range(3)]
        for sentinel in self.sentinels:
            sentinel.configuration = self._configure(sentinel)
            self.enter_context(sentinel)
        poll_until(lambda: all(map(self._is_ready, self.sentinels)))
        self.url = f"redis+sentinel://{self._credentials}{HOST}:{self.sentinels[0].port}/{SERVICE}"
        if password:
            self.url += f"?sentinel_password={password}"

    def _configure(self, sentinel):
        """It lists the other servers, whose discovery would take seconds."""
        lines = [f"myid {sentinel.port:040}", f"monitor {SERVICE} {HOST} {self.primary.port} 1"]
        lines += [f"known-replica {SERVICE} {HOST} {replica.port}" for replica in self.replicas]
        for peer in self.sentinels:
            if peer is not sentinel:
                lines.append(f"known-sentinel {SERVICE} {HOST} {peer.port} {peer.port:040}")
        if self._password:
            lines.append(f"auth-pass {SERVICE} {self._password}")
        return [f"sentinel {line}" for line in lines]

    def _is_ready(self, sentinel):
        rows = sentinel.execute("SENTINEL", "REPLICAS", SERVICE)
        states = [dict(zip(row[::2], row[1::2], strict=True)) for row in rows]
        return [state[b"master-link-status"] for state in states] == [b"ok"] * len(self.replicas)

    def kill_primary(self):
        """Only one Sentinel notices soon, so that the election cannot be split."""
        self.primary.kill()
        self.sentinels[-1].execute("SENTINEL", "SET", SERVICE, "down-after-milliseconds", 500)

    def force_failover(self):
        self.sentinels[-1].execute("SENTINEL", "FAILOVER", SERVICE)

    def get_promoted_replica(self):
        return next((each for each in self.replicas if each.execute("ROLE")[0] == b"master"), None)
