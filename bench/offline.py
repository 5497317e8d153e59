"""Ray probes outside addresses as it starts, so whatever starts it gets a network with only loopback."""

from __future__ import annotations

import os


def offline(*words: object) -> list[str]:
    """Return the command that runs these words in such a network."""
    flags = "-n" if os.geteuid() == 0 else "-rn"
    return ["unshare", flags, "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *map(str, words)]
