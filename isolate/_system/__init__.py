"""The operating system. `system` is one small interface to it, whose implementation is chosen once, here."""

import os

from isolate._system.linux import Linux
from isolate._system.posix import Posix

__all__ = ["system"]

system: Posix = Linux() if not os.environ.get("ISOLATE_PORTABLE") and Linux.available() else Posix()
