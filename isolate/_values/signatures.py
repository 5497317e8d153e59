"""Signatures, without evaluating annotations that Python 3.14 has left for later and that may name nothing."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from typing import Any


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)


def takes(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> bool:
    try:
        signature_of(function).bind(*args, **kwargs)
    except (TypeError, ValueError):
        return False
    return True


def accepted(function: Callable[..., Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return those of the keywords that it has a parameter for."""
    parameters = signature_of(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return kwargs
    return {name: value for name, value in kwargs.items() if name in parameters}
