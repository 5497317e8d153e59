"""How random generators leave the host, so that a worker's seed still reaches them.

A pickle would copy each with its state. A class from a script would then draw the same numbers under every seed.
"""

from __future__ import annotations

import pkgutil
import random
import sys
from typing import Any

import numpy as np
from numpy.random import PCG64, PCG64DXSM, BitGenerator, Generator, Philox, RandomState

#: The generators that a worker seeds by name. `from random import randint` gives a method of one of them.
_GLOBAL = (("random", "_inst"), ("numpy.random.mtrand", "_rand"), ("torch", "default_generator"))
_WORDS = 624  # of a Mersenne Twister


def by_name(value: Any) -> Any:
    """Return a pickle's recipe for the other side's own global generator, if this is ours."""
    for module, name in _GLOBAL:
        if value is getattr(sys.modules.get(module), name, None):
            return pkgutil.resolve_name, (f"{module}:{name}",)
    return None


def made_again(value: Any) -> Any:
    """Return a pickle's recipe for a new `Random`, if this is one with no seed. Nothing tells that of numpy's."""
    return (random.Random, ()) if type(value) is random.Random and _has_a_full_key(value) else None


def bits_of(generator: Generator | RandomState) -> BitGenerator:
    return generator.bit_generator if isinstance(generator, Generator) else generator._bit_generator


def keeps_its_stream(bits: BitGenerator) -> bool:
    """Has it not been given a state, as far as that can be told after draws?"""
    return not (names := _stream_of(bits)) or _is_as_seeded(bits, names)


def _stream_of(bits: BitGenerator) -> tuple[str, ...]:
    """Name the part of its state that drawing leaves alone, if it has one."""
    return ("inc",) if isinstance(bits, PCG64 | PCG64DXSM) else ("key",) if isinstance(bits, Philox) else ()


def _is_as_seeded(bits: Any, names: tuple[str, ...]) -> bool:
    now, first = bits.state["state"], type(bits)(bits.seed_seq).state["state"]
    return all(np.array_equal(now.get(name), first.get(name)) for name in names)


def _has_a_full_key(generator: random.Random) -> bool:
    """A seed's few words are mixed into the state again and again, where the system gives 624 different ones.

    Until the first draw, the two rounds of that mixing can be undone.
    """
    *words, position = generator.getstate()[1]
    if position != _WORDS or words[0] != 1 << 31:
        return False

    def mixed(earlier: Any, factor: int) -> Any:
        return (earlier ^ earlier >> 30) * np.uint32(factor)

    start: Any = RandomState(19650218).get_state()
    second = np.array(words, np.uint32)
    first = (second[3:] + np.arange(3, _WORDS, dtype=np.uint32)) ^ mixed(second[2:-1], 1566083941)
    key = first[1:] - (start[1][4:] ^ mixed(first[:-1], 1664525))
    return len(set(key.tolist())) > _WORDS - 24
