"""The methods of a class that a model may call, each with its JSON Schema and a check of its arguments."""

from __future__ import annotations

import contextlib
import functools
import inspect
import json
import operator
import sys
import types
import typing
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Annotated, Any

import docstring_parser
import pydantic
import typing_extensions
from pydantic.fields import FieldInfo

from isolate._values.signatures import signature_of

NOT_TOOLS = ("reset", "get_reward", "close")


class WrongCall(ValueError):
    """A call that doesn't fit its tool. The text is for the model."""


class Tool:
    def __init__(self, name: str, function: Callable[..., Any], *, takes_self: bool) -> None:
        self._name, docstring = name, inspect.getdoc(function) or ""
        parameters = list(signature_of(function).parameters.values())[takes_self:]
        self._parameters = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        fields: dict[str, Any] = {  # numbered, since a parameter may have a name that pydantic keeps for itself
            f"p{index}": (
                Annotated[_type_of(each, function), pydantic.Field(alias=each.name)],
                ... if each.default is each.empty else each.default,
            )
            for index, each in enumerate(self._parameters)
        }
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
        config = pydantic.ConfigDict(extra="allow" if takes_any else "forbid")
        with warnings.catch_warnings(action="ignore"):  # of a default that JSON can't express
            self._model = pydantic.create_model(name, __config__=config, **fields)
            schema = _as_valid_json(self._model.model_json_schema())
        self._structured = {
            each.alias for each in self._model.model_fields.values() if each.annotation not in (str, Any)
        }
        for part in (schema, *schema["properties"].values()):
            part.pop("title", None)
        for each in docstring_parser.parse(docstring).params:
            if each.description and each.arg_name in schema["properties"]:
                schema["properties"][each.arg_name].setdefault("description", each.description)
        self.schema = {"name": name, "description": docstring, "parameters": schema}

    def arguments(self, given: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return what to call it with. A model may well have sent a list or an object as the text of its JSON."""
        try:
            return self._arguments(self._parsed(given, leave=()))
        except pydantic.ValidationError as error:
            wrong = {each["loc"][0] for each in error.errors() if each["loc"]}
        try:
            return self._arguments(self._parsed(given, leave=wrong))  # those may be meant as text after all
        except pydantic.ValidationError as error:
            problems = (f"{'.'.join(map(str, each['loc'])) or 'arguments'}: {each['msg']}" for each in error.errors())
            raise WrongCall(f"Wrong arguments for {self._name}. {'; '.join(problems)}.") from None

    def _parsed(self, given: object, leave: Iterable[object]) -> object:
        if not isinstance(given, Mapping):
            return given
        names = self._structured.difference(leave)
        return {name: _from_json(each) if name in names else each for name, each in given.items()}

    def _arguments(self, given: object) -> tuple[tuple[Any, ...], dict[str, Any]]:
        model, args, kwargs = self._model.model_validate(given), [], {}
        for index, each in enumerate(self._parameters):
            value = getattr(model, name := f"p{index}")
            if each.kind is each.POSITIONAL_ONLY:
                args.append(_whole(value))
            elif name in model.model_fields_set or each.default is each.empty or isinstance(each.default, FieldInfo):
                kwargs[each.name] = _whole(value)
        return tuple(args), kwargs | (model.model_extra or {})


class Tools:
    """As in TRL, a tool is a public plain function of the class. A class method or a cached one is none."""

    def __init__(self, cls: type) -> None:
        self._by_name = {
            name: Tool(name, function, takes_self=not isinstance(inspect.getattr_static(cls, name), staticmethod))
            for name, function in inspect.getmembers(cls, inspect.isfunction)
            if not name.startswith("_") and name not in NOT_TOOLS
        }
        self.schemas = [tool.schema for tool in self._by_name.values()]

    def arguments(self, name: str, given: object) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """`given` is a dict, or its JSON. Raises `WrongCall`."""
        if name not in self._by_name:
            raise no_such_tool(name, list(self._by_name))
        return self._by_name[name].arguments(as_data(name, given))


def as_data(name: str, given: object) -> object:
    """Return a model's arguments, which may have come as JSON. Empty ones mean none."""
    try:
        given = json.loads(given.strip() or "{}") if isinstance(given, str) else given
    except (ValueError, RecursionError) as error:
        raise WrongCall(f"The arguments for {name} aren't JSON: {error}") from None
    return {} if given is None else given


def _type_of(parameter: inspect.Parameter, function: Callable[..., Any]) -> Any:
    """An annotation that can't be evaluated, or that JSON can't express, admits anything."""
    if parameter.annotation is parameter.empty:
        return Annotated[Any, pydantic.WithJsonSchema({"type": "string"})]  # as the MCP SDK has it
    with contextlib.suppress(Exception):
        holder = type("Holder", (), {"__annotations__": {"value": parameter.annotation}})
        names = getattr(inspect.unwrap(function), "__globals__", None) or vars(sys.modules[function.__module__])
        kind = typing.get_type_hints(holder, names, include_extras=True)["value"]
        kind = _for_pydantic(kind) if sys.version_info < (3, 12) else kind
        with warnings.catch_warnings(action="ignore"):
            pydantic.TypeAdapter(kind).json_schema()
        return kind
    return Any


def _for_pydantic(kind: Any) -> Any:
    """Before Python 3.12, pydantic takes only the `TypedDict` of `typing_extensions`."""
    if typing.is_typeddict(kind):
        return _typed_dict(kind)
    origin, given = typing.get_origin(kind), typing.get_args(kind)
    if (parts := tuple(map(_for_pydantic, given))) == given:
        return kind
    return (
        functools.reduce(operator.or_, parts) if origin is types.UnionType else origin[parts if parts[1:] else parts[0]]
    )


@functools.cache
def _typed_dict(kind: Any) -> Any:
    fields = {name: _for_pydantic(each) for name, each in typing.get_type_hints(kind, include_extras=True).items()}
    for name in kind.__optional_keys__:
        fields[name] = typing.NotRequired[fields[name]]
    make: Any = vars(typing_extensions)["TypedDict"]  # a type checker allows only literal fields
    made = make(kind.__name__, fields)
    made.__doc__ = kind.__doc__
    return made


def _as_valid_json(schema: object) -> Any:
    """Leave out an infinite default or limit, which JSON has no word for."""
    if isinstance(schema, list):
        return list(map(_as_valid_json, schema))
    if not isinstance(schema, dict):
        return schema
    valid = {}
    for name, part in schema.items():
        with contextlib.suppress(ValueError):
            json.dumps(part := _as_valid_json(part), allow_nan=False)
            valid[name] = part
    return valid


def _from_json(value: object) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(value, str) and isinstance(parsed := json.loads(value), list | dict | None):
            return parsed
    return value


def _whole(value: object) -> Any:
    """pydantic checks an iterable only as it is walked, and such an iterator can't be sent."""
    if isinstance(value, Iterator) or type(value) is list:
        return list(map(_whole, value))
    return {key: _whole(item) for key, item in value.items()} if type(value) is dict else value


def no_such_tool(name: str, names: list[str]) -> WrongCall:
    return WrongCall(f"There is no tool {name!r}. The tools are: {', '.join(names)}.")
