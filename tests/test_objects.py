"""`isolated`: any class, with a process for each instance."""

import asyncio
import copy
import functools
import gc
import inspect
import json
import random
import time

import pytest

import isolate
from tests.envs import Repl
from tests.support import ended, kill, script, wait_until


class Picky(Exception):
    def __init__(self, *, code):
        super().__init__(f"code {code}")
        self.code = code


class Shelf:
    """It has no reset."""

    def __init__(self):
        self.items = [random.random()]

    def __len__(self):
        return len(self.items)

    @property
    def top(self):
        return self.items[-1]

    @staticmethod
    def double(number: int) -> int:
        return 2 * number

    def close(self):
        self.items.append("closed")

    def complain(self):
        raise Picky(code=7)


class Deck:
    def __init__(self):
        self.cards, self.left = [1, 2], None

    def __iter__(self):
        yield from self.cards[1:]

    def __getitem__(self, at):
        return self.cards[at]

    def __str__(self):
        return f"cards {self.cards}"

    def __enter__(self):
        return self

    def __exit__(self, kind, error, trace):
        self.left = repr(error)
        return True

    def add(self, card):
        self.cards.append(card)
        return self


class Countdown:
    left = 3

    def __iter__(self):
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        self.left -= 1
        return self.left


class Lazy:
    level = 1

    def reset(self, seed=None):
        return self.level

    @functools.cached_property
    def secret(self):
        return random.random()

    @property
    def now(self):
        return time.time()

    def __getattr__(self, name):
        return random.random() if name == "luck" else object.__getattribute__(self, name)

    def roll(self):
        return random.random()


@pytest.mark.parametrize("option", [{"checkpoint": 1}, {"replayable": True}])
def test_what_reading_a_property_did_is_recovered_and_is_no_step(tmp_path, option):
    with isolate.Runtime(tmp_path, record=True) as runtime:
        lazy, draw = isolate.isolated(Lazy, runtime=runtime, **option)(), random.Random(1).random
        lazy.level = 5
        assert lazy.now and lazy.reset(seed=1) == 5 and lazy.secret == (secret := draw())
        assert lazy.now and lazy.luck == draw()
        kill(isolate.session_of(lazy).pid)
        assert (lazy.roll(), lazy.secret) == (draw(), secret)
    (episode,) = isolate.read_run(tmp_path)
    assert (episode.steps, episode.outcome, len(list(episode.transcript()))) == (1, "unfinished", 2)


def test_an_object_with_no_reset_keeps_what_its_first_read_did(runtime):
    lazy = isolate.isolated(Lazy, runtime=runtime)()
    secret = lazy.secret
    assert lazy.roll() != secret == lazy.secret


@pytest.mark.parametrize(("then", "code"), [("0", 0), ("1 / 0", 1), ("__import__('sys').exit(3)", 3)])
def test_a_fork_of_the_environments_own_never_answers(runtime, then, code):
    repl = isolate.isolated(Repl, runtime=runtime, replayable=True)()
    waited = "os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])"
    assert repl.run(f"x = {waited} if (pid := os.fork()) else {then}") == str(code)
    kill(isolate.session_of(repl).pid)
    assert [repl.run(f"x = {number}") for number in range(3)] == ["0", "1", "2"]


def public(cls):
    return {name: getattr(cls, name) for name in dir(cls) if not name.startswith("_")}


def test_it_is_a_class_with_the_originals_methods_and_no_other_public_name():
    Isolated = isolate.isolated(Repl)
    assert public(Isolated).keys() == public(Repl).keys() and inspect.signature(Isolated) == inspect.signature(Repl)
    for describe in (inspect.signature, inspect.getdoc, inspect.iscoroutinefunction, inspect.get_annotations):
        assert list(map(describe, public(Isolated).values())) == list(map(describe, public(Repl).values()))
    for wrong, said in (({"step_timout": 1}, "step_timout"), ({"checkpoint": -1}, "checkpoint")):
        with pytest.raises(isolate.SpecError, match=said):
            isolate.isolated(Repl, **wrong)


def test_an_instance_is_seeded_forked_recovered_and_closed_when_dropped(client):
    tools = isolate.isolated(Repl, runtime=client, replayable=True)("hello", x=5)
    assert tools.run("x += 1") == "6" and tools.reset(seed=1) == "hello" and tools.secret == random.Random(1).random()
    tools.greeting = "changed"
    twin = copy.deepcopy(tools)
    kill(isolate.session_of(tools).pid)
    assert [twin.run("x += 2"), tools.run("pass"), twin.greeting, tools.greeting] == ["7", "5", "changed", "changed"]
    assert not hasattr(tools, "nothing") and tools.reset(seed=1) == "changed"
    pid = isolate.session_of(tools).pid
    del tools
    gc.collect()
    wait_until(lambda: ended(pid))


