import ast
import subprocess
import sys

import pytest

from tests.support import as_ordinary_user, needs_namespaces

pytestmark = needs_namespaces


def run(*words, namespaces):
    done = subprocess.run(
        as_ordinary_user(sys.executable, *words, namespaces=namespaces), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("namespaces", [True, False])
def test_every_branch_equals_a_plain_run_of_it(namespaces):
    made = ast.literal_eval(run("-m", "tests.client.branch_model", "4", namespaces=namespaces))
    assert bool(made.pop("refused", 0)) != namespaces and len(made) == 9 and min(made.values()) > 2


def test_with_no_namespaces_stable_paths_says_why_it_cant_be_had():
    source = """
import isolate, tests.tools
try:
    isolate.isolated(tests.tools.Notes, stable_paths=True)()
except isolate.SpecError as error:
    print(error)
"""
    assert "no mount namespaces" in run("-c", source, namespaces=False)


def test_a_home_folder_that_cant_be_read_ends_nothing(tmp_path):
    source = f"""
import os, time, isolate
os.environ["HOME"] = {str(tmp_path)!r}
del os.environ["XDG_STATE_HOME"]
os.chmod(os.environ["HOME"], 0)
with isolate.Runtime() as runtime, runtime.open("python:tests.envs:Draws") as session:
    broker = runtime.broker_pid
    try:
        session.reset(1), session.step("segfault")
    except isolate.WorkerDied:
        time.sleep(0.5)
        print(session.reset(1).index, runtime.broker_pid == broker)
os.chmod(os.environ["HOME"], 0o700)
"""
    assert run("-c", source, namespaces=True) == "0 True\n"
