"""Real Valkey and S3 servers on loopback. `make servers` installs them."""

import os
import shutil
import socket
import time
from contextlib import ExitStack, closing, contextmanager
from uuid import uuid4

import pytest
import valkey
from obstore.exceptions import BaseError
from obstore.store import S3Store

from k3_plugin.hosts.launch import free_port
from tests.hosts.process import Child
from tests.reference_data import ROOT

PASSWORD = "pa55/w0rd-of-test"
# AWS's credential chain must find nothing of the developer's, and must never leave this machine.
NO_AMBIENT_AWS = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "BOTO_CONFIG": os.devnull,
}


def program(*names):
    path = os.pathsep.join([str(ROOT / ".venvs" / "servers" / "bin"), os.environ["PATH"]])
    if found := next(filter(None, (shutil.which(name, path=path) for name in names)), None):
        return found
    reason = f"needs {' or '.join(names)} on PATH; `make servers` installs it with micromamba"
    return (pytest.fail if os.environ.get("K3_TEST_REQUIRE_SERVERS") else pytest.skip)(reason)


def wait_for(condition, what="a condition", seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.1)
    return result


class _Server(closing):
    def __init__(self, folder):
        super().__init__(self)
        self.folder, self.port, self.child = folder, free_port(), None

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def start(self):
        self.child = Child(self.command(), self.env)
        wait_for(lambda: self.child.process.poll() is not None or self.ready(), "the server")
        assert self.child.process.poll() is None, self.child.log

    def close(self):
        if self.child:
            self.child.stop()

    def ready(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


class Valkey(_Server):
    @property
    def url(self):
        return f"valkey://:{PASSWORD.replace('/', '%2F')}@127.0.0.1:{self.port}"

    env = property(lambda self: {})

    def client(self):
        return valkey.Valkey("127.0.0.1", self.port, password=PASSWORD)

    def contents(self):
        """Every value, by its key's hex and its name, as the server's own client sees it."""
        client = self.client()
        return {
            (key.decode().removeprefix("k3:v1:"), name.decode()): value
            for key in client.keys("k3:v1:*")
            for name, value in client.hgetall(key).items()
        }

    def put(self, key, name, value):
        self.client().hset(f"k3:v1:{key}", name, value)

    def empty(self):
        self.client().flushall()

    def command(self):
        flags = [
            "--bind",
            "127.0.0.1",
            "--port",
            self.port,
            "--requirepass",
            PASSWORD,
            "--save",
            "",
        ]
        return [program("valkey-server", "redis-server"), *flags]


class ValkeyShard(Valkey):
    def __init__(self, folder):
        super().__init__(folder)
        self.bus_port = free_port()

    def command(self):
        cluster = ["--cluster-enabled", "yes", "--cluster-port", self.bus_port]
        return [*super().command(), *cluster, "--cluster-announce-ip", "127.0.0.1"]


@contextmanager
def valkey_cluster(folder):
    """Yields the three shards of a cluster that is ready."""
    with ExitStack() as stack:
        shards = [stack.enter_context(ValkeyShard(folder)) for _ in range(3)]
        edges = [0, 5000, 11_000, 16_384]
        for n, shard in enumerate(shards):
            send = shard.client().execute_command
            send("CLUSTER", "SET-CONFIG-EPOCH", n + 1)
            send("CLUSTER", "ADDSLOTSRANGE", edges[n], edges[n + 1] - 1)
            for other in shards[:n]:
                send("CLUSTER", "MEET", "127.0.0.1", other.port, other.bus_port)
        clients = [shard.client() for shard in shards]
        wait_for(lambda: all(c.cluster("INFO")["cluster_state"] == "ok" for c in clients))
        yield shards


class S3(_Server):
    url = "s3://cache/some/prefix"

    def __init__(self, folder):
        super().__init__(folder)
        services = ("master", "volume", "filer", "s3")
        self._ports = {
            f"{name}.port{kind}": free_port() for name in services for kind in ("", ".grpc")
        }
        self._ports |= {"s3.port": self.port, "s3.port.iceberg": 0}

    @property
    def env(self):
        return {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": PASSWORD,
            "AWS_REGION": "us-east-1",
            **NO_AMBIENT_AWS,
        }

    def command(self):
        ports = [f"-{name}={port}" for name, port in self._ports.items()]
        local = ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
        small = ["-master.volumeSizeLimitMB=256", "-volume.max=40"]
        return [program("weed"), "server", "-s3", f"-dir={self.folder}", *local, *small, *ports]

    def client(self, prefix=None):
        options = {"client_options": {"allow_http": True}, "retry_config": {"max_retries": 0}}
        config = {name: value for name, value in self.env.items() if name not in NO_AMBIENT_AWS}
        prefix = f"{self.url.removeprefix('s3://cache/')}/v1" if prefix is None else prefix
        return S3Store("cache", prefix=prefix, config=config, **options)

    def contents(self):
        client = self.client()
        paths = [entry["path"] for entry in client.list().collect()]
        return {tuple(path.split("/")): bytes(client.get(path).bytes()) for path in paths}

    def put(self, key, name, value):
        self.client().put(f"{key}/{name}", value)

    def empty(self):
        """Moves to a new prefix."""
        self.url = f"s3://cache/{uuid4().hex}/prefix"

    def ready(self):
        """It listens well before it can store. The first write makes the bucket."""
        try:
            for _ in range(3):  # the later ones wait while it makes its volumes
                self.client("").put("ready", bytes(100_000))
        except (BaseError, OSError):
            return False
        return True
