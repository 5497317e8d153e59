"""OpenEnv environments, driven as OpenEnv's own server drives them."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import random
import sys
import typing
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from openenv.core.env_server.interfaces import Environment
from openenv.core.env_server.mcp_environment import MCPEnvironment, get_server_tools
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation, ListToolsAction
from openenv.core.env_server.serialization import deserialize_action
from openenv.core.env_server.types import Action, Observation, State

from isolate._values.classes import derives, dotted
from isolate._values.plain import as_json
from isolate._values.signatures import accepted, signature_of
from isolate.errors import SpecError
from isolate.plugins import Adapter, Transition

from .any_object import OneTask
from .plain import import_factory

_WEB_METHODS = ("render_web", "web_actions", "message_to_action")
_TASK_METHODS = ("list_splits", "list_tasks", "num_tasks", "get_task", "get_task_range")


class OpenEnvAdapter(Adapter):
    def __init__(self, env: object) -> None:
        if not self.accepts(env):
            raise SpecError(f"A {type(env).__name__} is not an OpenEnv Environment. Use a python: target.")
        super().__init__(env)
        self._mcp = contextlib.AsyncExitStack()
        self._task_of_calls = OneTask()
        self._step = self._entry("step")

    @classmethod
    def load(cls, name: str) -> Callable[..., Any]:
        return import_factory(name)

    @classmethod
    def accepts(cls, env: object) -> bool:
        return isinstance(env, Environment)

    def reset(self, seed: int | None, episode_id: str, kwargs: dict[str, Any]) -> Transition:
        reset = self._entry("reset")
        return _transition(self._run(reset(**accepted(reset, {"seed": seed, "episode_id": episode_id, **kwargs}))))

    def step(self, action: object) -> Transition:
        return _transition(self._act(action))

    def close(self) -> None:
        if self.loop is not None:
            with contextlib.suppress(Exception):
                self._run(self._mcp.aclose())
        self._run(self.env.close())

    def services(self) -> Mapping[str, Callable[..., Any]]:
        return {
            "describe": self._describe,
            "state": self._state,
            "act": lambda action, kwargs: (self._act(action, **accepted(self._step, kwargs)), self._state()),
            "task": self._task,
            "web": lambda name, *args: self._run(getattr(self.env, _WEB_METHODS[_WEB_METHODS.index(name)])(*args)),
            "server_tool": lambda name, arguments: (
                self._run(self._server_tools()[name].fn(**arguments)),
                self._state(),
            ),
            "list_tools": lambda: self._run(self._use_tools("list_tools")),
            "call_tool": lambda **kwargs: (self._run(self._use_tools("call_tool", **kwargs)), self._state()),
        }

    def suggest(self, observation: object, rng: random.Random) -> Any:
        action_class = self._model(Action, "step", "action")
        if action_class is CallToolAction:
            return ListToolsAction()
        schema = action_class.model_json_schema()
        return {name: _example(schema["properties"][name], schema, rng) for name in schema.get("required", ())}

    def _act(self, action: object, /, **kwargs: Any) -> Any:
        if isinstance(action, dict):
            action = deserialize_action(action, self._model(Action, "step", "action"))
        observation = self._run(self._step(action, **kwargs))
        if isinstance(observation, CallToolObservation):
            _make_plain(observation.result)
        return observation

    def _state(self) -> Any:
        """Return the state, or the text of its error: `state` failing is no reason for a step to."""
        try:
            return self.env.state
        except Exception as error:
            return str(error) or type(error).__name__

    def _task(self, name: str, *args: Any) -> Any:
        if name not in _TASK_METHODS:
            raise NotImplementedError(name)
        return self._run(getattr(self.env, name)(*args))

    async def _use_tools(self, operation: str, /, **kwargs: Any) -> Any:
        async with self.env.mcp_client as client:
            return _make_plain(await getattr(client, operation)(**kwargs))

    def _describe(self) -> dict[str, Any]:
        return {
            "name": type(self.env).__name__,
            "is_harness": derives(type(self.env), "openenv.core.harness.environment", "HarnessEnvironment"),
            "metadata": self.env.get_metadata(),
            "state": self._state(),
            "has_tools": getattr(self.env, "mcp_client", None) is not None,
            "server_tools": self._describe_server_tools(),
            "is_mcp": isinstance(self.env, MCPEnvironment),
            "web": [
                name
                for name in _WEB_METHODS
                if getattr(type(self.env), name, None) is not getattr(Environment, name, None)
            ],
            "tasks": [name for name in _TASK_METHODS if callable(getattr(self.env, name, None))],
            "action": dotted(self._model(Action, "step", "action")),
            "observation": dotted(self._model(Observation, "step", "return")),
        }

    def _server_tools(self) -> Any:
        return get_server_tools(self.env.mcp_server)

    def _describe_server_tools(self) -> list[dict[str, Any]] | None:
        """The server turns to an environment's `mcp_server` only if it has no `mcp_client`."""
        if getattr(self.env, "mcp_server", None) is None or getattr(self.env, "mcp_client", None) is not None:
            return None
        names = ("name", "description", "parameters")
        return [{name: getattr(tool, name) for name in names} for tool in self._server_tools().values()]

    def _entry(self, name: str) -> Any:
        """Return the async form of a method if the environment has its own, as the server would."""
        method = getattr(self.env, f"{name}_async")
        inherited = getattr(method, "__func__", None) is getattr(Environment, f"{name}_async")
        return getattr(self.env, name) if inherited else method

    def _run(self, result: object) -> Any:
        """Await `result` if it needs it, on one loop and in one MCP session for the worker's life."""
        if not isinstance(result, Awaitable):
            return result
        if self.loop is None:
            self.loop = self._task_of_calls.loop
            if callable(getattr(self.env, "mcp_session", None)):
                self._task_of_calls.run(self._mcp.enter_async_context(self.env.mcp_session()))
        return self._task_of_calls.run(result)

    def _model(self, base: type, method: str, parameter: str) -> Any:
        return _find_model(self.env.__class__, base, method, parameter)


