"""Class data that a program has set. A worker imports the class afresh, and would have what its source says."""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import re
import sys
from typing import Any

from xxhash import xxh3_64_intdigest

from isolate._values import classes
from isolate._values.writes import PLAIN
from isolate.errors import SpecError

#: The data travels among the constructor's arguments, under this name.
ARGUMENT = "_class_data"

#: What such an expression gives differs from one import to the next.
_VARYING = re.compile(r"(?i)\b(os|sys|environ|getenv)\b|rand|rng|time|date|now|uuid|temp|secret|token|socket|path|dir")
_CONTAINERS = (list, tuple, set, frozenset, dict)
_MOST_OUTLINED = 256  # items of one container. Of a longer one, only the length counts


def arguments_for(target: object) -> dict[str, Any]:
    """Return the values that differ from a literal in the source, and the outlines of those that it computes."""
    if not isinstance(target, type) or classes.name_of(target) is None:  # or else its data is sent with its code
        return {}
    values: dict[str, Any] = {}
    outlines: dict[str, int] = {}
    for cls in reversed(target.__mro__):
        for name, value in vars(cls).items() if _has_source(cls.__module__) else ():
            values.pop(name, None), outlines.pop(name, None)
            source = _assignments(cls.__module__).get((cls.__name__, name))
            if name.startswith("__") or (source is None and not _is_data(value)):
                continue
            try:
                if source is None or not _is_same(value, ast.literal_eval(source)):
                    values[name] = value
            except ValueError:  # it may be large or secret, and may differ for other reasons than a program's
                if _is_data(value) and not _VARYING.search(ast.unparse(source)):  # type: ignore[arg-type]
                    outlines[name] = _outline(value)
    return {ARGUMENT: [values, outlines]} if values or outlines else {}


def adopt(cls: Any, data: list[dict[str, Any]], *, may_differ: bool) -> None:
    """In a worker. If its import `may_differ` from the program's, what that computed can't be compared."""
    values, outlines = data
    for name, value in values.items():
        setattr(next((base for base in cls.__mro__ if name in vars(base)), cls), name, value)
    for name, outline in outlines.items():
        if not may_differ and _imported_outline(cls, name) != outline:
            raise SpecError(
                f"{cls.__name__}.{name} isn't what importing its module gives, and a worker imports it afresh. "
                "Set it in a subclass or on the instance, or pass it to the constructor."
            )


@functools.cache
def _imported_outline(cls: type, name: str) -> int:
    """It is taken once, since a renewed worker's episodes may change the value."""
    return _outline(getattr(cls, name, None))


def _outline(value: Any) -> int:
    """Return a digest of a value, which no order of its items changes: a set's order differs between processes."""
    if type(value) not in _CONTAINERS:
        return xxh3_64_intdigest(ascii(value if type(value) in PLAIN else type(value).__name__).encode())
    items = list(value.items() if type(value) is dict else value)
    return xxh3_64_intdigest(b"%d" % (sum(map(_outline, items)) if len(items) <= _MOST_OUTLINED else len(items)))


def _is_data(value: Any) -> bool:
    return type(value) in PLAIN or type(value) in _CONTAINERS


def _is_same(value: Any, literal: Any) -> bool:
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
