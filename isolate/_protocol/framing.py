"""Messages on a stream socket: each is a four-byte length and that many bytes."""

from __future__ import annotations

import socket
import struct

import msgspec

from isolate._protocol.messages import MAX_MESSAGE
from isolate.errors import ProtocolError

_FIRST_READ = 448  # Python's own allocator serves this much, and most calls fit
_LARGEST_READ = 4 << 20

#: A send to a peer that has gone is to raise, whatever the process does with SIGPIPE.
QUIETLY = getattr(socket, "MSG_NOSIGNAL", 0)
LENGTH = struct.Struct("<I")
_encode = msgspec.msgpack.Encoder().encode


def frame(message: object) -> bytes:
    data = _encode(message)
    return LENGTH.pack(len(data)) + data


class Frames:
    """Cuts received bytes into messages."""

    def __init__(self) -> None:
        self._parts: list[bytes | memoryview] = []
        self._have = 0
        self._need = LENGTH.size
        #: How much to ask of the next `recv`.
        self.want = _FIRST_READ

    @property
    def has_part(self) -> bool:
        return bool(self._have)

    def feed(self, data: bytes) -> list[memoryview]:
        if not self._have:
            if len(data) > 4 and LENGTH.unpack_from(data)[0] == len(data) - 4:
                return [memoryview(data)[4:]]
        elif self._have + len(data) >= self._need:
            data = b"".join([*self._parts, data])
            self._parts, self._have = [], 0
        else:
            self._parts.append(data)
            self._have += len(data)
            return []
        messages = []
        rest = memoryview(data)
        self._need = LENGTH.size
        while len(rest) >= LENGTH.size:
            end = LENGTH.size + LENGTH.unpack_from(rest)[0]
            if end > MAX_MESSAGE:
                raise ProtocolError(f"A frame of {end} bytes is past the limit of {MAX_MESSAGE}.")
            # A peer's messages tend to be alike in size, so the next one will come in one piece.
            self.want = max(self.want, min(2 * end, _LARGEST_READ))
            if len(rest) < end:
                self._need = end
                break
            messages.append(rest[LENGTH.size : end])
            rest = rest[end:]
        if rest:
            self._parts, self._have = [rest], len(rest)
        return messages
