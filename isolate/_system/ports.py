"""Whether anything listens on a port."""

from __future__ import annotations

import contextlib
import os
import socket


def listens(pid: int, port: int, *, udp: bool = False) -> bool:
    """In that process's network. A connection wouldn't tell, as a sandbox passes it on to the host's."""
    if not os.path.exists(f"/proc/{pid}/net/tcp"):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0
    for table in ("udp", "udp6") if udp else ("tcp", "tcp6"):
        with contextlib.suppress(FileNotFoundError), open(f"/proc/{pid}/net/{table}", "rb") as rows:
            next(rows)
            for row in rows:
                _, address, _, state, _ = row.split(maxsplit=4)
                if not udp and state != b"0A":
                    break  # those that listen come first
                if address.endswith(b":%04X" % port):
                    return True
    return False
