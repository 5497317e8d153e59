"""The same programs, run on a plain object and on an isolated one. They agree, or the isolated one refuses clearly."""

import asyncio
import contextlib
import contextvars
import copy
import dataclasses
import functools
import gc
import multiprocessing
import operator
import os
import pickle
import sys
import threading
import weakref

import numpy as np
import pytest

import isolate
from tests.support import kill, module, script

CURRENT = contextvars.ContextVar("current", default="unset")


class Counter:
    """It can't be pickled."""

    alive = 0

    def __init__(self):
        self.count, self.lock = 0, threading.Lock()
        Counter.alive += 1

    def __del__(self):
        Counter.alive -= 1

    def __call__(self, by=1):
        self.count += by
        return self.count


@dataclasses.dataclass(order=True)
class Bag:
    items: list = dataclasses.field(default_factory=list)
    LIMIT = 9

    def __post_init__(self):
        self.counter, self.double = Counter(), lambda number: 2 * number

    def reset(self, seed=None):
        self.items.clear()

    @staticmethod
    def total(numbers):
        return sum(numbers)

    @classmethod
    def named(cls):
        return cls.__name__

    @property
    def last(self):
        return self.items[-1]

    @last.setter
    def last(self, item):
        self.items[-1] = item

    def __len__(self):
        return len(self.items)

    def __iter__(self):
        return iter(self.items)

    def __reversed__(self):
        return reversed(self.items)

    def __contains__(self, item):
        return item in self.items

    def __getitem__(self, at):
        return self.items[at]

    def __setitem__(self, at, item):
        self.items[at] = item

    def __delitem__(self, at):
        del self.items[at]

    def __add__(self, more):
        return [*self.items, more] if isinstance(more, int) else NotImplemented

    def __radd__(self, more):
        return [more, *self.items]

    def __iadd__(self, more):
        self.items.append(more)
        return self

    def __neg__(self):
        return [-item for item in self.items]

    def __index__(self):
        return self.items[0]

    def __format__(self, how):
        return how.join(map(str, self.items))

    def __call__(self, *args, **kwargs):
        return args, kwargs

    def drain(self):
        try:
            while self.items:
                self.items.extend((yield self.items.pop()) or ())
        finally:
            self.items.append("drained")

    @contextlib.contextmanager
    def holding(self, item):
        self.items.append(item)
        try:
            yield len(self.items)
        finally:
            self.items.pop()

    def fill(self, array):
        array[:] = self.items
        return "filled"

    def new_counter(self):
        return Counter()

    def counters(self):
        return Counter.alive

    def is_mine(self, counter):
        return counter is self.counter

    async def __aenter__(self):
        self.token, self.task = CURRENT.set("inside"), asyncio.current_task()
        return self

    async def __aexit__(self, *exc_info):
        CURRENT.reset(self.token)
        self.items.append(self.task is asyncio.current_task())

    async def __aiter__(self):
        for item in self.items:
            yield item

    async def current(self):
        return CURRENT.get()


def bag_of(*items):
    return Bag(list(items))


PROGRAMS = """
isinstance(bag, Bag), isinstance(bag, cls), cls.total([1, 2]), bag.total([3]), cls.named(), bag.named(), cls.LIMIT
len(bag), bool(bag), bool(cls()), list(bag), list(reversed(bag)), 2 in bag, bag[0], bag[1:], sorted(bag), max(bag)
bag[0] = 7; del bag[1]; bag.last = 8; bag.items
bag[9]
bag.missing
bag.extra = 1; seen = bag.extra, "extra" in vars(bag), "extra" in dir(bag); del bag.extra; seen, hasattr(bag, "extra")
del bag.missing; None
bag == bag, bag != bag, bag == 3
hash(bag)
bag < 3
bag + 4, 0 + bag, -bag, "abcd"[bag], f"{bag:+}", operator.iadd(bag, 5) is bag, bag.items
bag + "text"
bag * 2
bag(1, x=2), bag.double(4), bag.counter(), bag.counter(by=2), bag.counter.count, callable(bag.counter)
counter = bag.counter; counter.count = 5; bag.counter(), bag.is_mine(counter), bag.is_mine(bag.new_counter())
walk = iter(bag); first = next(walk); bag += 4; first, list(walk)
walk = bag.drain(); [next(walk), bag.items.copy(), walk.send([7]), walk.close(), bag.items]
walk = bag.drain(); next(walk); walk.throw(KeyError("stop"))
stack = contextlib.ExitStack(); [stack.enter_context(bag.holding(0)), len(bag), stack.close(), len(bag)]
twin = copy.copy(cls()); weakref.ref(twin)() is twin, dataclasses.is_dataclass(bag), dataclasses.asdict(bag)
asyncio.run(awaiting(bag))
rows = np.zeros((2, 3)); bag.fill(rows[0]), bag.fill(array=rows[1, ::-1]), rows.tolist()
"""


async def awaiting(bag):
    async with bag as same:
        inside = same is bag, await bag.current(), [item async for item in bag]
    return inside, await bag.current(), bag.items


def outcome(program, cls, bag):
    *statements, last = program.split("; ")
    names = {**globals(), "cls": cls, "bag": bag, "operator": operator, "weakref": weakref, "copy": copy, "np": np}
    try:
        exec("\n".join(statements), names)
        return eval(last, names)
    except Exception as error:
        assert not isinstance(error, NameError | SyntaxError), error
        return type(error)


