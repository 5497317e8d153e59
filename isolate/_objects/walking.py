"""Finds a `reset` that moves on from where the last one stopped, as one that walks through a list of tasks does."""

from __future__ import annotations

import ast
import contextlib
import inspect
import textwrap
from collections.abc import Iterator

_BRANCHES = (ast.If, ast.While, ast.For, ast.Try)


def advanced_by_reset(cls: type) -> str | None:
    """Return what `reset` counts up, draws from or takes an item of, before it has set that itself."""
    methods: dict[str, list[ast.AST]] = {}
    for base in cls.__mro__:
        for name, member in vars(base).items():
            with contextlib.suppress(OSError, TypeError, SyntaxError):  # the member has no source
                if inspect.isfunction(member):
                    methods.setdefault(name, []).append(ast.parse(textwrap.dedent(inspect.getsource(member))).body[0])
    return next(_Walk(methods).through("reset"), None)


class _Walk:
    def __init__(self, methods: dict[str, list[ast.AST]]) -> None:
        """`methods` has the definitions of each, nearest first."""
        nodes = (node for each in methods.values() for method in each for node in ast.walk(method))
        self._reads = [ast.unparse(node) for node in nodes if isinstance(getattr(node, "ctx", None), ast.Load)]
        self._methods = methods
        self._assigned: set[str] = set()
        self._aliases: dict[str, str] = {}

    def through(self, name: str, *, surely: bool = True) -> Iterator[str]:
        if self._methods.get(name):
            method = self._methods[name].pop(0)
            self._assigned.update(node.arg for node in ast.walk(method) if isinstance(node, ast.arg))
            yield from self._visit(method, surely)

    def _visit(self, node: ast.AST, surely: bool, used: bool = True) -> Iterator[str]:
        """A list that is filled again only once it has run out isn't `surely` assigned."""
        if isinstance(node, ast.Call):
            yield from self._in_call(node, surely, used)
        for child in ast.iter_child_nodes(node):
            is_used = used and not isinstance(node, ast.Expr) if isinstance(child, ast.expr) else True
            yield from self._visit(child, surely and not isinstance(node, _BRANCHES), is_used)
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign) and node.value is not None:
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                if self._counts(name := ast.unparse(target), node) and self._lasts(target):
                    yield name
                if isinstance(target, ast.Name):
                    self._aliases[name] = ast.unparse(node.value)
                if surely or isinstance(target, ast.Name):
                    self._assigned.add(name)

    def _in_call(self, call: ast.Call, surely: bool, used: bool) -> Iterator[str]:
        function = call.func
        if ast.unparse(function) == "next" and call.args and self._lasts(call.args[0]):
            yield ast.unparse(call.args[0])
        elif isinstance(function, ast.Attribute) and ast.unparse(function.value) in ("self", "super()"):
            yield from self.through(function.attr, surely=surely)
        elif isinstance(function, ast.Attribute) and function.attr in ("pop", "popleft") and used:
            by_position = all(ast.unparse(each).removeprefix("-").isdecimal() for each in call.args)
            if by_position and self._lasts(function.value):
                yield ast.unparse(function.value)

    def _counts(self, name: str, assignment: ast.Assign | ast.AnnAssign | ast.AugAssign) -> bool:
        """Is it given its own value and a little more? A count that nothing else reads changes no episode."""
        if isinstance(assignment, ast.AugAssign):
            return isinstance(assignment.op, ast.Add | ast.Sub) and name in self._reads
        for node in ast.walk(assignment):
            if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub):
                left = ast.unparse(node.left)
                if self._aliases.get(left) == name or (left == name and self._reads.count(name) > 1):
                    return True
        return False

    def _lasts(self, node: ast.expr) -> bool:
        """Is it an attribute or a global that this reset hasn't set, nor what holds it?"""
        parts = ast.unparse(node).split(".")
        holders = {".".join(parts[:length]) for length in range(1, len(parts) + 1)} - {"self"}
        return all(map(str.isidentifier, parts)) and holders.isdisjoint(self._assigned)
