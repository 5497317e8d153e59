import datetime  # noqa: F401 (a cure is evaluated as it is written)

import pytest

import isolate
from tests.support import command, evaluates, tiny


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "causes", "alone", "isolated", "detail"),
    [
        ("Seeded", set(), True, True, ""),
        ("Draws", {"seed-ignored", "global-random", "global-numpy"}, False, True, ""),
        ("GlobalRandom", {"global-random"}, False, True, ""),
        ("GlobalNumpy", {"global-numpy"}, False, True, ""),
        ("DrawingConstructor", {"constructor"}, False, True, ""),
        ("HashOrder", {"hash-order"}, False, True, ""),
        ("History", {"residue"}, False, True, ""),
        ("Buffer", {"reused-buffers"}, True, True, ""),
        ("Clock", {"unreachable"}, False, False, "reads the clock"),
        ("Day", {"unreachable"}, False, False, "reads the clock"),
        ("Weekday", {"unreachable"}, False, False, "reads the clock"),
        ("Year", {"unreachable"}, False, False, "reads the clock"),
        ("Entropy", {"other-generator"}, False, True, "made with no seed"),
        ("Uuid", {"unreachable"}, False, False, "takes OS entropy"),
        ("Addresses", {"unreachable"}, False, False, "addresses"),
        ("Hangs", {"hang"}, False, False, "deadline"),
    ],
)
def test_each_cause_is_told_from_the_others(runtime, name, causes, alone, isolated, detail):
    report = isolate.check(tiny(name), steps=5, timeout=3 if name == "Hangs" else 20, runtime=runtime)
    assert (report.causes, report.alone, report.isolated, bool(report)) == (causes, alone, isolated, isolated)
    assert all(detail in finding.detail for finding in report.findings) and not report.warnings
    if name not in ("Seeded", "Draws", "Buffer", "Hangs"):
        assert (report.findings[0].step, report.findings[0].field) == (0, "observation['extra']")


@pytest.mark.full
@pytest.mark.parametrize(
    ("target", "causes"),
    [
        ("textarena:SpellingBee-v0", {"global-numpy", "residue"}),
        ("textarena:WordChains-v0", {"hash-order", "residue"}),
        ("textarena:Taboo-v0-full", {"constructor", "residue"}),
        ("textarena:KuhnPoker-v0-raw", {"residue"}),
        ("gym:NetHackScore-v0", {"seed-ignored", "reused-buffers"}),
    ],
)
def test_real_environments_get_their_causes(runtime, target, causes):
    report = isolate.check(target, seeds=[0], steps=60, runtime=runtime)
    assert (report.causes, report.alone, report.isolated) == (causes, False, True)


def test_it_warns_of_a_pass_that_proves_little_and_advises_only_what_is_safe(runtime):
    reports = {
        name: isolate.check(tiny(name), steps=2, runtime=runtime)
        for name in ("Constant", "History", "DrawingConstructor")
    }
    assert "proves little" in reports["Constant"].warnings[0]
    assert [report.advice for report in reports.values()] == [
        ("prebuild", "reuse_worker", "renew"),
        ("prebuild",),
        ("renew",),
    ]
    assert [report.renewal for report in reports.values()] == ["safe", "unsafe", "safe"]


@pytest.mark.full
def test_it_says_what_renewal_did_and_not_what_it_didnt_advise(runtime):
    threaded = evaluates(setup="threading.Thread(target=time.sleep, args=(600,), daemon=True).start()")
    report = isolate.check(threaded, [0], actions=["go"], runtime=runtime)
    assert report.renewal == "impossible" and "renew" not in report.advice
    assert "Spec(renew=True) is safe" in command("check", "textarena:TicTacToe-v0", "--seeds", 0, "--steps", 4).stdout


@pytest.mark.full
def test_a_cure_is_one_that_works_for_every_seed(runtime):
    spec = evaluates("str(uuid.uuid4()) if random.random() > 0.5 else datetime.now().year")  # seeds 0 and 1
    (finding,) = isolate.check(spec, [0, 1], steps=0, runtime=runtime).findings
    assert finding.seed == 0 and "seed_entropy=True, clock=" in finding.cure


@pytest.mark.full
def test_a_file_that_only_a_second_episode_writes_is_noticed(runtime, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    spec = evaluates("next(count) > 1 and open('late.log', 'w').close()", "count = __import__('itertools').count()")
    assert "shared-files" in isolate.check(spec, [0], actions=["end"], runtime=runtime).causes


@pytest.mark.full
def test_there_is_no_verdict_if_no_step_could_be_played(runtime):
    with pytest.raises(isolate.ConfigError, match=r"AssertionError at the action 'left': .*invalid"):
        isolate.check("gym:CartPole-v1", seeds=[0], actions=["left"], runtime=runtime)


@pytest.mark.parametrize(
    ("show", "cure"),
    [
        ("str(uuid.uuid4())", "seed_entropy=True"),
        ("datetime.now().year", "clock=datetime.datetime(2020, 1, 1, 0, 0)"),
        ("str(uuid.uuid4()), datetime.now().year", "seed_entropy=True, clock=datetime.datetime(2020, 1, 1, 0, 0)"),
        ("time.perf_counter()", None),
    ],
)
def test_a_verdict_names_a_cure_only_if_that_was_seen_to_work(runtime, show, cure):
    report = isolate.check(evaluates(show), [0], actions=["go"], runtime=runtime)
    assert [finding.cure for finding in report.findings] == [cure] and not report
    if cure:
        assert isolate.check(eval(f"evaluates(show, {cure})"), [0], actions=["go"], runtime=runtime)


@pytest.mark.parametrize("write", ["open('level.out', 'w').close()", "os.system('touch level.out')"])
def test_a_file_in_the_working_directory_is_noticed(runtime, tmp_path, monkeypatch, write):
    monkeypatch.chdir(tmp_path)
    (finding,) = isolate.check(evaluates(write), [0], actions=["go"], runtime=runtime).findings
    assert (finding.cause, finding.cure) == ("shared-files", "private_cwd=True") and "level.out" in finding.detail


@pytest.mark.parametrize(("late", "repeats"), [("0", True), ("os.urandom(8)", False)])
def test_it_plays_through_an_end_and_a_second_episode(runtime, late, repeats):
    spec = evaluates(f"{late} if next(count) > 102 else 0", "count = __import__('itertools').count()")
    report = isolate.check(spec, [0], actions=["go"] * 99 + ["end"], runtime=runtime)
    assert (report.isolated, report.steps, report.episodes) == (repeats, 100, 2)
    assert isolate.check(spec, [0], steps=50, actions=["go"] * 99 + ["end"], runtime=runtime).episodes == 0
