"""What an external function gave or raised, in the form that a journal keeps. That has no key and no request's body."""

from __future__ import annotations

import contextlib
import copy
import inspect
import io
import pickle
import pickletools
import re
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import msgspec

from isolate._journal import External
from isolate._protocol.failures import describe, error_of, failure_of
from isolate._protocol.messages import Failure
from isolate._system.worker_environ import is_secret
from isolate._values import exceptions
from isolate._values.codec import Codec
from isolate._values.writes import has_set_or_repeat
from isolate.errors import EncodeError, EnvError

codec = Codec(local=True, in_worker=True)

_NO_PICKLES = Codec(local=False)
_REQUESTS = ("httpx.Request", "httpx2.Request", "requests.PreparedRequest")
_RESPONSES = ("httpx.Response", "httpx2.Response", "requests.Response")
_PRIVATE_IN_URL = re.compile(r"(?<=//)[^/]*@|\?.*")
_STREAM = "it is a stream. Ask for the whole answer at once"


def packed(result: Any, *, raised: bool) -> tuple[bytes, bytes, Any]:
    """Return a record's `result` and its `pickled`, and what the caller is to get, so that a replay gives the same."""
    if raised:
        return _plain_part(result), _pickled(result), result
    response = getattr(result, "__dict__", {}).get("http_response", result)  # as OpenAI's raw responses have it
    if _is(response, *_RESPONSES) and _is_whole(response):
        return bytes(codec.encode(None)), _pickled(result), result
    if isinstance(result, Iterator | AsyncIterator) or _is(response, *_RESPONSES):
        raise EncodeError(_STREAM)
    codec.decode(data := bytes(codec.encode(result, "it")))
    if has_set_or_repeat(result):
        result = codec.decode(data := bytes(codec.encode_as_pickle(result)))
    return data, b"", result


def unpacked(record: External, owner: object, on_lacking: Callable[[str], Exception]) -> Any:
    """`owner` is what the method was called on. `on_lacking` gives the error for the use of what wasn't kept."""
    if record.pickled:
        return _Unpickler(record.pickled, owner, on_lacking).load()
    return _error_from(record.result) if record.raised else codec.decode(record.result)


def _plain_part(raised: BaseException) -> bytes:
    error = exceptions.as_env_error("", raised, codec, plain=True)
    error.__cause__ = None
    return msgspec.msgpack.encode(failure_of(error))


def _error_from(plain_part: bytes) -> BaseException:
    error = error_of(msgspec.msgpack.decode(plain_part, type=Failure))
    assert isinstance(error, EnvError)
    return exceptions.original(error, codec)


def _comes_back(raised: BaseException) -> bool:
    """Would the same `except` clauses catch what is rebuilt from its plain part?"""
    return isinstance(raised, BaseExceptionGroup) or isinstance(_error_from(_plain_part(raised)), type(raised))


def _own_pickle(raised: BaseException) -> bytes | None:
    """pydantic's errors can be built in no other way. They hold their input, which mustn't be settings with a key."""
    with contextlib.suppress(Exception):
        if "__reduce__" in vars(type(raised)) and type(pickle.loads(data := pickle.dumps(raised))) is type(raised):
            names = (text for _, text, _ in pickletools.genops(data) if isinstance(text, str) and text.isidentifier())
            return None if any(map(is_secret, names)) else data
    return None


def _other_parts(raised: BaseException) -> dict[str, Any]:
    """Return the errors and the HTTP exchange that an error holds. Any other object may have a key inside it."""

    def kept(name: str, value: object) -> Any:
        if isinstance(value, BaseException) or (_is(value, *_REQUESTS, *_RESPONSES) and _is_whole(value)):
            return value
        try:
            _NO_PICKLES.encode(value)
        except EncodeError:
            return _LeftOut(f"`{name}` of {type(raised).__name__}", repr(value) if name == "args" else None)
        return value

    parts = {name: getattr(raised, name) for name in ("__cause__", "__context__", "__suppress_context__")}
    parts["args"] = tuple(kept("args", each) for each in raised.args)
    slots = (name for name, each in inspect.getmembers_static(type(raised)) if inspect.ismemberdescriptor(each))
    fields = {name: value for name in slots if name not in parts and (value := getattr(raised, name, None)) is not None}
    if isinstance(raised, AttributeError):
        fields["obj"] = object()  # which may be a client with its key
    return parts | {name: kept(name, value) for name, value in (fields | vars(raised)).items()}


