"""The benchmarks run. No timing is asserted."""

import json
import subprocess
import sys

from bench.soak import soak
from tests.support import ROOT, needs_namespaces


@needs_namespaces
def test_the_quick_mode_runs_every_runner_and_isolates_trajectories_are_right(tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "bench", "--quick", "--out", tmp_path], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-4000:]
    results = json.loads((tmp_path / "results.json").read_text())
    rows = results["throughput"] + results["beside_ray"]
    assert {"lock", "AsyncVectorEnv", "OpenEnv", "Ray actors", "isolate on Ray"} < {row["runner"] for row in rows}
    assert all(row["right"] for row in rows if row["runner"].startswith("isolate"))
    assert not any(row["right"] for row in rows if (row["work"], row["runner"]) == ("nethack", "AsyncVectorEnv"))
    assert {path.name for path in tmp_path.iterdir()} == {"results.json", "results.md", "throughput.png", "costs.png"}


def test_a_short_soak_has_no_wrong_result():
    assert soak(clients=2, sessions=8, episodes=120)["wrong"] == 0
