"""The first example of each page runs as it is written, and every link leads somewhere."""

import re
import subprocess
import sys

import pytest

from bench.offline import offline
from tests.support import ROOT, needs_namespaces

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def run_example(page, folder, after="", command=lambda *words: words):
    source = re.search(r"```python\n(.*?)```", (text := (ROOT / page).read_text())[text.index(after) :], re.DOTALL)[1]
    (folder / "example.py").write_text(source)
    done = subprocess.run(command(sys.executable, "example.py"), cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    "page", ["api", "textarena", "gymnasium", "objects", "openenv", "audit", "snapshots", "trainers", "sandbox"]
)
def test_the_first_example_runs(page, tmp_path):
    run_example(f"docs/{page}.md", tmp_path)


def test_the_readmes_example_runs(tmp_path):
    run_example("README.md", tmp_path)


def test_the_example_for_stable_baselines_runs(tmp_path):
    run_example("docs/gymnasium.md", tmp_path, after="## Stable-Baselines3")


@needs_namespaces
def test_the_example_for_ray_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "local")  # or Ray would look for the cluster of another test
    run_example("docs/scaling.md", tmp_path, command=offline)


@needs_namespaces
@pytest.mark.parametrize(
    ("page", "written", "has"), [("runs", "run.jsonl", "game-2"), ("start", "run.html", "rm total.sh")]
)
def test_a_run_is_recorded_and_read_with_the_commands_shown(tmp_path, page, written, has):
    run_example(f"docs/{page}.md", tmp_path)
    for command in re.findall(r"^isolate .*", (ROOT / f"docs/{page}.md").read_text(), re.MULTILINE):
        subprocess.run([sys.executable, "-m", *command.split()], cwd=tmp_path, check=True)
    assert has in (tmp_path / written).read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], path


def test_the_search_on_a_repository_finds_its_three_changes():
    printed = subprocess.check_output([sys.executable, ROOT / "examples" / "code_search.py"], text=True).splitlines()
    assert len(printed) == 5 and printed[-1] == "score: 3 of 3" and not any("drop" in line for line in printed)
