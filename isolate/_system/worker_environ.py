"""The script, module path and variables that workers start with."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from isolate._protocol.messages import Recipe

_PACKAGE = Path(__file__).resolve().parents[1]
#: The script that starts a template. It is run by path, never imported. A wheel has it inside the package.
BOOT = str((_PACKAGE / "_workers" if (_PACKAGE / "_workers").is_dir() else _PACKAGE.parent / "workers") / "boot.py")

# A process with a thread can't be forked, and these libraries start idle ones as they are imported.
_NO_IDLE_THREADS = {
    "JE_ARROW_MALLOC_CONF": "background_thread:false",
    "_RJEM_MALLOC_CONF": "background_thread:false",
    "OPENCV_FOR_THREADS_NUM": "1",
    "TOKENIZERS_PARALLELISM": "false",
}
# These change all the time and mean nothing to an environment, so they are no reason for a new template.
_NOISE = ("PYTEST_CURRENT_TEST", "OLDPWD", "_")
_ENVIRON = {
    "PYTHONHASHSEED": "0",
    "MALLOC_ARENA_MAX": "1",
    # Or else each large observation's buffers are mapped, faulted in and given back at every step.
    "MALLOC_MMAP_THRESHOLD_": str(4 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(8 << 20),
    "ISOLATE_WORKER": "1",
    **_NO_IDLE_THREADS,
    **{f"{name}_NUM_THREADS": "1" for name in ("OMP", "OPENBLAS", "MKL", "NUMEXPR", "BLIS")},
}


def module_path(entries: Iterable[str], *, foreign: bool) -> tuple[str, ...]:
    """Return a module path for workers. A `foreign` interpreter gets none of this one's own libraries."""
    libraries = tuple(os.path.join(prefix, sys.platlibdir, "python") for prefix in (sys.prefix, sys.base_prefix))
    paths = (os.path.abspath(entry) for entry in entries if isinstance(entry, str))
    return tuple(
        path
        for path in dict.fromkeys(paths)
        if not (foreign and (path.startswith(libraries) or re.search("(site|dist)-packages", path)))
    )


def changes_since(earlier: dict[str, str]) -> dict[str, str | None]:
    """Return the variables that this process has set or removed."""
    now = dict(os.environ)
    changed = (name for name in sorted({*now, *earlier}) if now.get(name) != earlier.get(name))
    return {name: now.get(name) for name in changed if name not in _NOISE}


def relocated(recipe: Recipe, path: Iterable[str], cwd: str, arguments: str) -> Recipe:
    """Return a journal's recipe for this machine: modules from `path` first, then the recorded ones."""
    recorded = recipe.path or ()
    merged = tuple(dict.fromkeys([*module_path(path, foreign=recipe.python is not None), *recorded]))
    return replace(
        recipe,
        path=recipe.path if set(merged) == set(recorded) else merged,  # the same order shares a template
        cwd=recipe.cwd if recipe.cwd and os.path.isdir(recipe.cwd) else cwd,
        stored_in=arguments if recipe.stored else None,
    )


def variables(recipe: Recipe) -> dict[str, str]:
    ours_alone = () if recipe.python is None else ("PYTHONPATH", "PYTHONHOME")
    hosts = {**os.environ, **recipe.host_environ}
    kept = {name: text for name, text in hosts.items() if text is not None and name not in ours_alone}
    kept.pop("ISOLATE_SLOT", None)
    return kept | _ENVIRON | recipe.environ
