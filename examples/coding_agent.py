"""A coding agent on a git repository: 32 rollouts at once, each with a shell, a service on port 8000 and hidden tests.

The "model" here tries a fixed list of edits. Run it with `python examples/coding_agent.py`.
"""

import asyncio
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import isolate

PYTHON = f"{sys.executable} -S"
SERVER = """
import runpy, socket
with socket.create_server(("127.0.0.1", 8000)) as server:
    while True:
        client, _ = server.accept()
        client.sendall(b"%d" % runpy.run_path("prices.py")["total"](int(client.recv(99))))
        client.close()
"""
HIDDEN_TEST = """
import socket
for count in (1, 5):
    with socket.create_connection(("127.0.0.1", 8000)) as client:
        client.sendall(b"%d" % count)
        assert int(client.recv(99)) == 3 * count
"""
EDITS = ["count - 3", "count * 3", "count // 3", "3"]


class Coder:
    def reset(self, test):
        self._test, self._shell = test, isolate.Shell()
        self._shell.service(f"{PYTHON} server.py", port=8000)
        return "A pear costs 3, and the service on port 8000 gets the total wrong. Mend it."

    def bash(self, command: str) -> str:
        """Run a command in the repository."""
        return self._shell.run(command).output

    def get_reward(self):
        return float(self._shell.run(f"{PYTHON} -c {shlex.quote(self._test)}").exit_code == 0)


async def attempt(rollouts, key, edit):
    await rollouts.call(key, "bash", {"command": f"sed -i 's|count + 3|{edit}|' prices.py && git commit -qam mend"})
    return await rollouts.finish(key)


async def main(repository, tests):
    sandbox = isolate.Sandbox(hidden=[tests])
    async with isolate.aio.Rollouts(Coder, private_cwd=repository, sandbox=sandbox) as rollouts:
        await asyncio.gather(*(rollouts.start(key, seed=1, test=tests.read_text()) for key in range(32)))
        assert "assert" not in await rollouts.call(0, "bash", {"command": f"cat {tests}"})
        await rollouts.fork(0, *(branches := [f"branch {number}" for number in range(8)]))
        for name, keys in (("rollouts", range(32)), ("branches", branches)):
            rewards = await asyncio.gather(*(attempt(rollouts, key, EDITS[n % 4]) for n, key in enumerate(keys)))
            print(f"{len(rewards)} {name}: {sum(rewards):.0f} passed")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        (repository := Path(folder, "shop")).mkdir()
        (repository / "server.py").write_text(SERVER)
        (repository / "prices.py").write_text("def total(count):\n    return count + 3\n")
        (tests := Path(folder, "test_prices.py")).write_text(HIDDEN_TEST)
        setup = "git init -q && git config user.name agent && git config user.email agent@localhost && git add ."
        subprocess.run(f"{setup} && git commit -qm start", shell=True, cwd=repository, check=True)
        asyncio.run(main(repository, tests))
        assert subprocess.check_output(["git", "log", "--format=%s"], cwd=repository) == b"start\n"
        assert "count + 3" in (repository / "prices.py").read_text()
        print("the repository is unchanged")