def test_a_constructor_gets_exactly_its_arguments(runtime):
    class Given:
        def __init__(self, first, /, *rest, **names):
            self.given = first, rest, names

    many = tuple(range(12))
    assert isolate.isolated(Given, runtime=runtime)("north", *many, x=1).given == ("north", many, {"x": 1})


def test_a_class_with_no_reset_works_and_its_instances_differ(client):
    Isolated = isolate.isolated(Shelf, runtime=client)
    one, other = Isolated(), Isolated()
    assert one.top != other.top and one.double(4) == 8 and copy.deepcopy(one).top == one.top
    one.close()
    assert (len(one), one.top) == (2, "closed")


def test_chains_loops_blocks_and_copies_do_what_they_do_on_the_class_itself(runtime):
    def use(wrap):
        with wrap(Deck)() as deck:
            deck.add(3).add(4)
            raise KeyError("done")
        copy.copy(deck).left = "the copy's"
        countdown = wrap(Countdown)()
        return list(deck), str(deck), deck.left, next(iter(countdown)), list(countdown), countdown.left

    assert use(functools.partial(isolate.isolated, runtime=runtime)) == use(lambda cls: cls)


def test_printing_an_object_or_leaving_its_block_hides_nothing(runtime):
    deck = isolate.isolated(Deck, runtime=runtime)()
    assert str(deck) == "cards [1, 2]" and "episode None" in repr(deck)
    with deck:
        raise Picky(code=7)  # which its own pickle can't build again
    assert "Picky: code 7" in deck.left
    with pytest.raises(isolate.WorkerDied), deck:
        kill(isolate.session_of(deck).pid), deck.add(3)
    assert str(deck) == repr(deck)


def test_what_a_method_raises_has_its_own_type_and_text(client):
    tools = isolate.isolated(Repl, runtime=client)()
    for code, kind in (
        ("{}['key']", KeyError),
        ("open('/none')", FileNotFoundError),
        ("raise KeyboardInterrupt", KeyboardInterrupt),
        ("import json; json.loads('{')", json.JSONDecodeError),
        ("1 +", SyntaxError),
    ):
        with pytest.raises(kind) as ours:
            tools.run(code)
        with pytest.raises(kind) as theirs:
            Repl().run(code)
        assert str(ours.value) == str(theirs.value) and not isinstance(ours.value, isolate.IsolateError)
    with pytest.raises(Picky, match=r"^code 7$") as raised:
        isolate.isolated(Shelf, runtime=client)().complain()
    assert raised.value.code == 7 and type(raised.value) is Picky and "in complain" in str(raised.value.__cause__)
    with pytest.raises(ValueError, match=r"^local$"):
        tools.run("class Unknown(ValueError): pass\nraise Unknown('local')")
    with pytest.raises(isolate.WorkerDied, match="code 3"):
        tools.run("raise SystemExit(3)")


def test_async_methods_run_side_by_side_and_survive_a_fork(runtime, tmp_path):
    async def main():
        one = isolate.isolated(Repl, runtime=runtime, checkpoint=1)()
        one.reset(seed=1)
        for name in "ab":
            (folder := tmp_path / name).mkdir()
            drawn = await asyncio.gather(one.later(str(folder)), copy.deepcopy(one).later(str(folder)))
            assert drawn[0] == drawn[1]

    asyncio.run(main())


@pytest.mark.parametrize("kind", ["hang", "segfault", "sys.exit"])
def test_a_repl_comes_back_with_its_variables_as_they_were(runtime, kind):
    repl = isolate.isolated(Repl, runtime=runtime, checkpoint=1, step_timeout=3 if kind == "hang" else 60)()
    before = repl.run("x = time.time_ns()")
    with pytest.raises(isolate.IsolateError):
        repl.run(f"x = 0; fault({kind!r})")
    assert repl.run("pass") == before


def test_a_script_may_decorate_its_own_class_and_catch_its_own_exception():
    source = """
        import isolate
        class Refused(Exception): pass
        @isolate.isolated
        class Door:
            def open(self): raise Refused("locked")
        try:
            Door().open()
        except Refused as error:
            print(error)
    """
    with script(source) as host:
        assert host.stdout.read() == "locked\n"


def test_after_a_reset_that_couldnt_build_it_an_object_refuses_calls(runtime, tmp_path):
    class Fussy:
        def __init__(self):
            assert not (tmp_path / "refuse").exists()

        def reset(self, seed):
            self.count = 100

        @functools.cached_property
        def solved(self):
            return False

    fussy = isolate.isolated(Fussy, runtime=runtime)()
    fussy.reset(1)
    assert fussy.solved is False
    (tmp_path / "refuse").touch()
    with pytest.raises(isolate.SpecError):
        fussy.reset(2)
    (tmp_path / "refuse").unlink()
    with pytest.raises(isolate.EpisodeOver):
        fussy.count = 1
    assert fussy.reset(2) is None and fussy.count == 100
