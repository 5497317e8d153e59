"""Ray probes outside addresses as it starts, so its tests run in a network namespace with only loopback."""

import os
import subprocess
import sys

import pytest

from bench.offline import offline
from tests.support import ROOT, needs_namespaces


@needs_namespaces
@pytest.mark.timeout(1500)
def test_the_nodes_and_the_shared_client_tests_on_a_cluster():
    # The first counts on having no company. What happens inside a worker is the same on Ray, and is tested over TCP.
    shared = ("session", "recovery", "checkpoints", "snapshots", "resets")
    suites = ["tests/cluster/test_nodes.py", *(f"tests/client/test_{name}.py" for name in shared)]
    words = offline(
        sys.executable, "-m", "pytest", "-q", "--tier=all", "--numprocesses=0", "-p", "no:cacheprovider", *suites
    )
    done = subprocess.run(
        words, cwd=ROOT, env={**os.environ, "ISOLATE_TEST_CLUSTER": "1"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
