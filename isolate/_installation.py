"""Refuses, with the reason, where isolate can't work at all."""

from __future__ import annotations

import sys
from pathlib import Path

from isolate.errors import ConfigError


def check_installation() -> None:
    if sys.platform in ("win32", "cygwin"):
        raise ConfigError("isolate forks its workers, which Windows can't do. Run it in WSL 2: `wsl --install`.")
    if any(Path(__file__).resolve().parents[1].glob("isolate-[0-9]*.dist-info")):
        raise ConfigError(
            "PyPI's `isolate` is another project with the same import name, and it is installed over isolate-rl. Run "
            "`pip uninstall isolate isolate-rl`, and install isolate-rl again by its path."
        )
