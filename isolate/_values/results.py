"""What a model is shown of a tool's result. A worker makes it, under the call's deadline."""

from __future__ import annotations

import collections
import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from isolate._protocol.failures import as_unicode, describe, error_of, plain_message
from isolate._protocol.messages import AnyCall, Failure, Form, Invoke, Style
from isolate._values.codec import MAX_DEPTH
from isolate._values.plain import as_json
from isolate.errors import EncodeError, EnvError, IsolateError

# These are the same in every rollout, so they have no id and no path.
CALL_FAILED = "This call failed and was undone. The environment is as it was before it."
ENVIRONMENT_FAILED = "The environment has failed, and can't be used any more."

MOST_CHARS = 100_000
_MOST_PARTS = 2_000_000
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]{8,}(?=[^<>\n]{0,200}(?<![-= ])>)")


def in_form(result: object, form: Form) -> Any:
    """Raises `EncodeError` for a result that can't be shown."""
    if type(result) is str:
        return cleaned(result, form.most_chars)
    if form.style == "value" or (form.style == "python" and isinstance(result, list)):
        return result  # TRL takes a list for content blocks
    try:
        _check_size(result)
        if form.style == "json":
            return json.loads(_ADDRESS.sub("", json.dumps(as_json(result))))
        if form.style == "blocks" and any(map(_is_block, parts := _parts_of(result))):
            blocks = _bounded([_as_block(part) for part in parts], form.most_chars)
            return {"content": blocks, "isError": getattr(result, "is_error", False) is True}
        return cleaned(str(result) if form.style == "python" else as_result(result), form.most_chars)
    except MemoryError:
        raise
    except Exception as error:
        reason = error if isinstance(error, EncodeError) else describe(error)
        raise EncodeError(f"The call was made, but its result can't be shown: {reason}") from None


def as_result(value: object) -> str:
    """Return text as it is, and a list, a dict or a record as JSON."""
    if isinstance(value, str) or value is None or isinstance(value, bool | float | np.floating):
        return str(value)
    plain = as_json(value, enum_values=True)
    return plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)


def as_shown(error: IsolateError, style: Style) -> str:
    """Return what a model is told of a call that has raised."""
    if not isinstance(error, EnvError):
        return plain_message(error)
    is_bare = style == "python" or error.raised[0] == "WrongCall"
    return error.reason if is_bare else f"{error.raised[0]}: {error.reason}"


def shown_of(call: AnyCall, failure: Failure) -> str:
    form = call.form if isinstance(call, Invoke) else None
    return as_shown(error_of(failure), "text" if form is None else form.style)


def cleaned(text: str, most: int = MOST_CHARS) -> str:
    """Return it as valid Unicode, with no memory address, and with its middle cut out if it is too long."""
    text = as_unicode(_ADDRESS.sub("", text) if " at 0x" in text else text)
    if len(text) <= most:
        return text
    half = max(0, most - len(_cut(len(text)))) // 2
    return f"{text[:half]}{_cut(len(text) - 2 * half)}{text[len(text) - half :]}"


def _cut(count: int) -> str:
    return f"\n[... {count:,} characters cut ...]\n"


def _check_size(value: object) -> None:
    level, count = [value], 0
    for _ in range(MAX_DEPTH):
        inner: list[Any] = []
        for part in level:
            if isinstance(part, Mapping):
                inner += part.values()
            elif isinstance(part, list | tuple | set | frozenset | collections.deque):
                inner += part
            elif dataclasses.is_dataclass(part) and not isinstance(part, type):
                inner += (getattr(part, field.name) for field in dataclasses.fields(part))
            if count + len(inner) > _MOST_PARTS:
                raise EncodeError(f"it has more than {_MOST_PARTS:,} parts, or holds itself.")
        level, count = inner, count + len(inner)
        if not level:
            return
    raise EncodeError(f"it is more than {MAX_DEPTH} levels deep, or holds itself.")


def _parts_of(result: Any) -> list[Any]:
    if _is_of_mcp(result) and isinstance(getattr(result, "content", None), list):  # a whole `CallToolResult`
        return list(result.content)
    return list(result) if isinstance(result, list | tuple) else [result]


def _is_of_mcp(value: object) -> bool:
    return any(kind.__module__.startswith(("mcp.", "mcp_types", "fastmcp.")) for kind in type(value).__mro__)


def _is_block(value: object) -> bool:
    return _is_of_mcp(value) and any(hasattr(value, name) for name in ("type", "to_image_content", "to_audio_content"))


def _as_block(value: Any) -> dict[str, Any]:
    if not _is_block(value):
        return {"type": "text", "text": as_result(value)}
    for name in ("to_image_content", "to_audio_content"):
        value = getattr(value, name)() if hasattr(value, name) else value
    return dict(value.model_dump(mode="json", by_alias=True, exclude_none=True))


def _bounded(blocks: list[dict[str, Any]], most: int) -> list[dict[str, Any]]:
    """If their texts are too long together, one block has them all, with its middle cut out."""
    holders = [block.get("resource", block) for block in blocks]
    with_text = [holder for holder in holders if "text" in holder]
    if sum(len(holder["text"]) for holder in with_text) > most:
        others = (block for block, holder in zip(blocks, holders, strict=True) if "text" not in holder)
        return [{"type": "text", "text": cleaned("\n".join(holder["text"] for holder in with_text), most)}, *others]
    for holder in with_text:
        holder["text"] = cleaned(holder["text"], most)
    return blocks
