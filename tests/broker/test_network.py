"""The link between a client and its broker goes down in the middle of a step, and comes back."""

import contextlib
import os
import select
import socket
import subprocess
import sys
import threading

import pytest

from tests.support import EVERYTHING, Served, command, namespaces_work, wait_until

CLIENT = """if True:
    import isolate, sys
    from tests.support import play, tiny
    address, folder = sys.argv[1:]
    with isolate.connect(address, f"{folder}/keys/client.key", timeout=120) as client:
        session = client.open(tiny("Draws"))
        undisturbed = play(session, 1, ["go"] * 3)
        print(play(session, 1, ["go", ("hold", folder), "go"]) == undisturbed, len(session.get("taken")))
"""


def ip(*words):
    return subprocess.run(["ip", *map(str, words)], check=True, capture_output=True, text=True).stdout


@contextlib.contextmanager
def two_namespaces(flags):
    near, far = (f"isolate-test-{os.getpid()}-{end}" for end in ("near", "far"))
    with contextlib.ExitStack() as stack:
        for name in (near, far):
            ip("netns", "add", name)
            stack.callback(ip, "netns", "delete", name)
        ip("-n", near, "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", far)
        for number, name in enumerate((near, far), 1):
            ip("-n", name, "address", "add", f"10.77.0.{number}/24", "dev", "wire")
            ip("-n", name, "link", "set", "wire", "up")
        words = [
            "ip",
            "netns",
            "exec",
            far,
            sys.executable,
            "-m",
            "isolate",
            "serve",
            "--bind",
            "tcp://10.77.0.2:5555",
            *flags,
        ]
        broker = stack.enter_context(subprocess.Popen(words, stdout=subprocess.PIPE))
        stack.callback(broker.terminate)
        broker.stdout.readline()

        def switch(up):
            ip("-n", near, "link", "set", "wire", "up" if up else "down")
            if not up:  # until the client has given that connection up
                wait_until(lambda: "ESTAB" not in ip("netns", "exec", near, "ss", "-tn"))

        yield ["ip", "netns", "exec", near], "tcp://10.77.0.2:5555", switch


@contextlib.contextmanager
def a_relay(flags):
    up, stop, cut = threading.Event(), threading.Event(), threading.Event()

    def relay(listener, port):
        while not stop.is_set():
            if up.wait(0.05) and select.select([listener], [], [], 0.05)[0]:
                with (
                    listener.accept()[0] as one,
                    socket.create_connection(("127.0.0.1", port)) as other,
                    contextlib.suppress(OSError),
                ):
                    while up.is_set():
                        for source in select.select([one, other], [], [], 0.05)[0]:
                            if not (data := source.recv(1 << 16)):
                                raise ConnectionResetError
                            (other if source is one else one).sendall(data)
                cut.set()

    with Served(*flags) as served, socket.create_server(("127.0.0.1", 0)) as listener:
        up.set()
        (thread := threading.Thread(target=relay, args=(listener, int(served.address.rpartition(":")[2])))).start()
        try:
            yield (
                [],
                f"tcp://127.0.0.1:{listener.getsockname()[1]}",
                lambda on: up.set() if on else (up.clear(), cut.wait(60)),
            )
        finally:
            up.clear(), stop.set(), thread.join()


@pytest.mark.full
@pytest.mark.parametrize("network", [two_namespaces, a_relay] if os.geteuid() == 0 and namespaces_work() else [a_relay])
def test_the_trajectory_is_unchanged(tmp_path, network):
    assert command("keygen", cwd=tmp_path).returncode == 0
    with network([*EVERYTHING, "--keys", str(tmp_path / "keys")]) as (prefix, address, switch):  # noqa: SIM117
        with subprocess.Popen(
            [*prefix, sys.executable, "-c", CLIENT, address, tmp_path], stdout=subprocess.PIPE, text=True
        ) as client:
            wait_until((tmp_path / "begun").exists)
            switch(False)
            (tmp_path / "go").touch()
            switch(True)
            assert client.stdout.read() == "True 4\n"
