"""Gets, sets and calls what a dotted path leads to: in the environment, a service (`@`) or a reference (`#`)."""

from __future__ import annotations

import contextlib
import inspect
import types
import weakref
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, MappingView, Sequence
from typing import Any

from msgspec import Raw
from msgspec.structs import replace

from isolate._journal import earlier
from isolate._protocol.failures import describe
from isolate._protocol.messages import SPECIAL_METHODS, Filled, Get, Instance, Invoke, Reference, Set
from isolate._values import pickles, results, writes
from isolate._values.codec import CantCopy, Codec
from isolate._values.writes import PLAIN
from isolate.errors import NotAllowed
from isolate.plugins import Adapter

from ..interpreter import notices
from . import inspection

_MOST_READ = 32
_LIVE = (Iterator, AsyncIterator, MappingView, types.MappingProxyType, memoryview)  # a copy of these would go stale


class Attributes:
    def __init__(self, adapter: Adapter, codec: Codec, target: str, suggest: Callable[[], Any]) -> None:
        self.codec = codec
        #: Has a caller set or called anything that could put an earlier state back?
        self.mutated_by_caller = False
        #: Or anything that could reach what copies of the environment share?
        self.reached_deep = False
        #: In a rollout that has been resumed: the answers that its model has seen.
        self.recalled: list[bytes] = []
        self._adapter = adapter
        self._target = target
        self._suggest = suggest
        self._held: dict[int, Any] = {}
        self._numbers: dict[int, int] = {}  # by the id of what is held
        self._count = 0
        self._read: dict[tuple[str, int], Any] = {}  # by its path, and the number of calls then

    def get(self, call: Get) -> Raw:
        try:
            if call.read_at is not None:
                return self.codec.encode(self._fate_of(call.path, call.read_at))
            if call.probe:
                return self._probe(call, hold=False)
            value = self._resolve(call.path, passive=True)
        except _Computed:
            return self.codec.encode(Instance.COMPUTED)
        is_query = call.path in ("@suggest", "@recalled") or (
            call.path[0] == "@" and call.path[1:] in self._adapter.queries
        )
        return self.codec.encode(value() if is_query else value, call.path)

    def set(self, call: Set, value: Any, *, again: bool = False) -> Raw:
        parent, _, name = call.path.rpartition(".")
        if call.edit is not None:
            self.mutated_by_caller = self.reached_deep = True
            original = self._resolve(call.path)
            writes.apply(original, value, encode=self.codec.encode if again else None, private=self.codec.local)
            self._note_read(call, original)
            return self.codec.encode(None)
        self.mutated_by_caller |= parent != "state"  # a game's `state` goes with its episode
        self.reached_deep |= parent not in ("", "state")
        owner: Any = self._resolve(parent) if parent else self._adapter.env
        if parent and isinstance(owner, Mapping | list) and not parent.removeprefix("#").isdecimal():
            container: Any = owner
            container[_key(owner, name)] = self._local(value)
        elif call.delete:
            delattr(owner, name)
        elif parent:
            setattr(owner, name, self._local(value))
        else:
            self._adapter.set_attribute(name, self._local(value))
        return self.codec.encode(None)

    def make_again(self, setting: Set | Invoke) -> None:
        """Make on a new environment what the caller has made on an earlier one."""
        if isinstance(setting, Invoke):
            self.invoke(replace(setting, compare=False), self.codec.decode(setting.arguments))
            return
        try:
            if parent := (setting.path if setting.delete or setting.edit else setting.path.rpartition(".")[0]):
                self._resolve(parent)
        except AttributeError:
            return  # only a reset makes that part, so what was assigned there went with its episode
        try:
            self.set(setting, self.codec.decode(setting.value), again=True)
        except LookupError:
            pass  # only a reset makes that item
        except Exception as error:  # the change worked in an episode, so it needs something that a reset makes
            notices.pending().advice.append(
                f"The assignment to `{setting.path}` went with its episode. Made again, it raises {describe(error)}"
            )
        self.mutated_by_caller = False

    def invoke(self, call: Invoke, arguments: Any, resolved: bool = False) -> Raw:
        path, adapter = call.path, self._adapter
        if path[0] != "@":  # an adapter's services are safe
            self.mutated_by_caller = self.reached_deep = True
        if call.read:
            return self._probe(call, hold=True)
        args, kwargs = arguments
        if call.references and not resolved and not (PLAIN.issuperset(map(type, args)) and not kwargs):
            return self._invoke_with_objects(call, args, kwargs)
        before = inspection.state_of(adapter.env) if call.compare else None
        result = adapter.call(adapter.attribute(path) if path.isidentifier() else self._resolve(path), args, kwargs)
        if call.compare and (before is None or before != inspection.state_of(adapter.env)):
            notices.pending().changed = True
            notices.pending().advice.append(
                f"{path}() {'may have ' * (before is None)}changed {self._target}. So that this lasts, seeded resets "
                "now go on with the same object, and may depend on earlier episodes."
            )
        if call.form is not None:
            return self.codec.encode(results.in_form(result, call.form), path)
        if type(result) in PLAIN:
            return self.codec.encode(result, path)
        if call.references:
            result = Instance.NOT_IMPLEMENTED if result is NotImplemented else result
            return self._copy(result, path) or self.codec.encode(self._reference(result, hold=True))
        return self.codec.encode(list(result) if path == "__iter__" and result is not Instance.ITSELF else result, path)

    def _invoke_with_objects(self, call: Invoke, args: Any, kwargs: dict[str, Any]) -> Raw:
        """An argument may stand for something here, or be for the method to fill, such as a screen or a chat."""
        given = writes.arguments_of(args, kwargs)
        watch = writes.Watch(given)
        args, kwargs = list(map(self._local, args)), {name: self._local(value) for name, value in kwargs.items()}
        result = self.invoke(call, (args, kwargs), resolved=True)
        edits: Any = watch.edits()
        if not call.fills:
            edits = earlier.filled_arrays(given, edits)
        return self.codec.encode(Filled(result, edits), call.path) if edits else result

    def _probe(self, call: Get | Invoke, *, hold: bool) -> Raw:
        """Encode what kind of thing is there, with its value or what else there is to say of it."""
        try:
            value = self._resolve(call.path, passive=not hold)
        except AttributeError as error:
            return self.codec.encode(("missing", str(error)))
        if call.references and value is self._adapter.env:
            return self.codec.encode(("value", Instance.ITSELF))
        if callable(value) and (inspect.isroutine(value) or not call.references):
            return self.codec.encode(("callable", inspect.iscoroutinefunction(value) if call.references else None))
        is_fresh = hold and writes.may_change(value) and not writes.is_shared(value)
        kind = "fresh" if is_fresh else "value"  # a property may have made it for this read alone
        if not is_fresh:
            self._note_read(call, value)
        if not call.references:
            return self.codec.encode((kind, value), call.path)
        if (isinstance(value, type) or not callable(value)) and (copy := self._copy(value, call.path)):
            return self.codec.encode((kind, copy))
        return self.codec.encode(("reference", self._reference(value, hold=hold)))

    def _note_read(self, call: Get | Set | Invoke, value: object) -> None:
        """Hold what a caller has a copy of, unless the environment could tell that it is held."""
        if writes.may_change(value) and not hasattr(type(value), "__del__") and not weakref.getweakrefcount(value):
            self._read[call.path, call.seq - isinstance(call, Get)] = value
            if len(self._read) > _MOST_READ:
                del self._read[next(iter(self._read))]

    def _fate_of(self, path: str, seq: int) -> str:
        """Has what was read after so many calls been `replaced` at its path since, or even `dropped` altogether?"""
        if (value := self._read.get((path, seq))) is None:
            return "unknown"
        with contextlib.suppress(AttributeError, LookupError):
            if self._resolve(path, passive=True) is value:
                return "there"
        self._read = {key: each for key, each in self._read.items() if each is not value}
        return "replaced" if writes.is_shared(value) else "dropped"

    def _copy(self, value: object, name: str) -> Raw | None:
        """Encode it, unless it can't be copied, or holds the environment, or is a view of something else."""
        if isinstance(value, _LIVE) or (isinstance(value, types.FunctionType) and value.__closure__):
            return None
        pickles.stays = self._adapter.env
        try:
            return self.codec.encode(value, name)
        except CantCopy:
            return None
        finally:
            pickles.stays = pickles.NOTHING

    def _reference(self, value: object, *, hold: bool) -> Reference:
        number = self._numbers.get(id(value), 0) if hold else 0
        if hold and not number:
            number = self._count = self._count + 1
            self._held[number], self._numbers[id(value)] = value, number
        kind = type(value)
        methods = (name for name in SPECIAL_METHODS if any(vars(base).get(name) for base in kind.__mro__[:-1]))
        return Reference(number, kind.__name__, tuple(methods))

    def _local(self, value: object) -> Any:
        """An argument may stand for something that is here."""
        if type(value) is Reference:
            return self._resolve(value.path)
        return self._adapter.env if value is Instance.ITSELF else value

    def _take_recalled(self) -> list[bytes]:
        recalled, self.recalled = self.recalled, []
        return recalled

    def release_all(self) -> None:
        self._held.clear()
        self._numbers.clear()

    def _release(self, *numbers: int) -> None:
        for number in numbers:
            if number in self._held:
                del self._numbers[id(self._held.pop(number))]

    def _resolve(self, path: str, *, passive: bool = False) -> Any:
        """If it is `passive`, raise `_Computed` rather than run any of the environment's code."""
        if path[0] == "@":
            ours: dict[str, Any] = {"suggest": self._suggest, "drop": self._release, "recalled": self._take_recalled}
            ours[earlier.RELEASE] = self._release
            if service := {**ours, **self._adapter.services()}.get(path[1:]):
                return service
            raise AttributeError(f"{type(self._adapter).__name__} has no service {path!r}")
        first, *rest = path.split(".")
        if first[0:1] != "#":
            if passive and any(inspection.computes(layer, first) for layer in inspection.layers_of(self._adapter.env)):
                raise _Computed
            value = self._adapter.attribute(first)
        elif (value := self._held.get(int(first[1:]), self)) is self:
            raise ReferenceError(f"the reference {first} has been released")
        elif rest:
            value = _attribute_of(value, rest.pop(0), passive)
        for name in rest:
            if not self.codec.local and isinstance(value, types.ModuleType | types.FrameType):
                raise NotAllowed(f"{path!r} leads out of the environment, which a TCP client may not follow.")
            if isinstance(value, Mapping | list | tuple) and (
                not hasattr(value, name) or (isinstance(value, Mapping) and name in value)
            ):
                key = _key(value, name)
                if isinstance(value, Mapping) and key not in value:
                    raise AttributeError(f"there is no key {name!r}")  # and a defaultdict isn't to gain one
                value = value[key]
            else:
                value = _attribute_of(value, name, passive)
        return value


class _Computed(Exception):
    pass


def _attribute_of(owner: object, name: str, passive: bool) -> Any:
    if passive and inspection.computes(owner, name):
        raise _Computed
    return getattr(owner, name)


def _key(container: Mapping[Any, Any] | Sequence[Any], name: str) -> Any:
    is_name = isinstance(container, Mapping) and name in container
    return int(name) if not is_name and name.removeprefix("-").isdecimal() else name
