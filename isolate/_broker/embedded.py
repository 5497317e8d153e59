"""The script of an embedded broker. Its one argument is a connection to the host."""

import asyncio
import contextlib
import os
import sys
from pathlib import Path


def main() -> None:
    if (root := str(Path(__file__).resolve().parents[2])) not in sys.path:
        sys.path.insert(0, root)  # the host runs isolate from a checkout, and we must be the same code
    import msgspec
    from multiprocess.connection import Connection

    from isolate._broker.service import serve
    from isolate._files.settings import Embedding
    from isolate._protocol.failures import failure_of
    from isolate._system.trees import remove_tree
    from isolate.errors import IsolateError

    with Connection(int(sys.argv[1])) as host:
        embedding = msgspec.msgpack.decode(host.recv_bytes(), type=Embedding)

        def tell(report: object) -> None:
            with contextlib.suppress(OSError):
                host.send_bytes(msgspec.msgpack.encode(report))

        try:
            asyncio.run(serve(embedding.settings, embedding.folder, embedding.sockets, tell, embedding))
        except IsolateError as error:
            tell(failure_of(error))
        finally:
            if embedding.host != os.getppid():  # or else the host may start another broker there
                for folder in (embedding.folder, embedding.sockets):
                    remove_tree(folder)


if __name__ == "__main__":
    main()
