"""Installed copies, other interpreters and other packages' plug-ins."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

import isolate
from tests.support import ROOT, play, tiny


def run(*words, **options):
    environ = {name: text for name, text in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, env=environ, timeout=400, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def new_python(folder, *packages):
    venv.create(folder, symlinks=True)
    if packages:
        run(sys.executable, "-m", "pip", "--python", folder / "bin" / "python", "install", "--no-compile", *packages)
    return folder / "bin" / "python"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_the_main_job_outside_the_checkout(tmp_path, source):
    (copy := tmp_path / "copy").mkdir()
    for name in ("isolate", "workers", "pyproject.toml", "README.md", "LICENSE"):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, copy / name)
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path, copy)
        (package,) = tmp_path.glob("isolate_rl-*.whl")
    else:
        for words in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "copy"],
        ):
            run("git", *words, cwd=copy)
        package = f"git+file://{copy}"
    python = new_python(tmp_path / "venv", "--no-deps", package)
    shutil.rmtree(copy)
    # The dependencies are borrowed from this virtualenv, after the new one's own packages.
    (site,) = (tmp_path / "venv").glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert run(python, "-c", "import isolate; print(isolate.__file__)", cwd=tmp_path).startswith(str(site))
    assert (site / "isolate" / "py.typed").exists() and not (site / "workers").exists()
    output = run(
        python.with_name("isolate"), "run", "textarena:SpellingBee-v0", "--sessions", 8, "--seed", 123, cwd=tmp_path
    )
    assert "All 8 sessions agree" in output
    (site / "isolate-0.9.0.dist-info").mkdir()
    clash = subprocess.run([python.with_name("isolate"), "--help"], env={}, capture_output=True, text=True)
    assert clash.returncode == 2 and "PyPI's `isolate` is another project" in clash.stderr


def test_an_environment_runs_from_another_virtualenv_with_the_newest_gymnasium(runtime, tmp_path):
    with pytest.raises(isolate.SpecError, match="pip install msgspec numpy xxhash"):
        runtime.open(isolate.Spec("gym:CartPole-v1", python=new_python(tmp_path / "bare")))
    with pytest.raises(isolate.SpecError, match="can't be started"):
        runtime.open(isolate.Spec("gym:CartPole-v1", python=tmp_path / "none"))
    python = new_python(tmp_path / "other", "msgspec", "numpy", "xxhash", "gymnasium")
    with (
        runtime.open(isolate.Spec("gym:FrozenLake-v1", python=python)) as there,
        runtime.open("gym:FrozenLake-v1") as here,
    ):
        theirs, ours = ([step[:4] for step in play(each, 1, [1, 2, 1])] for each in (there, here))
        assert theirs == ours  # all but `info`, whose probabilities the releases round differently
    with runtime.open(tiny("Echo", python=python)) as session:
        session.reset()
        assert session.step("eval:sys.prefix").observation == str(tmp_path / "other")
        with pytest.raises(isolate.EnvError, match="No module named 'zmq'"):
            session.step("eval:__import__('zmq')")


def test_a_package_adds_a_family_and_a_seed_channel_by_entry_point(runtime, tmp_path, monkeypatch):
    (tmp_path / "dice.py").write_text("import random\nclass Die:\n    rng = random.Random()\n")
    (tmp_path / "dice_plugin.py").write_text(
        "from isolate.plugins import Adapter, SeedChannel\n"
        "class DiceAdapter(Adapter):\n"
        "    load = classmethod(lambda cls, name: getattr(__import__('dice'), name))\n"
        "    def reset(self, seed, episode_id, kwargs): return self.env.rng.random(), 0.0, False, False, {}\n"
        "class DiceChannel(SeedChannel):\n"
        "    def applies(self, env): return hasattr(env, 'rng')\n"
        "    def seed(self, env, seed): env.rng.seed(seed)\n"
    )
    (metadata := tmp_path / "dice_plugin-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: dice-plugin\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(
        "[isolate.adapters]\ndice = dice_plugin:DiceAdapter\n[isolate.seed_channels]\ndice = dice_plugin:DiceChannel\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with runtime.open("dice:Die") as session:
        assert session.reset(1234).observation == 0.9664535356921388


@pytest.mark.parametrize(
    ("name", "said"),
    [("group_rollouts", "8 rollouts"), ("tree_search", "rewards"), ("surviving_repl", "StepTimeout, and still x = ")],
)
def test_an_example_runs(name, said):
    assert said in run(sys.executable, ROOT / "examples" / f"{name}.py")
