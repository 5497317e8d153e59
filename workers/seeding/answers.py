"""What an external function gave or raised, in the form that a journal keeps. That has no key and no request's body."""

from __future__ import annotations

import copy
import io
import pickle
import re
import sys
from collections.abc import AsyncIterator, Iterator
from typing import Any

import msgspec

from isolate._journal import External
from isolate._protocol.failures import describe, error_of, failure_of
from isolate._protocol.messages import Failure
from isolate._values import exceptions
from isolate._values.codec import Codec
from isolate.errors import EncodeError, EnvError

codec = Codec(local=True, in_worker=True)

_REQUESTS = ("httpx.Request", "httpx2.Request", "requests.PreparedRequest")
_RESPONSES = ("httpx.Response", "httpx2.Response", "requests.Response")
_PRIVATE_IN_URL = re.compile(r"(?<=//)[^/]*@|\?.*")
_STREAM = "it is a stream. Ask for the whole answer at once"


def packed(result: Any, *, raised: bool) -> tuple[bytes, bytes]:
    """Return a record's `result` and its `with_http`."""
    if raised:
        error = exceptions.as_env_error("", result, codec, plain=True)
        error.__cause__ = None
        parts = {name: each for name, each in vars(result).items() if _is(each, *_REQUESTS, *_RESPONSES)}
        held = result if _is(result, "urllib.error.HTTPError") else {k: v for k, v in parts.items() if _is_whole(v)}
        return msgspec.msgpack.encode(failure_of(error)), _pickled(held) if held else b""
    response = getattr(result, "__dict__", {}).get("http_response", result)  # as OpenAI's raw responses have it
    if _is(response, *_RESPONSES) and _is_whole(response):
        return bytes(codec.encode(None)), _pickled(result)
    if isinstance(result, Iterator | AsyncIterator) or _is(response, *_RESPONSES):
        raise EncodeError(_STREAM)
    codec.decode(data := bytes(codec.encode(result, "it")))
    return data, b""


def unpacked(record: External, owner: Any) -> Any:
    """`owner` is what the method was called on, if it is one."""
    held = _Unpickler(record.with_http, owner).load() if record.with_http else None
    if not record.raised:
        return codec.decode(record.result) if held is None else held
    if isinstance(held, BaseException):
        return held
    error = error_of(msgspec.msgpack.decode(record.result, type=Failure))
    assert isinstance(error, EnvError)
    vars(raised := exceptions.original(error, codec)).update(held or {})
    return raised


class _Pickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> str | None:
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
            value.fp = value.file = body = io.BytesIO(value.fp.read())  # its handler may still read that
            return type(value), (_public(value.url), value.code, value.msg, value.hdrs, copy.copy(body))
        if _is(value, "openai._models.FinalRequestOptions", "anthropic._models.FinalRequestOptions"):
            return _options, (type(value), value.method, value.post_parser)
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, owner: Any) -> None:
        super().__init__(io.BytesIO(data))
        self._owner = owner

    def persistent_load(self, name: Any) -> Any:
        return getattr(self._owner, "_client", None)


def _options(kind: Any, method: str, post_parser: Any) -> Any:
    return kind.construct(method=method, url="", post_parser=post_parser)


def _pickled(value: Any) -> bytes:
    try:
        _Pickler(file := io.BytesIO()).dump(value)
    except Exception as error:
        raise EncodeError(describe(error)) from None
    return file.getvalue()


def _is(value: Any, *names: str) -> bool:
    places = (name.rpartition(".") for name in names)
    return any(isinstance(value, getattr(sys.modules.get(module), name, ())) for module, _, name in places)


def _is_whole(message: Any) -> bool:
    return not _is(message, *_RESPONSES) or getattr(message, "_content", False) is not False


def _public(url: Any) -> str:
    return _PRIVATE_IN_URL.sub("", str(url))
