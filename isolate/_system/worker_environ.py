"""The script, module path and variables that workers start with."""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from isolate._protocol.messages import EncodedSpec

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
#: The variable that names those which a sandbox withholds.
WITHHELD = "ISOLATE_WITHHELD"
_SECRET = re.compile(r"(?i)(KEYS?|TOKEN|AUTH|_PAT|_PASS|_PWD|_DSN)(_|\d|$)|SECRET|PASSW|PASSPHRASE|CREDENTIAL|COOKIE")
_ENVIRON = {
    "PYTHONHASHSEED": "0",
    "MALLOC_ARENA_MAX": "1",
    # Or else each large observation's buffers are mapped, faulted in and given back at every step.
    "MALLOC_MMAP_THRESHOLD_": str(4 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(8 << 20),
    "ISOLATE_WORKER": "1",
    **_NO_IDLE_THREADS,
    "VECLIB_MAXIMUM_THREADS": "1",
    **{f"{name}_NUM_THREADS": "1" for name in ("OMP", "OPENBLAS", "MKL", "NUMEXPR", "BLIS")},
}


def module_path(entries: Iterable[str], *, foreign: bool) -> tuple[str, ...]:
    """Return a module path for workers. A `foreign` interpreter gets none of this one's own libraries."""
    return _module_path(tuple(entry for entry in entries if isinstance(entry, str)), os.getcwd(), foreign)


@functools.lru_cache(maxsize=8)
def _module_path(entries: tuple[str, ...], cwd: str, foreign: bool) -> tuple[str, ...]:
    libraries = tuple(os.path.join(prefix, sys.platlibdir, "python") for prefix in (sys.prefix, sys.base_prefix))
    paths = (os.path.normpath(os.path.join(cwd, entry)) for entry in entries)
    return tuple(
        path
        for path in dict.fromkeys(paths)
        if not (foreign and (path.startswith(libraries) or re.search("(site|dist)-packages", path)))
    )


class Variables:
    """This process's environment variables, as they were when this was made."""

    def __init__(self) -> None:
        self._earlier = dict(os.environ)
        self._latest: tuple[dict[bytes, bytes], dict[str, str | None]] = {}, {}

    def changes(self) -> dict[str, str | None]:
        """Return those that have been set or removed since. Every open asks, so only the raw table is compared."""
        if (raw := vars(os.environ)["_data"]) != self._latest[0]:
            raw, now = raw.copy(), dict(os.environ)
            changed = (name for name in sorted({*now, *self._earlier}) if now.get(name) != self._earlier.get(name))
            self._latest = raw, {name: now.get(name) for name in changed if name not in _NOISE}
        return self._latest[1]


def relocated(spec: EncodedSpec, path: Iterable[str], cwd: str, arguments: str) -> EncodedSpec:
    """Return a journal's spec for this machine: modules from `path` first, then the recorded ones."""
    recorded = spec.path or ()
    merged = tuple(dict.fromkeys([*module_path(path, foreign=spec.python is not None), *recorded]))
    return replace(
        spec,
        path=spec.path if set(merged) == set(recorded) else merged,  # the same order shares a template
        cwd=spec.cwd if spec.cwd and os.path.isdir(spec.cwd) else cwd,
        stored_in=arguments if spec.stored else None,
    )


def variables(spec: EncodedSpec) -> dict[str, str]:
    ours_alone = () if spec.python is None else ("PYTHONPATH", "PYTHONHOME")
    hosts = {**os.environ, **spec.host_environ}
    kept = {name: text for name, text in hosts.items() if text is not None and name not in ours_alone}
    kept.pop("ISOLATE_SLOT", None)
    if spec.sandbox is not None:
        withheld = sorted(name for name in kept if is_secret(name) and name not in (*spec.sandbox.keep, *spec.environ))
        kept = {name: text for name, text in kept.items() if name not in withheld} | {WITHHELD: " ".join(withheld)}
    return kept | _ENVIRON | spec.environ


def is_secret(name: str) -> bool:
    return bool(_SECRET.search(name)) and not name.startswith(("ISOLATE_AUTHKEY", "GIT_CONFIG_KEY_"))


def stamp_of(path: str) -> tuple[int, int] | None:
    """Return what changes when a source file is edited."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size
