import pytest

import isolate
from tests.support import tiny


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
        ("Entropy", {"unreachable"}, False, False, "takes OS entropy"),
        ("Addresses", {"unreachable"}, False, False, "addresses"),
        ("Hangs", {"hang"}, False, False, "deadline"),
    ],
)
def test_each_cause_is_told_from_the_others(runtime, name, causes, alone, isolated, detail):
    report = isolate.check(tiny(name), steps=5, timeout=3, runtime=runtime)
    assert (report.causes, report.alone, report.isolated, bool(report)) == (causes, alone, isolated, isolated)
    assert all(detail in finding.detail for finding in report.findings) and not report.warnings
    if name not in ("Seeded", "Draws", "Buffer", "Hangs"):
        assert (report.findings[0].step, report.findings[0].field) == (0, "observation['extra']")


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
    report = isolate.check(target, seeds=[0], runtime=runtime)
    assert (report.causes, report.alone, report.isolated) == (causes, False, True)


def test_it_warns_of_a_pass_that_proves_little_and_advises_only_what_is_safe(runtime):
    reports = {
        name: isolate.check(tiny(name), steps=2, runtime=runtime)
        for name in ("Constant", "History", "DrawingConstructor")
    }
    assert "proves little" in reports["Constant"].warnings[0]
    assert [report.advice for report in reports.values()] == [("prebuild", "reuse_worker"), ("prebuild",), ()]


def test_there_is_no_verdict_if_no_step_could_be_played(runtime):
    with pytest.raises(isolate.ConfigError, match=r"AssertionError at the action 'left': .*invalid"):
        isolate.check("gym:CartPole-v1", seeds=[0], actions=["left"], runtime=runtime)
