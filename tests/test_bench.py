"""The benchmarks run. No timing is asserted."""

import json
import subprocess
import sys

import pytest

from bench.soak import soak
from bench.work import Actor
from tests.support import ROOT, needs_namespaces, script


@needs_namespaces
@pytest.mark.timeout(1500)
def test_the_quick_mode_runs_every_runner_and_isolates_trajectories_are_right(tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "bench", "--quick", "--out", tmp_path], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-4000:]
    parts = [json.loads(path.read_text()) for path in tmp_path.glob("*.json")]
    rows = [row for part in parts for row in part.get("throughput", ())]
    assert {"lock", "AsyncVectorEnv", "OpenEnv", "Ray actors", "isolate on Ray"} < {row["runner"] for row in rows}
    assert all(row["right"] for row in rows if row["runner"].startswith("isolate"))
    assert not any(row["right"] for row in rows if (row["work"], row["runner"]) == ("nethack", "AsyncVectorEnv"))
    assert "make and close over lean floor" in (tmp_path / "results.md").read_text()
    assert "Ray actors over isolate on Ray" in (tmp_path / "results.md").read_text()
    written = {path.name for path in tmp_path.iterdir()}
    assert "bash in bubblewrap" in (tmp_path / "results.md").read_text()
    figures = {f"{part}.json" for part in ("loops", "sandbox", "local", "ray", "crowds")}
    assert written == {*figures, "results.md", "throughput.png", "costs.png", "ray.png"}


def test_a_ray_actor_isnt_charged_for_importing_the_other_peers():
    with script(f"import sys, {Actor.__module__}; print(*sys.modules)") as actor:
        modules = set(actor.stdout.read().split())
    assert Actor.__module__ in modules and not modules & {"openenv", "gymnasium", "zmq"}


def test_a_short_soak_has_no_wrong_result():
    assert soak(clients=2, sessions=8, episodes=120)["wrong"] == 0
