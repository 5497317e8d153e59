"""Makes copies of a new environment, in a fraction of the time of its constructor or of a pickle."""

from __future__ import annotations

import enum
import random
import re
import types
from numbers import Number
from typing import Any

from .module_state import CONTAINERS, TABLE, ModuleState, is_word_list

_CONSTANT = (type(None), Number, str, bytes, range, type, types.ModuleType, re.Pattern, enum.Enum)


class Blueprint:
    """A new environment, taken apart into its dicts, lists and objects. Copies share whatever else it holds."""

    def __init__(self, env: Any, modules: ModuleState) -> None:
        """Raises `TypeError` if it holds something that can neither be copied nor shared."""
        self._modules = modules
        self._places: dict[int, int] = {}  # in `_parts`, by id
        self._parts: list[Any] = []  # a shallow copy of each dict and list, and of each object's attributes
        self._objects: list[tuple[int, type]] = []
        self._links: list[tuple[int, Any, int]] = []  # which part holds which other, under what key
        self._take_apart(env)
        self.copy()  # an object of a built-in class refuses only here

    def copy(self) -> Any:
        parts = [part.copy() for part in self._parts]
        values = parts.copy()
        for place, kind in self._objects:
            values[place] = object.__new__(kind)
            values[place].__dict__ = parts[place]
        for holder, key, held in self._links:
            parts[holder][key] = values[held]
        return values[0]

    def _take_apart(self, value: Any) -> int:
        if id(value) in self._places:
            return self._places[id(value)]
        self._places[id(value)] = place = len(self._parts)
        if self._modules.defines(type(value)):
            self._objects.append((place, type(value)))
            value = vars(value)
        if not (type(value) is list or (type(value) is dict and all(map(self._is_constant, value)))):
            raise TypeError(f"a {type(value).__name__} can't be copied")
        self._parts.append(value.copy())
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(item, set) or is_word_list(item) or (isinstance(item, CONTAINERS) and len(item) >= TABLE):
                self._modules.note(item)
            elif not self._is_constant(item):
                self._links.append((place, key, self._take_apart(item)))
        return place

    def _is_constant(self, value: Any) -> bool:
        if isinstance(value, tuple | frozenset):
            return all(map(self._is_constant, value))
        if isinstance(value, types.BuiltinFunctionType):  # a method would go on reaching into the first instance
            return getattr(random, value.__name__, None) is value
        return isinstance(value, _CONSTANT) or id(value) in self._modules.owned