def _fill(raised: BaseException, parts: dict[str, Any]) -> None:
    for name, value in parts.items():
        with contextlib.suppress(AttributeError):  # a property stands in front of it
            setattr(raised, name, value)


@dataclass
class _LeftOut:
    name: str
    text: str | None  # as it is in its error's message


def _lacking(name: str, text: str | None, on_lacking: Callable[[str], Exception]) -> object:
    def refuse(*args: object) -> NoReturn:
        raise on_lacking(f"The replay uses {name}, an object that isn't journaled. Have the function catch that error.")

    def attribute(self: object, attribute: str) -> NoReturn:
        if attribute.startswith("_"):  # a library is looking for a protocol
            raise AttributeError(attribute)
        refuse()

    uses = dict.fromkeys(("__bool__", "__eq__", "__len__", "__iter__", "__getitem__", "__call__"), refuse)
    return type("Lacking", (), {**uses, "__getattr__": attribute, "__repr__": lambda self: text or refuse()})()


class _Pickler(pickle.Pickler):
    def persistent_id(self, value: object) -> Any:
        if type(value) is _LeftOut:
            return value.name, value.text
        if isinstance(value, BaseException) and not _comes_back(value):
            return _own_pickle(value) or type(value).__name__
        return "client" if _is(value, "openai._base_client.BaseClient", "anthropic._base_client.BaseClient") else None

    def reducer_override(self, value: Any) -> Any:
        if _is(value, "requests.PreparedRequest"):
            return type(value), (), {"method": value.method, "url": _public(value.url)}
        if _is(value, *_REQUESTS):
            return type(value), (value.method, _public(value.url))
        if _is(value, "requests.Response"):
            state = value.__getstate__() | {"url": _public(value.url), "cookies": type(value.cookies)()}
            return type(value), (), state
        if _is(value, "urllib.error.HTTPError"):
            value.fp = value.file = body = io.BytesIO(value.fp.read())  # a handler may still read the body
            return type(value), (_public(value.url), value.code, value.msg, value.hdrs, copy.copy(body))
        if _is(value, "openai._models.FinalRequestOptions", "anthropic._models.FinalRequestOptions"):
            return _options, (type(value), value.method, value.post_parser)
        if isinstance(value, BaseExceptionGroup):
            return _group, (type(value), value.message, list(value.exceptions))
        if isinstance(value, BaseException):
            return _error_from, (_plain_part(value),), _other_parts(value), None, None, _fill
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, owner: object, on_lacking: Callable[[str], Exception]) -> None:
        super().__init__(io.BytesIO(data))
        self._owner, self._on_lacking = owner, on_lacking

    def persistent_load(self, name: Any) -> Any:
        if name == "client":
            return getattr(self._owner, "_client", None)
        if isinstance(name, bytes):
            return pickle.loads(name)
        if isinstance(name, str):
            raise self._on_lacking(
                f"The replay needs a {name}, which can't be rebuilt. Have the function catch that error."
            )
        return _lacking(name[0], name[1], self._on_lacking)


def _group(kind: type, message: str, members: list[BaseException]) -> Any:
    return BaseExceptionGroup.__new__(kind, message, members)


def _options(kind: Any, method: str, post_parser: Any) -> Any:
    return kind.construct(method=method, url="", post_parser=post_parser)


def _pickled(value: object) -> bytes:
    try:
        _Pickler(file := io.BytesIO()).dump(value)
    except Exception as error:
        raise EncodeError(describe(error)) from None
    return file.getvalue()


def _is(value: object, *names: str) -> bool:
    places = (name.rpartition(".") for name in names)
    return any(isinstance(value, getattr(sys.modules.get(module), name, ())) for module, _, name in places)


def _is_whole(message: object) -> bool:
    return not _is(message, *_RESPONSES) or getattr(message, "_content", False) is not False


def _public(url: object) -> str:
    return _PRIVATE_IN_URL.sub("", str(url))
