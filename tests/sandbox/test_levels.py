"""The bounds of a sandbox for an ordinary user: with namespaces, with Landlock alone, and with neither."""

import os
import subprocess
import sys

import pytest

from tests.support import ROOT, as_ordinary_user, needs_namespaces, without_landlock


@needs_namespaces
@pytest.mark.parametrize("level", ["namespaces", "landlock", "neither"])
def test_the_bounds_hold_for_an_ordinary_user(level, short_tmp):
    words = [sys.executable, "-m", "pytest", "-q", "--tier=all", "--numprocesses=0", "-p", "no:cacheprovider"]
    words += [f"--basetemp={short_tmp}/tests", "tests/sandbox/test_bounds.py"]
    words += ["tests/sandbox/test_views.py"] * (level == "namespaces")
    words = as_ordinary_user(*words, namespaces=level == "namespaces")
    words = without_landlock(*words) if level == "neither" else words
    done = subprocess.run(
        words, cwd=ROOT, env=os.environ | {"ISOLATE_TEST_LEVEL": level}, capture_output=True, text=True
    )
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout[-8000:] + done.stderr[-2000:]
