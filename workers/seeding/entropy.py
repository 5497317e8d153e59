"""Makes what would come from the operating system's entropy follow the seed.

A generator that is made with no seed gets one from the episode's. Each is labelled by the module that made it and
its turn there, so that no other module's generators can shift it. One that is older than the episode, as one made
at import is, is seeded again under its label.
"""

from __future__ import annotations

import contextlib
import contextvars
import gc
import os
import random
import sys
import tempfile
import weakref
from collections.abc import Iterator
from typing import Any, Literal

import numpy.random
from numpy.random import BitGenerator, RandomState, SeedSequence
from xxhash import xxh3_64_intdigest

from isolate._values.pickles import bits_of, keeps_its_stream

from ..interpreter.modules import replace_everywhere

Phase = Literal["import", "build", "reset"]
OfNumpy = RandomState | BitGenerator | SeedSequence

_OURS = 0x15_01A7E  # the top bits of the entropy that we hand out. Below them come a label and the seed proper
_PLUMBING = frozenset({__name__, "random", "secrets", "os"})

_GLOBAL: random.Random = vars(random)["_inst"]
_urandom = os.urandom
_seed_random, _set_state = random.Random.seed, random.Random.setstate

_seed, _phase = 0, "import"
_turns: dict[str, int] = {}  # by module
_python: weakref.WeakKeyDictionary[random.Random, int] = weakref.WeakKeyDictionary()  # each one's label
_frozen: list[OfNumpy] = []  # numpy's can't be held weakly, so they are looked for, and these can't be found
_any_numpy = False  # is there one to look for?
_forking_ourselves = False
_child_seed = 0

#: Set inside a function of the spec's `external`, which a replay leaves out, and so mustn't move any stream.
outside = contextvars.ContextVar("outside", default=False)
#: The folder in which temporary names follow the seed, with a slash at its end. Nobody else makes files there.
own_folder: str | None = None


def real_seed() -> int:
    return int.from_bytes(_urandom(8))


def take_over_generators() -> None:
    def seed(self: random.Random, a: Any = None, version: int = 2) -> None:
        chosen = _issue() if a is None else a
        if _can_follow(self):
            if a is None:
                _python[self] = _label_in(chosen)
            else:
                _python.pop(self, None)
        _seed_random(self, chosen, version)

    def setstate(self: random.Random, state: Any) -> None:
        if _can_follow(self):
            _python.pop(self, None)
        _set_state(self, state)

    def randbits(bits: int) -> int:
        global _any_numpy
        if sys._getframe(1).f_globals.get("__name__") == "numpy.random._pickle":
            return 0  # a copy, whose state is about to be set
        _any_numpy = True
        return _issue()

    class TrulyRandom(random.Random):
        def seed(self, a: Any = None, version: int = 2) -> None:
            _seed_random(self, a, version)

    vars(tempfile).update(_Random=TrulyRandom, _name_sequence=None)  # for folders that sessions share
    random.Random.seed, random.Random.setstate = seed, setstate  # type: ignore[method-assign]
    vars(random)["seed"] = _GLOBAL.seed
    vars(numpy.random.bit_generator)["randbits"] = randbits
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)


def take_over_urandom() -> None:
    """For `seed_entropy`. `uuid4`, `secrets` and `SystemRandom` all draw on this."""

    def urandom(size: int, flags: int = 0, /) -> bytes:
        return _urandom(size) if outside.get() else draw(size)

    replace_everywhere(dict.fromkeys(filter(None, (_urandom, getattr(os, "getrandom", None))), urandom))


def take_over_temporary_names() -> None:
    """In the session's own folder, `tempfile` draws names that follow the seed."""
    anywhere = vars(tempfile)["_get_candidate_names"]

    def candidates() -> Iterator[str]:
        folder = sys._getframe(1).f_locals.get("dir")
        if own_folder and folder is not None and f"{os.path.abspath(os.fsdecode(folder))}/".startswith(own_folder):
            return iter(lambda: f"{_issue('tempfile') % 2**32:08x}", None)
        return anywhere()  # type: ignore[no-any-return]

    vars(tempfile)["_get_candidate_names"] = candidates


def draw(size: int, module: str | None = None) -> bytes:
    stream = random.Random.__new__(random.Random)
    _seed_random(stream, _issue(module))
    return stream.randbytes(size)


