"""Gives a library's game a new start in the old process: its modules are put back, and its first instance is copied."""

from __future__ import annotations

import enum
import pickle
import random
import re
import sys
import types
from collections.abc import Iterable, Mapping
from numbers import Number
from typing import Any

from ..interpreter import heap

#: A container of this many items is a table, such as a word list. Copies share it, and only its length is checked.
TABLE = 512

CONTAINERS = (dict, list, set)
_PYTHONS_OWN = ("__builtins__", "__all__", "__path__", "__annotations__")
_WORD_LIST = 64  # from this many strings on, comparing a list is quicker than copying it

_CONSTANT = (type(None), Number, str, bytes, range, type, types.ModuleType, re.Pattern, enum.Enum)


# The state that a game keeps in its modules, and how that is put back for the next episode.


class ModuleState:
    """The globals, class attributes and default arguments of some modules, and what those hold."""

    def __init__(self, modules: Mapping[str, bool]) -> None:
        """`modules` says of each whether its names may be assigned to. If not, only what they hold is compared."""
        self._names = modules
        self.owned: dict[int, Any] = {}
        self._owners: list[Any] = []
        self._live: list[Any] = []  # each owner's items, as they change
        self._saved: list[Any] = []
        self._tables: list[Any] = []
        self._lengths: list[int] = []
        for name, assigned in modules.items():
            names = vars(sys.modules[name])
            self.owned[id(names)] = names
            self._note_items(names, names, compared=assigned)

    def restore(self) -> bool:
        """Put back whatever has changed. Return False if that can't be done."""
        try:
            if self._live != self._saved:  # one loop in C, and mostly of identities
                for owner, live, saved in zip(self._owners, self._live, self._saved, strict=True):
                    if live != saved:
                        if isinstance(saved, set) and saved:  # a refilled set might be walked in another order
                            return False
                        _put_back(owner, saved)
        except ValueError:  # an array has been replaced, and arrays don't compare
            return False
        return list(map(len, self._tables)) == self._lengths

    def gather_words(self) -> None:
        """Put each word list's strings side by side. Drawing a word writes its count, and so copies its page."""
        heap.fill_holes()
        for table in filter(is_word_list, self._tables):
            heap.keep(table.copy())
            table[:] = pickle.loads(pickle.dumps(table))

    def note(self, value: object) -> None:
        """Have `restore` look after this value, and what it holds."""
        if id(value) in self.owned:
            return
        self.owned[id(value)] = value
        parts: Iterable[Any] = ()
        if isinstance(value, CONTAINERS) and len(value) >= TABLE:
            self._tables.append(value)
            self._lengths.append(len(value))
        elif isinstance(value, CONTAINERS):
            self._note_items(value, value, compared=True)
        elif isinstance(value, type) and self.defines(value):
            if not issubclass(value, enum.Enum):  # which refuses to be changed
                self._note_items(value, vars(value), compared=self._names[value.__module__])
        elif isinstance(value, tuple):
            parts = value
        elif isinstance(value, staticmethod | classmethod):
            parts = [value.__func__]
        elif isinstance(value, types.FunctionType):
            parts = [value.__defaults__, value.__kwdefaults__] if self.defines(value) else ()
        elif self.defines(type(value)) and not isinstance(value, enum.Enum):
            parts = [getattr(value, "__dict__", None)]
        for part in parts:
            self.note(part)

    def defines(self, value: object) -> bool:
        return isinstance(value, type | types.FunctionType) and value.__module__ in self._names

    def _note_items(self, owner: object, items: Any, *, compared: bool) -> None:
        if compared:
            self._owners.append(owner)
            self._live.append(items)
            self._saved.append(items.copy())
        for key, item in enumerate(items) if isinstance(items, list | set) else items.items():
            if key not in _PYTHONS_OWN:
                self.note(item)


def _put_back(owner: Any, saved: Any) -> None:
    if isinstance(owner, type):
        for name in vars(owner).keys() - saved.keys():
            delattr(owner, name)
        for name, value in saved.items():
            if vars(owner).get(name, saved) is not value:
                setattr(owner, name, value)
    elif isinstance(owner, list):
        owner[:] = saved
    else:
        owner.clear()
        owner.update(saved)


def is_word_list(value: object) -> bool:
    return type(value) is list and len(value) >= _WORD_LIST and set(map(type, value)) == {str}


# Makes copies of a new environment, in a fraction of the time of its constructor or of a pickle.


class Blueprint:
    """A new environment, taken apart into its dicts, lists and objects. Copies share whatever else it holds."""

    def __init__(self, env: object, modules: ModuleState) -> None:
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

    def _take_apart(self, value: object) -> int:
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

    def _is_constant(self, value: object) -> bool:
        if isinstance(value, tuple | frozenset):
            return all(map(self._is_constant, value))
        if isinstance(value, types.BuiltinFunctionType):  # a method would go on reaching into the first instance
            return getattr(random, value.__name__, None) is value
        return isinstance(value, _CONSTANT) or id(value) in self._modules.owned