@functools.cache
def _find_model(cls: type, base: type, method: str, parameter: str) -> Any:
    """Find the action or observation class: in annotations, in type arguments, or alone in the module."""

    def specific(found: object) -> bool:
        return isinstance(found, type) and issubclass(found, base) and found not in (base, State)

    if issubclass(cls, MCPEnvironment):
        return CallToolAction if base is Action else CallToolObservation
    for name in (method, f"{method}_async"):
        with contextlib.suppress(Exception):
            function = getattr(cls, name)
            key = parameter if parameter == "return" else list(signature_of(function).parameters)[1]
            if specific(hint := typing.get_type_hints(function).get(key)):
                return hint
    for ancestor in cls.__mro__:
        for generic in vars(ancestor).get("__orig_bases__", ()):
            for argument in filter(specific, typing.get_args(generic)):
                return argument
    in_module = set(filter(specific, vars(sys.modules.get(cls.__module__, sys)).values()))
    return in_module.pop() if len(in_module) == 1 else base


def _make_plain(result: Any) -> Any:
    """FastMCP makes up a class for a tool's structured result, which no other process could find."""
    if derives(type(result), "fastmcp.client.client", "CallToolResult") and _has_made_up_class(result.data):
        result.data = as_json(result.data)
    return result


def _has_made_up_class(value: object) -> bool:
    if isinstance(value, dict | list | tuple | set):
        return any(map(_has_made_up_class, value.values() if isinstance(value, dict) else value))
    return dataclasses.is_dataclass(value) or hasattr(value, "model_dump")


def _transition(observation: Any) -> Transition:
    return observation, observation.reward, observation.done, False, {}


def _example(schema: dict[str, Any], root: dict[str, Any], rng: random.Random) -> Any:
    if "$ref" in schema:
        return _example(root["$defs"][schema["$ref"].rpartition("/")[2]], root, rng)
    if "anyOf" in schema:
        return _example(schema["anyOf"][0], root, rng)
    if "enum" in schema:
        return rng.choice(schema["enum"])
    number = min(int(schema.get("minimum", 0)) + rng.randrange(2), schema.get("maximum", sys.maxsize))
    examples: dict[str, Any] = {"integer": number, "number": number, "boolean": bool(number), "array": [], "object": {}}
    return schema.get("const", examples.get(schema.get("type", ""), str(number)))
