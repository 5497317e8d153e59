"""Every generator follows the seed."""

import ctypes
import random
import textwrap

import numpy as np
import pytest

import isolate
from tests.support import evaluates, kill, module, observed, play, script, tiny

UNSEEDED = """
    KINDS = [random.Random, np.random.RandomState, np.random.default_rng]
    make = lambda: [kind() for kind in KINDS for _ in range(2)]
    PARENT, SEEDS = np.random.default_rng(), np.random.SeedSequence()
    (PAIRS := np.random.RandomState()).randn()  # which draws two, and keeps one for later
    AT_IMPORT = [*make(), *PARENT.spawn(2)]
    class Env(Base):
        on_the_class = make()
        def __init__(self):
            self.constructed = [*make(), *PARENT.spawn(1)]
        def observe(self, action=None):
            spawned = [*PARENT.spawn(1), np.random.default_rng(SEEDS.spawn(1)[0])]
            every = (*AT_IMPORT, *self.on_the_class, *self.constructed, *make(), *spawned)
            return [PAIRS.randn(), *(each.random() for each in every)]
"""


def assert_follows_the_seed(session):
    """Two seeds differ in every draw, and one repeats: in another episode, after a recovery and in a fork."""
    one, other = np.array(observed(session, 0)), np.array(observed(session, 1))
    assert len({*one.flat, *other.flat}) == 2 * one.size
    observed(session, 0, steps=1)
    with session.fork()[0] as fork:
        kill(session.pid)
        assert [each.step("go").observation for each in (session, fork)] == [one[2].tolist()] * 2
    return one


def test_generators_made_with_no_seed(runtime, tmp_path, monkeypatch):
    target = module(tmp_path, monkeypatch, UNSEEDED)
    with runtime.open(isolate.Spec(target, replayable=True)) as session:
        first = assert_follows_the_seed(session)
    for option in ("reuse_worker", "prebuild", "renew"):
        with runtime.open(isolate.Spec(target, **{option: True})) as session:
            assert [np.array_equal(observed(session, seed), first) for seed in (1, 0, 0)] == [False, True, True]
    with runtime.open(isolate.Spec(target, environ={"ANOTHER": "interpreter"})) as session:
        assert np.array_equal(observed(session, 0), first)


def sent_by_value(source):
    """Return a class `Env` that has no module to be imported from, as one in a script or a notebook."""
    exec(f"from tests.envs import *\n{textwrap.dedent(source)}", names := {"__name__": "__main__"})
    return names["Env"]


def test_a_class_from_a_script_follows_the_seed_whatever_its_host_draws(runtime):
    source = """
        from random import random as uniform, gauss
        from numpy.random import normal
        GLOBALS = random.Random(), random.Random()
        class Env(Base):
            on_the_class = random.Random()
            def __init__(self, given):
                self.given = given
            def observe(self, action=None):
                own = [each.random() for each in (*GLOBALS, self.on_the_class)]
                return [uniform(), gauss(), normal(), self.given(), *own]
    """
    runs = []
    for _ in range(2):
        random.random(), np.random.rand()
        with runtime.open(isolate.Spec(sent_by_value(source), {"given": np.random.rand}, replayable=True)) as session:
            runs.append(assert_follows_the_seed(session))
    assert np.array_equal(*runs)


def test_a_generator_that_a_script_seeds_keeps_that_seed_and_a_second_seed_is_refused(runtime):
    source = """
        OWN = [random.Random(seed) for seed in (0, 2**200 + 5, "text", 0.5, 3)]
        OWN += np.random.RandomState(7), np.random.Generator(np.random.MT19937(7).jumped())
        OWN += np.random.default_rng(2**127 + 7), np.random.default_rng()
        OWN[4].random()
        OWN[-1].bit_generator.state = OWN[-2].bit_generator.state
        class Env(Base):
            observe = lambda self, action=None: [each.getrandbits(9) for each in OWN[:5]] + [
                each.random() for each in OWN[5:]]
    """
    with runtime.open(env := sent_by_value(source)) as session:
        assert session.reset(1).observation == session.reset(1).observation == env().observe()
        with pytest.raises(isolate.SeedError, match=r"`OWN\[0\]`"):
            session.reset(2)


