"""Tiny environments, each with one habit."""

import asyncio
import ctypes
import dataclasses
import mmap
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from datetime import datetime
from pathlib import Path

import numpy as np


def fault(kind):
    print(f"last words before {kind}", file=sys.stderr)
    if kind == "raise":
        raise ValueError("asked to")
    if kind == "segfault":
        ctypes.string_at(0)
    if kind == "os._exit":
        os._exit(7)
    if kind == "sys.exit":
        sys.exit(3)
    if kind == "oom-kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if kind == "hang":
        sum(range(10**15))  # in C, with the GIL held


LOCK = threading.Lock()
FAULTS = ("raise", "segfault", "os._exit", "sys.exit", "oom-kill", "hang")
if "FAULT_AT_IMPORT" in os.environ:
    fault(os.environ["FAULT_AT_IMPORT"])
if "FOLDER_AT_IMPORT" in os.environ:
    FOLDER = tempfile.mkdtemp()


class Base:
    def observe(self, action=None):
        return 0

    def reset(self, seed=None, **kwargs):
        return self.observe(), kwargs

    def step(self, action):
        return self.observe(action), 1.0, isinstance(action, str) and action == "end", False, {}


class Draws(Base):
    """Drops its seed, and draws from both global generators. Some actions are faults or chores."""

    def __init__(self, moment=None, kind=None):
        self.moment, self.kind, self.bonus, self.taken = moment, kind, 0, []
        self.at("construct")

    def at(self, moment):
        if moment == self.moment:
            fault(self.kind)

    def reset(self, seed=None, **kwargs):
        self.at("reset")
        return super().reset(**kwargs)

    def observe(self, action=None):
        drawn = random.random() + self.bonus, float(np.random.random())
        if action in FAULTS:
            fault(action)
        if isinstance(action, tuple):
            getattr(self, action[0])(*action[1:])
        self.taken.append(action)
        return drawn

    def close(self):
        self.at("close")

    def roll(self, sides=10**6):
        return random.randrange(sides)

    def sleep(self, seconds):
        time.sleep(seconds)

    def hold(self, folder):
        """Say that the step has begun, and stay in it until told."""
        Path(folder, "begun").touch()
        while not Path(folder, "go").exists():
            time.sleep(0.005)

    def note(self, path):
        with open(path, "a") as file:
            file.write("x")

    def allocate(self, size):
        self.ballast = bytearray(size)

    def shout(self, size):
        print("x" * size)
        os.write(2, b"y" * size)

    def spawn(self):
        """Start a child, and a daemon that leaves the process group."""
        nap = [sys.executable, "-S", "-c", "import time; time.sleep(600)"]
        self.children = [subprocess.Popen(nap), subprocess.Popen(nap, start_new_session=True)]
        return [child.pid for child in self.children]

    def die_at(self, moment, marker):
        """Once only, be killed just before, in or just after the journal's next append."""
        if not os.path.exists(marker):
            Path(marker).touch()
            writer = sys.modules["isolate._journal.writer"]
            append = writer.Writer.append

            def append_and_die(self, record):
                if moment == "in the append":
                    writer.WHOLE = 0  # so all of it is stored, but for the byte that comes last
                if moment != "before append":
                    append(self, record)
                os.kill(os.getpid(), signal.SIGKILL)

            writer.Writer.append = append_and_die


class Echo(Base):
    def observe(self, action=None):
        return eval(action[5:]) if isinstance(action, str) and action.startswith("eval:") else action


class Process(Base):
    def observe(self, action=None):
        if action == "meddle":
            signal.signal(signal.SIGALRM, lambda *_: None)
            signal.alarm(100)
            os.chdir("/")
            asyncio.run(asyncio.sleep(0))
        return os.getcwd(), signal.getitimer(signal.ITIMER_REAL)[0] > 0


class Holding(Draws):
    """Holds something that can't be pickled, and that a fork may not share."""

    def __init__(self, what):
        super().__init__()
        self.generator = (n for n in range(9))
        if what == "thread":
            threading.Thread(target=time.sleep, args=(600,), daemon=True).start()
        elif what == "file":
            self.file = open(__file__)  # noqa: SIM115
        elif what == "child":
            self.spawn()
        elif what == "temporary file":
            Path(tempfile.gettempdir(), "level").touch()
        elif what == "shared memory":
            self.memory = mmap.mmap(-1, 4096)


