"""The methods of a class that a model may call, each with its JSON Schema and a check of its arguments."""

from __future__ import annotations

import contextlib
import inspect
import sys
import typing
from collections.abc import Callable
from typing import Any

import docstring_parser
import pydantic

from isolate._values.signatures import signature_of

NOT_TOOLS = ("reset", "get_reward", "close")


class Tool:
    def __init__(self, name: str, function: Callable[..., Any], *, takes_self: bool) -> None:
        docstring = docstring_parser.parse(inspect.getdoc(function) or "")
        described = {each.arg_name: each.description for each in docstring.params}
        parameters = list(signature_of(function).parameters.values())[takes_self:]
        self._parameters = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        fields: dict[str, Any] = {  # numbered, since a parameter may have a name that pydantic keeps for itself
            f"p{index}": (
                _type_of(each, function),
                pydantic.Field(
                    ... if each.default is each.empty else each.default,
                    alias=each.name,
                    description=described.get(each.name),
                ),
            )
            for index, each in enumerate(self._parameters)
        }
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
        config = pydantic.ConfigDict(extra="allow" if takes_any else "forbid")
        self._model = pydantic.create_model(name, __config__=config, **fields)
        schema = self._model.model_json_schema()
        for part in (schema, *schema["properties"].values()):
            part.pop("title", None)
        self.schema = {"name": name, "description": (docstring.description or "").strip(), "parameters": schema}

    def arguments(self, given: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return what to call it with, or raise a `ValueError` whose text is for the model."""
        try:
            model = self._model.model_validate(given)
        except pydantic.ValidationError as error:
            problems = (f"{'.'.join(map(str, each['loc'])) or 'arguments'}: {each['msg']}" for each in error.errors())
            raise ValueError(f"Wrong arguments for {self.schema['name']}. {'; '.join(problems)}.") from None
        values = [(each, getattr(model, f"p{index}")) for index, each in enumerate(self._parameters)]
        named = {
            each.name: value for each, value in values if each.kind is not each.POSITIONAL_ONLY and each.name in given
        }
        return tuple(value for each, value in values if each.kind is each.POSITIONAL_ONLY), named | (
            model.model_extra or {}
        )


def tools_of(cls: type) -> dict[str, Tool]:
    """As in TRL, a tool is a public plain function of the class. A class method or a cached one is none."""
    return {
        name: Tool(name, function, takes_self=not isinstance(inspect.getattr_static(cls, name), staticmethod))
        for name, function in inspect.getmembers(cls, inspect.isfunction)
        if not name.startswith("_") and name not in NOT_TOOLS
    }


def _type_of(parameter: inspect.Parameter, function: Callable[..., Any]) -> Any:
    """An annotation that can't be evaluated, or that JSON can't express, admits anything."""
    if parameter.annotation is not parameter.empty:
        with contextlib.suppress(Exception):
            holder = type("Holder", (), {"__annotations__": {"value": parameter.annotation}})
            names = getattr(inspect.unwrap(function), "__globals__", None) or vars(sys.modules[function.__module__])
            kind = typing.get_type_hints(holder, names, include_extras=True)["value"]
            pydantic.TypeAdapter(kind).json_schema()
            return kind
    return Any
