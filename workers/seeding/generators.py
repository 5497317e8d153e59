"""Seeds every generator that an environment may draw from."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import platform
import random
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy.random

from isolate._journal import earlier
from isolate._system.posix import libc

from ..interpreter.modules import replace_everywhere
from . import entropy

_seed_python = random.seed  # as it is before `entropy` has wrapped it
_C_STATE = ctypes.create_string_buffer(128)  # of the size that C's own has, so the streams are the usual ones
_C_SPARE = ctypes.create_string_buffer(128)
_HAS_TWO_IN_C = platform.libc_ver()[0] != "glibc"  # where `rand` is `random` by another name
_ZERO_IN_C = 0x9E3779B9  # C takes the seed 0 for 1

rules = earlier.rules(1)
_seed = 0  # for torch, which may be imported at any time, and for a simulator that may be launched at any


def adopt(version: int) -> None:
    """Follow these rules from here on. Nothing of the environment has been imported yet."""
    global rules
    rules = earlier.rules(version)
    if rules.seeds_other_generators:
        libc.initstate(1, _C_STATE, ctypes.c_size_t(len(_C_STATE)))
        entropy.take_over_generators()
    if rules.pins_real_tools:
        entropy.take_over_temporary_names()


def seed_all(seed: int | None, phase: entropy.Phase) -> None:
    seed = entropy.real_seed() if seed is None else seed
    seed_each(seed, seed, seed, phase)


def seed_each(python_seed: int, numpy_seed: int, other_seed: int, phase: entropy.Phase) -> None:
    global _seed
    _seed_python(python_seed)
    numpy.random.seed(numpy_seed % 2**32)
    if rules.seeds_other_generators:
        _seed = other_seed
        libc.srandom(in_c := other_seed % 2**32 or _ZERO_IN_C)
        if _HAS_TWO_IN_C:
            libc.srand(in_c)
        if "torch" in sys.modules:
            seed_torch()
        entropy.follow(other_seed, phase)


def current() -> int:
    return _seed


def seed_torch() -> None:
    if rules.seeds_other_generators and (generator := _torch_generator()) is not None:
        generator.manual_seed(_seed)


def states() -> tuple[Any, ...]:
    """Return the generators' states, in a form that compares."""
    state: Any = numpy.random.get_state()
    of_torch = (generator := _torch_generator()) and generator.get_state().numpy().tobytes()
    others = (_C_STATE.raw, of_torch, entropy.states()) if rules.seeds_other_generators else ()
    return random.getstate(), (state[1].tobytes(), *state[2:]), *others


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Around an external function. A client draws random numbers for its retries, and a replay wouldn't."""
    with contextlib.ExitStack() as stack:
        if threading.active_count() > 1:  # going back would undo the other threads' draws too
            _divert_outside_draws()
        else:
            stack.callback(random.setstate, random.getstate())
            stack.callback(numpy.random.set_state, numpy.random.get_state())
            if (of_torch := _torch_generator()) is not None:
                stack.callback(of_torch.set_state, of_torch.get_state())
            if rules.seeds_other_generators:
                entropy.put_back_later(stack)
                stack.callback(libc.setstate, _C_STATE)
                libc.initstate(1, _C_SPARE, ctypes.c_size_t(len(_C_SPARE)))
        stack.callback(entropy.outside.reset, entropy.outside.set(True))
        yield


@functools.cache
def _divert_outside_draws() -> None:
    """From now on, what an external function draws from `random` or `numpy.random` comes from a spare generator."""

    def diverted(module: Any, name: str, spare: object) -> Callable[..., Any]:
        usual, other = getattr(module, name), getattr(spare, name)

        def draw(*args: Any, **kwargs: Any) -> Any:
            return (other if entropy.outside.get() else usual)(*args, **kwargs)

        draw.__module__, draw.__name__, draw.__qualname__ = module.__name__, name, name  # for pickle
        return draw

    stand_ins, seed = {}, entropy.real_seed() % 2**32
    for module, spare in ((random, random.Random(seed)), (numpy.random, numpy.random.RandomState(seed))):
        for name in filter(functools.partial(hasattr, spare), module.__all__):
            stand_ins[getattr(module, name)] = diverted(module, name, spare)
    replace_everywhere(stand_ins)


def _torch_generator() -> Any:
    return getattr(sys.modules.get("torch"), "default_generator", None)