def follow(seed: int, phase: Phase) -> None:
    global _seed, _phase
    ending, _seed, _phase = _phase, seed, phase
    _turns.clear()
    if _python:
        for generator, label in list(_python.items()):
            _seed_random(generator, _again(label))
    if _any_numpy or _frozen:
        ours = list(filter(is_ours, {*_frozen, *_numpy_generators()}))  # the environment may have seeded one since
        for seeds in (each for each in ours if isinstance(each, SeedSequence)):
            old: Any = seeds.state
            label = _label_in(old["entropy"])
            if old["spawn_key"]:  # the parent is about to number its children anew, so a child needs its own label
                label = _label_for(f"{ending}/{label}/{old['spawn_key']}")
            SeedSequence.__init__(seeds, _again(label), pool_size=old["pool_size"])
        for bits in (each for each in ours if isinstance(each, BitGenerator)):
            type(bits).__init__(bits, bits.seed_seq)  # type: ignore[arg-type]
        for legacy in (each for each in ours if isinstance(each, RandomState)):
            legacy.set_state(bits_of(legacy).state)  # type: ignore[arg-type]  # it keeps every second normal draw


def before_freeze() -> None:
    _frozen.extend(_numpy_generators())


def states() -> tuple[Any, ...]:
    """Return something that changes with each draw from a generator of ours, and each new one."""
    found = (*_frozen, *_numpy_generators())
    of_numpy = sorted(repr(each.get_state(False) if isinstance(each, RandomState) else each.state) for each in found)
    return sorted(_turns.items()), sorted(hash(generator.getstate()[1]) for generator in _python), of_numpy


def put_back_later(stack: contextlib.ExitStack) -> None:
    """Have each generator that was made with no seed go back to its present state when the stack is closed."""
    for generator in _python:
        stack.callback(_set_state, generator, generator.getstate())
    for each in (*_frozen, *_numpy_generators()):
        if isinstance(each, BitGenerator):
            stack.callback(setattr, each, "state", each.state)


def is_ours(generator: random.Random | OfNumpy) -> bool:
    """Was it made with no seed, and never given one?"""
    if isinstance(generator, random.Random):
        return _can_follow(generator) and generator in _python
    if isinstance(generator, SeedSequence):
        return type(generator.entropy) is int and generator.entropy >> 96 == _OURS
    bits = bits_of(generator) if isinstance(generator, RandomState) else generator
    return isinstance(bits.seed_seq, SeedSequence) and is_ours(bits.seed_seq) and keeps_its_stream(bits)


@contextlib.contextmanager
def forking_ourselves() -> Iterator[None]:
    """A fork of ours goes on with the same streams. One of the environment's gets streams of its own."""
    global _forking_ourselves
    _forking_ourselves = True
    try:
        yield
    finally:
        _forking_ourselves = False


def _can_follow(generator: random.Random) -> bool:
    """The global one is seeded by name, and a subclass with no hash can't be remembered."""
    return generator is not _GLOBAL and generator.__hash__ is not None


def _numpy_generators() -> list[OfNumpy]:
    global _any_numpy
    kinds = {RandomState, SeedSequence, *BitGenerator.__subclasses__()}
    found = [each for each in gc.get_objects() if type(each) in kinds and is_ours(each)] if _any_numpy else []
    _any_numpy = bool(found)
    return found


def _issue(module: str | None = None) -> int:
    if outside.get():
        return real_seed()
    if module is None:
        frame: Any = sys._getframe(1)
        while frame.f_back is not None and frame.f_globals.get("__name__") in _PLUMBING:
            frame = frame.f_back
        module = str(frame.f_globals.get("__name__"))
    _turns[module] = turn = _turns.get(module, 0) + 1
    label = f"{_phase}/{module}/{turn}"
    return _entropy(_label_for(label), f"{_seed}/{label}")


def _again(label: int) -> int:
    return _entropy(label, f"{_seed}/{_phase}/{label}")


def _label_for(text: str) -> int:
    return xxh3_64_intdigest(text.encode()) >> 32


def _entropy(label: int, source: str) -> int:
    return _OURS << 96 | label << 64 | xxh3_64_intdigest(source.encode())


def _label_in(entropy: int) -> int:
    return entropy >> 64 & 0xFFFFFFFF


def _before_fork() -> None:
    global _child_seed
    if not _forking_ourselves:
        _child_seed = _issue()


def _in_child() -> None:
    global _seed
    if not _forking_ourselves:
        _seed = _child_seed
        _seed_random(_GLOBAL, _seed)  # CPython has just seeded it from the operating system