def test_a_scripts_class_is_left_as_it_is_on_each_side_when_an_instance_crosses(runtime):
    source = """
        import functools
        from random import random as uniform
        PLAYED = []
        @functools.cache
        def factorial(number):
            return number * factorial(number - 1) if number else 1
        class Card:
            made = 0
            def __init__(self):
                Card.made += 1
                self.facts = Card.made, uniform(), factorial(len(PLAYED) + 2)
            def play(self):
                PLAYED.append(len(PLAYED))
        class Env(Base):
            card = Card
            def observe(self, action=None):
                action and action.play()
                return Card()
    """
    env, draw = sent_by_value(source), random.Random(1).random
    action, expected = env.card(), [(2, draw(), 2), (3, draw(), 6), (4, draw(), 24)]
    for _ in range(2):
        with runtime.open(env) as session:
            assert [step[1].facts for step in play(session, 1, [action] * 2)] == expected
    assert env.card.made == 1


def test_cs_generators(client):
    libc = ctypes.CDLL(None)
    libc.srand(5)
    expected = [libc.rand(), libc.random()]  # at once, as a library's thread may draw too
    with client.open(evaluates("[ctypes.CDLL(None).rand(), ctypes.CDLL(None).random()]", replayable=True)) as session:
        assert_follows_the_seed(session)
        assert session.reset(5).observation == expected


def test_a_generator_that_the_environment_seeds_keeps_that_seed(runtime):
    setup = """if True:
        philox = lambda *seed: np.random.Generator(np.random.Philox(*seed))
        own = [random.Random(7), np.random.RandomState(7), np.random.default_rng(7), philox(7)]
        later = [random.Random(), np.random.RandomState(), np.random.default_rng(), philox()]
        later[0].seed(7), later[1].seed(7)
        later[2].bit_generator.state, later[3].bit_generator.state = (each.bit_generator.state for each in own[2:])
        own += later + __import__('copy').deepcopy(own)
    """
    expected = [random.Random(7).random(), np.random.RandomState(7).random(), np.random.default_rng(7).random()]
    expected.append(np.random.Generator(np.random.Philox(7)).random())
    with runtime.open(evaluates("[each.random() for each in own]", setup)) as session:
        assert session.reset(1).observation == expected * 3


def test_a_seed_that_cannot_reach_a_generator_in_use_is_refused_and_no_other_is(runtime):
    with runtime.open(evaluates("self.rng.random()", "self.rng = random.Random(3407)")) as session:
        session.reset(1), session.reset(1)
        with pytest.raises(isolate.SeedError, match=r"`rng`.*reuse_worker=True"):
            session.reset(2)
    running_on = evaluates("self.rng.random()", "self.rng = random.Random(3407)", reuse_worker=True)
    for spec in (running_on, evaluates("random.random()", "self.rng = random.Random(3407)"), tiny("Seeded")):
        with runtime.open(spec) as session:
            assert len({repr(session.reset(seed).observation) for seed in (1, 2, 3)}) == 3


def test_sessions_with_no_seed_differ_from_construction_on_and_a_set_doesnt_keep_that(client):
    with client.open(tiny("DrawingConstructor")) as one, client.open(tiny("DrawingConstructor")) as other:
        assert one.get("level") != other.get("level")
        for session in (one, other):
            session.set("note", "kept")
            assert session.reset(1).observation["extra"] == random.Random(1).random()
            assert session.get("note") == "kept"


def test_temporary_names_stay_random_in_a_shared_folder_and_an_environments_own_forks_differ(runtime):
    setup = """def in_a_child():
        reader, writer = os.pipe()
        if not (pid := os.fork()):
            os.write(writer, repr((random.Random().random(), random.random())).encode()), os._exit(0)
        return os.waitpid(pid, 0) and os.read(reader, 99)"""
    with runtime.open(
        evaluates("os.path.basename(tempfile.mktemp(dir='/tmp')), in_a_child(), in_a_child()", setup)
    ) as session:
        one, again = (session.reset(1).observation for _ in range(2))
    assert one[0] != again[0] and one[1:] == again[1:] and one[1] != one[2]


@pytest.mark.full
@pytest.mark.parametrize("when", ["early", "late"])
def test_torchs_generator(runtime, tmp_path, monkeypatch, when):
    source = f"""
        {"import torch" if when == "early" else ""}
        class Env(Base):
            def observe(self, action=None):
                return __import__("torch").rand(2).tolist()
    """
    with runtime.open(isolate.Spec(module(tmp_path, monkeypatch, source), replayable=True)) as session:
        first = assert_follows_the_seed(session)[0].tolist()
    with script("import torch; torch.manual_seed(0); print(torch.rand(2).tolist())") as plain:
        assert plain.stdout.read() == f"{first}\n"


def test_isolate_itself_imports_no_torch(runtime):
    with runtime.open(evaluates("'torch' in sys.modules")) as session:
        assert play(session, 1, [])[0][1] is False
