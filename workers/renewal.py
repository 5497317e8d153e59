"""What a worker needs to give each episode a new environment: a snapshot to copy, and modules to put back."""

from __future__ import annotations

import abc
import enum
import io
import pickle
import random
import re
import sys
import types
from collections.abc import Iterable, Mapping
from typing import Any

import numpy.random

from . import heap

#: A container of this many items is a table, such as a word list. Copies share it, and only its length is checked.
TABLE = 512

_CONTAINERS = (dict, list, set)
_PYTHONS_OWN = ("__builtins__", "__all__", "__path__", "__annotations__")
_CONSTANT = (type, types.ModuleType, re.Pattern, enum.Enum, str, bytes)
_GLOBAL_GENERATORS = (vars(random)["_inst"], vars(numpy.random.mtrand)["_rand"])


class ModuleState:
    """The globals, class attributes and default arguments of some modules, and what those hold."""

    def __init__(self, modules: Mapping[str, bool]) -> None:
        """`modules` says of each whether its names may be assigned to. If not, only what they hold is compared."""
        self._names = modules
        self.owned: dict[int, Any] = {}
        self._owners: list[Any] = []
        self._live: list[Any] = []  # each owner's items, as they change
        self._tables: list[Any] = []
        for name, assigned in modules.items():
            names = vars(sys.modules[name])
            self.owned[id(names)] = names
            self._note_items(names, names, compared=assigned)
        self._saved = [items.copy() for items in self._live]
        self._lengths = list(map(len, self._tables))

    def restore(self) -> bool:
        """Put back whatever has changed. Return False if that can't be done."""
        try:
            if self._live != self._saved:  # one loop in C, and mostly of identities
                for owner, live, saved in zip(self._owners, self._live, self._saved, strict=True):
                    if live != saved:
                        _put_back(owner, saved)
        except ValueError:  # an array has been replaced, and arrays don't compare
            return False
        return list(map(len, self._tables)) == self._lengths

    def _note(self, value: Any) -> None:
        if id(value) in self.owned:
            return
        self.owned[id(value)] = value
        parts: Iterable[Any] = ()
        if isinstance(value, _CONTAINERS) and len(value) >= TABLE:
            self._tables.append(value)
        elif isinstance(value, _CONTAINERS):
            self._note_items(value, value, compared=True)
        elif isinstance(value, type) and self._is_ours(value):
            if not issubclass(value, enum.Enum):  # which refuses to be changed
                self._note_items(value, vars(value), compared=self._names[value.__module__])
        elif isinstance(value, tuple):
            parts = value
        elif isinstance(value, staticmethod | classmethod):
            parts = [value.__func__]
        elif isinstance(value, types.FunctionType):
            parts = [value.__defaults__, value.__kwdefaults__] if self._is_ours(value) else ()
        elif self._is_ours(type(value)) and not isinstance(value, enum.Enum):
            parts = [getattr(value, "__dict__", None)]
        for part in parts:
            self._note(part)

    def _note_items(self, owner: Any, items: Any, *, compared: bool) -> None:
        if compared:
            self._owners.append(owner)
            self._live.append(items)
        for key, item in enumerate(items) if isinstance(items, list | set) else items.items():
            if key not in _PYTHONS_OWN:
                self._note(item)

    def _is_ours(self, value: Any) -> bool:
        return isinstance(value, type | types.FunctionType) and value.__module__ in self._names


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


class Snapshot:
    """A pickle of a new environment, less what its copies can share."""

    def __init__(self, env: Any, modules: ModuleState) -> None:
        self._modules = modules
        self._shared: list[Any] = []
        self._sets: list[Any] = []  # a copy of one might be walked in another order, so they are shared and checked
        self._tables: list[Any] = []
        share = self._share

        class Pickler(pickle.Pickler):
            def persistent_id(self, value: Any) -> int | None:
                return share(value)

            def reducer_override(self, value: Any) -> Any:
                if hasattr(type(value), "__getattr__") and not _reduces_itself(type(value)):
                    return _blank, (type(value),), vars(value), None, None, _fill  # or it would forward `__setstate__`
                return NotImplemented

        Pickler(buffer := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(env)
        self._data = buffer.getvalue()
        self._saved = [each.copy() for each in self._sets], list(map(len, self._tables))
        self._unpickler = type("Unpickler", (pickle.Unpickler,), {"persistent_load": self._shared.__getitem__})

    @classmethod
    def of(cls, env: Any, modules: ModuleState) -> Snapshot | None:
        """Return None if it can't be copied."""
        try:
            snapshot = cls(env, modules)
            snapshot.copy()
        except Exception:
            return None
        return snapshot

    def gather_words(self) -> None:
        """Put each word list's strings side by side. Drawing a word writes its count, and so copies its page."""
        heap.fill_holes()
        for table in self._tables:
            if type(table) is list and set(map(type, table)) == {str}:
                heap.keep(table.copy())
                table[:] = pickle.loads(pickle.dumps(table))

    def copy(self) -> Any:
        """Return a new environment, or None if an episode has changed something that copies share."""
        if (self._sets, list(map(len, self._tables))) != self._saved:
            return None
        return self._unpickler(io.BytesIO(self._data)).load()

    def _share(self, value: Any) -> int | None:
        if isinstance(value, types.FunctionType):
            if value.__closure__ and id(value) not in self._modules.owned:
                raise TypeError("a closure would go on reaching into the first instance")
        elif isinstance(value, _CONSTANT) or any(value is each for each in _GLOBAL_GENERATORS):
            pass
        elif not (hasattr(value, "__dict__") or isinstance(value, (*_CONTAINERS, frozenset, tuple))):
            return None
        elif id(value) not in self._modules.owned and not isinstance(value, frozenset):
            if isinstance(value, (*_CONTAINERS, tuple)) and len(value) >= TABLE:
                self._tables.append(value)
            elif isinstance(value, set):
                self._sets.append(value)
            else:
                return None
        self._shared.append(value)
        return len(self._shared) - 1


def _reduces_itself(kind: type) -> bool:
    hooks = {"__reduce__", "__reduce_ex__", "__getstate__", "__slots__"}
    return any(hooks & vars(base).keys() for base in kind.__mro__[:-1] if base is not abc.ABC)


def _blank(kind: type) -> Any:
    return object.__new__(kind)


def _fill(instance: Any, state: dict[str, Any]) -> None:
    instance.__dict__.update(state)
