"""Finds a `reset` that moves on from where the last one stopped, as one that walks through a list of tasks does."""

from __future__ import annotations

import dis
import inspect
import itertools
from collections.abc import Iterator
from typing import Any

_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL", "LOAD_DEREF")
_STORES = ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF")

Line = list[dis.Instruction]


def advanced_by_reset(cls: type) -> str | None:
    """Return the name of what `reset` counts up, draws from or takes an item of, before it has set that itself."""
    methods = {name: inspect.unwrap(each) for name, each in inspect.getmembers(cls, inspect.isfunction)}
    everywhere = [name for method in methods.values() for line in _lines(method) for name in _names(line, _LOADS)]
    assigned: set[str] = set()
    for line in _lines_run(methods, "reset", set()):
        loaded, stored = _names(line, _LOADS), _names(line, _STORES)
        counts = any(each.opname == "BINARY_OP" and each.argrepr[0] in "+-" for each in line)
        keeps = any(each.opname.startswith(("STORE_", "RETURN_")) for each in line)
        found = [name for name in stored if counts and name in loaded and everywhere.count(name) > 1]
        for name, following in itertools.pairwise(loaded):
            if name == "next" and following not in ("iter", "reversed") and not _makes_a_generator(line):
                found.append(following)
            elif following in ("pop", "popleft") and keeps and not _has_text(line):
                found.append(name)
        if name := next((name for name in found if name not in assigned), ""):
            return name
        # A list that is filled again once it has run out is walked through all the same.
        assigned.update(name for name in stored if not _is_tested(methods["reset"], name))
    return None


def _lines_run(methods: dict[str, Any], name: str, seen: set[str]) -> Iterator[Line]:
    seen.add(name)
    for line in _lines(methods[name]):
        for called in _names(line, _LOADS):
            if called in methods and called not in seen:
                yield from _lines_run(methods, called, seen)
        yield line


def _lines(function: Any) -> Iterator[Line]:
    instructions = dis.get_instructions(function) if hasattr(function, "__code__") else ()
    for _, line in itertools.groupby(instructions, lambda each: each.positions and each.positions.lineno):
        yield list(line)


def _names(line: Line, kinds: tuple[str, ...]) -> list[str]:
    return [each.argval for each in line if each.opname in kinds]


def _is_tested(function: Any, name: str) -> bool:
    tests = (line for line in _lines(function) if any("JUMP" in each.opname for each in line))
    return any(name in _names(line, _LOADS) for line in tests)


def _makes_a_generator(line: Line) -> bool:
    return any(each.opname == "MAKE_FUNCTION" for each in line)


def _has_text(line: Line) -> bool:
    """A `pop` with a text is a dict's."""
    return any(each.opname == "LOAD_CONST" and isinstance(each.argval, str) for each in line)
