"""Where Linux's own calls are missing: under gVisor, and with them turned off."""

import os
import subprocess
import sys

import pytest

from tests.support import ROOT

FAULTS = [
    "tests/client/test_faults.py::TestAFault::test_in_a_call_tells_the_caller_how[runtime-step-segfault]",
    "tests/client/test_faults.py::TestAFault::test_in_a_call_tells_the_caller_how[runtime-step-hang]",
    "tests/client/test_faults.py::test_a_workers_children_and_files_end_with_it[runtime-segfault]",
    "tests/client/test_faults.py::test_the_memory_limit_ends_a_worker_that_passes_it[runtime]",
    "tests/client/test_session.py::test_forks_copy_the_streams_and_outlive_their_parent[runtime]",
    "tests/client/test_recovery.py::test_a_killed_broker_is_replaced_and_its_episodes_go_on",
    "tests/client/test_hosts.py::test_nothing_stays_when_the_host_ends",
    "tests/client/test_checkpoints.py::test_a_replay_starts_at_the_latest_checkpoint_and_leaves_a_whole_journal",
]


def run_pytest(*words, prefix=(), **environ):
    words = [*prefix, sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *words]
    done = subprocess.run(words, cwd=ROOT, env={**os.environ, **environ}, capture_output=True, text=True)
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout[-8000:] + done.stderr[-2000:]


def test_under_gvisor():
    sandbox = ["runsc", *([] if os.geteuid() == 0 else ["--rootless"]), "--network=none", "--ignore-cgroups", "do"]
    run_pytest("--numprocesses=0", *FAULTS, prefix=sandbox)


@pytest.mark.timeout(1200)
def test_the_core_tests_of_processes_pass_with_posix_and_psutil_only():
    files = [f"tests/client/test_{name}.py" for name in ("faults", "hosts", "recovery", "checkpoints", "limits")]
    run_pytest("--numprocesses=2", "-k", "not over_tcp", *files, ISOLATE_PORTABLE="1")
