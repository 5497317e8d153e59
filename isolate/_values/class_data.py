"""Class data that a program has set. A worker imports the class afresh, and would have what its source says."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import enum
import functools
import inspect
import re
import sys
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from isolate._values import classes
from isolate._values.codec import Codec
from isolate._values.writes import PLAIN
from isolate.errors import EncodeError, SpecError

#: The data travels among the constructor's arguments, under this name.
ARGUMENT = "_class_data"

#: What these give differs from one import to the next.
_VARYING = re.compile(r"(?i)\b(os|sys|environ|getenv|time|datetime|now|tempfile|secrets|socket|Path)\b|uuid|rand|rng")
_CONTAINERS = (list, tuple, set, frozenset, dict)
_MOST_OUTLINED = 256  # items of one container, at even intervals
_DEEPEST = 8
_USES = (ast.Call, ast.Attribute)


def arguments_for(target: object) -> dict[str, Any]:
    """Return the values that differ from a literal in the source, and the outlines of those that it computes."""
    if not isinstance(target, type) or classes.name_of(target) is None:  # or else its data is sent with its code
        return {}
    values: dict[str, Any] = {}
    outlines: dict[str, tuple[int, int]] = {}
    for cls in reversed(target.__mro__):
        for name, value in vars(cls).items() if _has_source(cls.__module__) else ():
            values.pop(name, None), outlines.pop(name, None)
            source = _assignments(cls.__module__).get((cls.__name__, name))
            is_cache = name.startswith("_") and type(value) not in PLAIN
            if name.startswith("__") or is_cache or (source is None and not _is_data(value)):
                continue
            try:
                if source is None or not _is_same(value, ast.literal_eval(source)):
                    values[name] = Codec(local=True).encode(value)
            except (ValueError, EncodeError):  # the value may be large or secret, and may differ for other reasons
                if source is not None and not _varies(source):
                    outlines[name] = _outline(value, ordered=True), _outline(value, ordered=False)
    return {ARGUMENT: [values, outlines]} if values or outlines else {}


def adopt(cls: Any, data: list[dict[str, Any]], *, may_differ: bool) -> None:
    """In a worker. If its import `may_differ` from the program's, what that computed can't be compared."""
    values, outlines = data
    for name, value in values.items():
        setattr(next((base for base in cls.__mro__ if name in vars(base)), cls), name, value)
    for name, (ordered, unordered) in outlines.items():
        expected = _imported_outline(cls, name)
        if not may_differ and expected != (ordered if _keeps_order(cls, name) else unordered):
            raise SpecError(
                f"{cls.__name__}.{name} isn't what importing its module gives, and a worker imports it afresh. "
                "Set it in a subclass or on the instance, or pass it to the constructor."
            )


@functools.cache
def _imported_outline(cls: type, name: str) -> int:
    """The outline is taken once, since a renewed worker's episodes may change the value."""
    return _outline(getattr(cls, name, None), ordered=_keeps_order(cls, name))


def _keeps_order(cls: type, name: str) -> bool:
    """A list that a function has made may have come from a set, whose order differs between processes."""
    owner = next((base for base in cls.__mro__ if name in vars(base)), cls)
    source = _assignments(owner.__module__).get((owner.__name__, name), ast.Constant(None))
    called = {ast.unparse(node.func) for node in ast.walk(source) if isinstance(node, ast.Call)}
    return called <= {"list", "tuple", "range", "sorted", "dict"}


def _outline(value: Any, *, ordered: bool, depth: int = _DEEPEST) -> int:
    """Return a digest of it that is the same in every process."""
    content: Any = value
    if isinstance(value, np.ndarray | np.generic):
        content = value.shape, value.ravel()[:: value.size // _MOST_OUTLINED + 1].tolist() if value.dtype != "O" else ()
    elif isinstance(value, enum.Enum):
        content = value.name
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        content = _outline(getattr(value, "__dict__", None), ordered=ordered, depth=depth - 1)
    elif type(value) in _CONTAINERS and depth > 0:
        items = list(value.items() if type(value) is dict else value)
        in_order = ordered and not isinstance(value, set | frozenset)
        chosen = items[:: len(items) // _MOST_OUTLINED + 1] if in_order or len(items) <= _MOST_OUTLINED else []
        parts = [_outline(item, ordered=ordered, depth=depth - 1) for item in chosen]
        content = len(items), parts if in_order else sorted(parts)
    elif type(value) not in PLAIN:
        content = None
    return xxh3_64_intdigest(ascii((type(value).__name__, content)).encode())


def _varies(source: ast.expr) -> bool:
    nodes = list(ast.walk(source))
    used = [node.func if isinstance(node, ast.Call) else node for node in nodes if isinstance(node, _USES)]
    names = " ".join(ast.unparse(node) for node in used if isinstance(node, ast.Name | ast.Attribute))
    has_a_set = any(isinstance(node, ast.Set | ast.SetComp) for node in nodes[1:]) or "set" in names.split()
    return bool(_VARYING.search(names)) or (has_a_set and not names.startswith("sorted"))


def _is_data(value: object) -> bool:
    return type(value) in PLAIN or type(value) in _CONTAINERS


def _is_same(value: object, literal: object) -> bool:
    return type(value) is type(literal) and bool(value == literal)


def _has_source(module: str) -> bool:
    return module.partition(".")[0] not in sys.stdlib_module_names and not classes.is_library(module)


@functools.cache
def _assignments(module: str) -> dict[tuple[str, str], ast.expr]:
    """Return the last expression that the module assigns to each attribute of each of its classes."""
    found: dict[tuple[str, str], ast.expr] = {}

    def visit(node: ast.AST, owner: str) -> None:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value is not None:
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                if isinstance(target, ast.Name):
                    found[owner, target.id] = node.value
                elif isinstance(target, ast.Attribute):
                    found[ast.unparse(target.value), target.attr] = node.value
        elif not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            for child in ast.iter_child_nodes(node):
                visit(child, node.name if isinstance(node, ast.ClassDef) else owner)

    with contextlib.suppress(OSError, TypeError, SyntaxError, KeyError):
        visit(ast.parse(inspect.getsource(sys.modules[module])), "")
    return found
