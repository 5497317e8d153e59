"""The page of `isolate view`, in Chromium."""

import asyncio
import json
import shutil

import pytest
from msgspec.structs import replace

import isolate
from isolate._runs import page
from isolate._runs.page import page_of
from tests.support import command, play, tiny
from tests.tools import Notes

MARKUP = "</script><img src=x onerror='document.title=1'><!-- {{ 7 * 7 }}"


@pytest.fixture(scope="module")
def browser():
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    flags = "headless no-sandbox no-proxy-server disable-background-networking disable-component-update"
    for flag in (*flags.split(), "host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost", "window-size=1300,1000"):
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:
        yield browser
        assert browser.get_log("browser") == []


@pytest.fixture(scope="module")
def run(tmp_path_factory, private_state_home):
    async def roll_out():
        async with isolate.aio.Rollouts(Notes, runtime=runtime, checkpoint=1, sandbox=False) as rollouts:
            for step, name in enumerate([MARKUP, "alike"]):
                for key in "ab":
                    await rollouts.start(key, seed=1, step=step, name=name)
                    await rollouts.call(key, "add", {"text": name})
                if not step:
                    await rollouts.fork("a", "c")
                    await rollouts.call("c", "add", {"text": "pear"})
                    await rollouts.call("b", "fail", {"how": "segfault"})
                for key in "abc"[: 3 - step]:
                    await rollouts.finish(key)

    with isolate.Runtime(folder := tmp_path_factory.mktemp("run"), record=True) as runtime:
        asyncio.run(roll_out())
    return folder


def opened(browser, folder, out, *words):
    assert (done := command("view", folder, "--out", out, *words)).returncode == 0, done.stderr
    browser.get(out.as_uri())


def found(browser, selector):
    return browser.find_elements("css selector", selector)


def texts(browser, selector):
    return [each.get_attribute("textContent") for each in found(browser, selector)]


def click(browser, text):
    next(each for each in found(browser, "button") if each.text.startswith(text)).click()


def test_groups_are_sorted_and_shown_side_by_side_and_what_was_written_stays_text(browser, run, tmp_path):
    opened(browser, run, tmp_path / "run.html", "--x", "step", "--group", "name")
    assert texts(browser, "#groups td:first-child") == [MARKUP, "alike"]
    click(browser, "spread")
    assert texts(browser, "#groups tbody tr:first-child td") == ["alike", "2", "0", "0", "0", "Show 2"]
    click(browser, "Show 3")
    keys = {each.episode_id: each.tags["key"] for each in isolate.read_run(run)}
    assert [keys[name] for name in texts(browser, "#turns thead code")] == ["a", "c", "b"]
    assert ["↳" in line for line in texts(browser, "#tree li")] == [False, True, False]
    assert texts(browser, ".differs .action") == ["get_reward()", "add(text=pear)", "fail(how=segfault)"]
    assert texts(browser, ".same .action") == [f"add(text={MARKUP})"] * 3
    assert not found(browser, "img") and browser.title == f"{run.name} · isolate"


def test_a_search_leads_to_its_turn_and_a_crash_has_its_command(browser, run, tmp_path):
    opened(browser, run, tmp_path / "run.html")
    found(browser, "#search")[0].send_keys("PEAR")
    (result,) = found(browser, "#found button")
    result.click()
    assert texts(browser, ".sought .action") == ["add(text=pear)"]
    assert (
        texts(browser, "#crashes code")
        == [crash.command for each in isolate.read_run(run) for crash in each.crashes]
        != []
    )


def test_each_seat_has_its_curves(browser, self_play, tmp_path):
    opened(browser, self_play, tmp_path / "run.html", "--x", "group")
    assert texts(browser, "[data-name='player 1'] title")[:4] == [
        "player 1, 0: 0 in 2 episodes",
        "player 1, 1: -1 in 2 episodes",
        "player 1, 0: 2.5 in 2 episodes",
        "player 1, 1: 2 in 2 episodes",
    ]


def test_a_page_of_100_000_episodes_counts_them_all_and_stays_small(browser, self_play, tmp_path):
    games = list(isolate.read_run(self_play))
    episodes = [replace(games[n % 4], tags={"step": n // 100, "group": n // 8}) for n in range(100_000)]
    (page := tmp_path / "run.html").write_text(page_of("large", episodes, "step", ["group"], None))
    browser.get(page.as_uri())
    points = "[...document.querySelector('.line').querySelectorAll('title')].map(each => each.textContent)"
    assert sum(int(each.split()[-2]) for each in browser.execute_script(f"return {points}")) == 100_000
    assert page.stat().st_size < 20e6 and "of 100,000 transcripts" in texts(browser, "#held")[0]


def data_of(episodes):
    return json.loads(page.page_of("run", episodes, None, (), None).partition('json">')[2].partition("</script>")[0])


def test_a_branch_follows_the_namesake_that_it_left(tmp_path):
    with isolate.Runtime(tmp_path, record=True) as runtime, runtime.open(tiny("Echo")) as session:
        play(session, 1, ["first"], episode_id="root"), play(session, 1, ["second"], episode_id="root")
        session.fork()[0].close()
    (group,) = data_of(sorted(isolate.read_run(tmp_path), key=lambda each: each.started))["transcripts"].values()
    assert [(each["turns"][1][1], each["depth"]) for each in group["rollouts"]] == [
        ("first", 0),
        ("second", 0),
        ("second", 1),
    ]


def test_a_table_that_cant_hold_every_group_has_some_from_the_end_of_the_run(tmp_path, monkeypatch):
    with isolate.Runtime(tmp_path, record=True) as runtime, runtime.open(tiny("Echo", renew=True)) as session:
        for seed in range(100):
            session.reset(seed)
    monkeypatch.setattr(page, "_GROUP_BYTES", 1500)
    data = data_of(list(isolate.read_run(tmp_path)))
    seeds = [row[1][1] for row in data["groups"]]
    assert len(seeds) < 50 and max(seeds) > 75 and set(map(int, data["transcripts"])) == set(seeds)