@pytest.mark.parametrize("program", PROGRAMS.strip().splitlines())
def test_a_program_gives_what_it_gives_on_the_plain_object(runtime, program):
    cls = isolate.isolated(Bag, runtime=runtime)
    assert outcome(program, cls, cls([1, 2, 3])) == outcome(program, Bag, Bag([1, 2, 3]))


@dataclasses.dataclass(order=True)
class Pair:
    items: list = dataclasses.field(default_factory=list)


def test_objects_of_different_sessions_are_compared_by_value(runtime):
    cls = isolate.isolated(Pair, runtime=runtime)
    assert cls([1]) == cls([1]) != cls() and cls([1]) < cls([2]) and Pair([1]) == cls([1]) == Pair([1])


def test_what_cant_work_is_refused_with_its_reason(runtime):
    bag, other = (isolate.isolated(bag_of, runtime=runtime)(1, 2) for _ in "12")
    assert isinstance(bag, Bag) and list(bag) == [1, 2]
    with pytest.raises(TypeError, match="another process"):
        pickle.dumps(bag)
    with pytest.raises(isolate.EncodeError, match="another session"):
        bag.is_mine(other.counter)
    bag.items.append(3)
    bag.items += [4]
    assert list(bag) == [1, 2, 3, 4]


def test_a_reference_survives_a_recovery_is_released_and_ends_with_its_episode(runtime):
    bag = isolate.isolated(Bag, runtime=runtime, replayable=True)([1, 2, 3])
    counter, walk = bag.new_counter(), iter(bag)
    assert (counter(), next(walk), bag.counters()) == (1, 1, 2)
    kill(isolate.session_of(bag).pid)
    assert (counter(), next(walk)) == (2, 2)
    del counter
    gc.collect()
    assert bag.counters() == 1
    bag.reset(seed=1)
    with pytest.raises(ReferenceError, match="reset"):
        next(walk)


def use_in_another_process(cls):
    sys.exit(list(cls([4, 2])) != [4, 2] or isolate.session_of(cls()).pid == os.getpid())


@pytest.mark.full
def test_the_class_goes_to_a_spawned_process(runtime):
    cls = isolate.isolated(Bag, runtime=runtime)
    (child := multiprocessing.get_context("spawn").Process(target=use_in_another_process, args=(cls,))).start()
    child.join(120)
    assert child.exitcode == 0


@pytest.mark.full
def test_so_does_a_class_of_the_script_itself(tmp_path):
    (tmp_path / "train.py").write_text(
        "import multiprocessing, isolate\n"
        "class Tools:\n    def seven(self): return 7\n"
        "def roll_out(cls): print(cls().seven())\n"
        "if __name__ == '__main__':\n"
        "    multiprocessing.get_context('spawn').Process(target=roll_out, args=[isolate.isolated(Tools)]).start()\n"
    )
    assert os.popen(f"{sys.executable} {tmp_path / 'train.py'}").read() == "7\n"


class Lease:
    def __init__(self, ledger, closing="pass"):
        self.note, self.closing = functools.partial(os.write, os.open(ledger, os.O_WRONLY | os.O_APPEND)), closing
        self.note(b"+")

    def reset(self, seed=None):
        pass

    def close(self):
        exec(self.closing)
        self.note(b"-")


@pytest.mark.parametrize("renew", [False, True])
def test_each_instance_that_a_reset_replaces_is_closed_once(runtime, tmp_path, renew):
    (ledger := tmp_path / "ledger").touch()
    lease = isolate.isolated(Lease, runtime=runtime, renew=renew)(str(ledger))
    lease.reset(seed=1), lease.close(), lease.reset(seed=2), lease.reset(seed=3), lease.close()
    isolate.session_of(lease).close()
    assert ledger.read_text() == "+-" * 4


@pytest.mark.parametrize(
    ("closing", "close_timeout", "said"),
    [
        ("1 / 0", 5, "ZeroDivisionError"),
        ("os.system('sleep 9')", 0.2, "close_timeout"),
        ("os.system('sleep .4')", 9, ""),
    ],
)
def test_a_close_that_raises_or_is_cut_short_is_reported(tmp_path, caplog, closing, close_timeout, said):
    (ledger := tmp_path / "ledger").touch()
    with isolate.Runtime() as runtime:
        lease = isolate.isolated(Lease, runtime=runtime, close_timeout=close_timeout)(str(ledger), closing)
        caplog.clear(), lease.reset(seed=1), lease.reset(seed=2)
    assert said in caplog.text and bool(said) == bool(caplog.text) == ("-" not in ledger.read_text())


def test_annotations_that_name_nothing_are_left_alone(runtime, tmp_path, monkeypatch):
    lazily = "" if sys.version_info >= (3, 14) else "'"
    source = f"class Env:\n    def reset(self, seed=None, level: {lazily}Level{lazily} = 3): return level\n"
    module(tmp_path, monkeypatch, source)
    monkeypatch.delitem(sys.modules, "written", raising=False)
    assert isolate.isolated(__import__("written").Env, runtime=runtime)().reset(seed=1) == 3


@pytest.mark.parametrize("made", ["isolate.isolated(Repl, step_timeout=None)()", "await isolate.aio.isolated(Repl)()"])
def test_a_cancelled_call_doesnt_keep_the_program_from_exiting(tmp_path, made):
    source = f"""
        import asyncio, sys, isolate
        from tests.envs import Repl
        async def main():
            tools = {made}
            await asyncio.wait([asyncio.ensure_future(tools.later(sys.argv[1]))], timeout=0.5)
        asyncio.run(main())
    """
    with script(source, tmp_path) as program:
        assert program.wait(30) == 0