class Seeded(Base):
    def reset(self, seed=None, **kwargs):
        self.rng = random.Random(seed)
        return super().reset(**kwargs)

    def observe(self, action=None):
        return {"own": self.rng.random(), "extra": self.extra()}

    def extra(self):
        return 0


class CopiesState(Base):
    def __init__(self):
        self.rng = random.Random()
        self.rng.setstate(random.getstate())

    def observe(self, action=None):
        return self.rng.random()


class LocalClass(Base):
    def observe(self, action=None):
        class Seen:
            value = 1

        return Seen()


class Constant(Base):
    pass


class GlobalRandom(Seeded):
    def extra(self):
        return random.random()


class GlobalNumpy(Seeded):
    def extra(self):
        return np.random.random()


class DrawingConstructor(Seeded):
    def __init__(self):
        self.level = random.random()

    def extra(self):
        return self.level


class HashOrder(Seeded):
    def extra(self):
        return list(set("abcdefghijklmnop"))


class History(Seeded):
    resets = []  # noqa: RUF012

    def reset(self, seed=None, **kwargs):
        self.resets.append(seed)
        return super().reset(seed, **kwargs)

    def extra(self):
        return len(self.resets)


class Buffer(Seeded):
    buffer = np.zeros(3)

    def observe(self, action=None):
        self.buffer[:] = self.rng.random()
        return self.buffer


class Clock(Seeded):
    def extra(self):
        return time.time()


class Day(Seeded):
    def extra(self):
        return time.time() // 86400


class Weekday(Seeded):
    def extra(self):
        return datetime.now().strftime("%A")


class Year(Seeded):
    def extra(self):
        return time.strftime("%Y")


class Entropy(Seeded):
    def extra(self):
        return np.random.default_rng().random()


class Uuid(Seeded):
    def extra(self):
        return str(uuid.uuid4())


class Addresses(Seeded):
    def extra(self):
        cards = [object() for _ in range(30)]
        return [cards.index(card) for card in sorted(cards, key=id)]


class Hangs(Seeded):
    def step(self, action):
        fault("hang")


class Drifts(Seeded):
    """Shows the content of a file, which a replay may find changed."""

    def __init__(self, path):
        self.path = path

    def step(self, action):
        return 0, 0.0, False, False, {"file": Path(self.path).read_text() if action == "read" else None}


class CRand(Base):
    def observe(self, action=None):
        libc = ctypes.CDLL(None)
        return libc.rand(), libc.random()


class Evaluates(Base):
    """Each observation is what its expression gives. `setup` runs in the constructor."""

    def __init__(self, show="0", setup=""):
        self.show, self.names = show, {**globals(), "self": self}
        exec(setup, self.names)

    def observe(self, action=None):
        return eval(self.show if action in (None, "go", "end") else action, self.names)


class Repl:
    """A tool that runs code."""

    def __init__(self, greeting="ready", /, **names):
        self.greeting, self._names = greeting, {"fault": fault, "time": time, "os": os, **names}

    def reset(self, seed=None, **row):
        """Begin again."""
        if row.get("fault"):
            fault(row["fault"])
        self.secret, self.reward = random.random(), 0.5
        return self.greeting

    def run(self, code: str) -> str:
        """Run Python.

        Args:
            code: What to run.
        """
        exec(code, self._names)
        return repr(self._names.get("x"))

    async def later(self, folder: str) -> float:
        """Wait for another instance, and draw.

        Args:
            folder: Where they meet.
        """
        Path(folder, str(os.getpid())).touch()
        while len(os.listdir(folder)) < 2:
            await asyncio.sleep(0.005)
        return random.random()

    def get_reward(self) -> float:
        if self._names.get("x") == "crash the grader":
            fault("segfault")
        return 1.0


@dataclasses.dataclass(frozen=True)
class Judge:
    name: str = "judge"
    _key: str = "sk-made-up"

    def _reveal(self):
        return self._key


def judged_game():
    import textarena

    env = textarena.make("TicTacToe-v0")
    env._key, env.answer, env.env_id = "sk-made-up", "sk-made-up", Judge()
    return env
