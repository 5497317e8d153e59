"""The servers and the cluster that runners use, each started when it is first needed."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from typing import Any

import isolate


@dataclass
class Server:
    port: int
    pid: int


class Rig(contextlib.ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self.run = self.enter_context(asyncio.Runner()).run

    @functools.cached_property
    def runtime(self) -> isolate.Runtime:
        return self.enter_context(isolate.Runtime())

    @functools.cached_property
    def tcp(self) -> isolate.Client:
        flags = ["--allow", "*", "--allow-kwargs", "*", "--bind", "tcp://127.0.0.1:{port}"]
        return self.enter_context(isolate.connect(f"tcp://127.0.0.1:{self.serve('isolate', 'serve', *flags).port}"))

    @functools.cached_property
    def stock(self) -> Server:
        return self.serve("bench.server", "{port}")

    @functools.cached_property
    def backed(self) -> Server:
        return self.serve("bench.server", "{port}", "isolated")

    @functools.cached_property
    def cluster(self) -> Any:
        """An isolate runtime on a node other than the driver's, so that each step crosses TCP with CURVE."""
        import ray
        from ray.cluster_utils import Cluster

        cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 1, "include_dashboard": False})
        self.callback(cluster.shutdown)
        cluster.add_node(num_cpus=1, resources={"far": 1})
        ray.init(cluster.address, log_to_driver=False, logging_level="error")
        self.callback(ray.shutdown)
        return self.enter_context(isolate.ray.Runtime(resources={"far": 1}))

    def serve(self, *words: str) -> Server:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        command = [sys.executable, "-m", *(word.replace("{port}", str(port)) for word in words)]
        process = self.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL))
        self.callback(process.terminate)
        deadline = time.monotonic() + 240
        while process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                return Server(port, process.pid)
            time.sleep(0.1)
        raise RuntimeError(f"{command} didn't start")
