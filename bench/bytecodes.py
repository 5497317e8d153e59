"""How much of isolate's own Python a CartPole step runs. Load doesn't change that: `python -m bench.bytecodes`."""

from __future__ import annotations

import collections
import os
import sys
from typing import Any

import gymnasium
import numpy as np

import isolate

_ROOT = os.path.dirname(os.path.dirname(isolate.__file__))
_OURS = (os.path.dirname(isolate.__file__) + os.sep, os.path.join(_ROOT, "workers", ""))


class Tracer(collections.Counter[str]):
    def __call__(self, frame: Any, event: str, argument: Any) -> Any:
        if not frame.f_code.co_filename.startswith(_OURS):
            return None
        frame.f_trace_opcodes = True
        self[frame.f_code.co_qualname] += event == "opcode"
        return self


class Traced(gymnasium.Wrapper):
    def __init__(self) -> None:
        super().__init__(gymnasium.make("CartPole-v1"))

    def begin(self) -> None:
        sys.settrace(tracer := Tracer())
        self._tracer, frame = tracer, sys._getframe()
        while frame := frame.f_back:  # the worker's loop is under way already
            frame.f_trace = tracer(frame, "call", None)

    def end(self) -> dict[str, int]:
        sys.settrace(None)
        return dict(self._tracer)


def by_function() -> dict[str, dict[str, float]]:
    """Each count is the difference between a long run and a short one, so the calls that bracket them drop out."""
    with isolate.Runtime() as runtime, runtime.open(isolate.Spec(Traced, replayable=True)) as session:
        envs = isolate.gym.make_vec("CartPole-v1", 16, runtime=runtime)

        def in_worker(steps: int) -> collections.Counter[str]:
            session.reset(1), session.step(np.int64(0)), session.step(np.int64(1)), session.call("begin")
            for number in range(steps):
                session.step(np.int64(number % 2))
            return collections.Counter(session.call("end"))

        def in_client(steps: int) -> collections.Counter[str]:
            envs.reset(seed=1), envs.step(np.ones(16, int))
            sys.settrace(tracer := Tracer())
            for number in range(steps):
                envs.step(np.full(16, number % 2))
            sys.settrace(None)
            return tracer

        return {
            side: {name: count / (steps * each) for name, count in (run(2 + steps) - run(2)).most_common()}
            for side, run, each, steps in (("the worker", in_worker, 1, 24), ("the vector's client", in_client, 16, 8))
        }


def figures() -> dict[str, float]:
    return {f"bytecodes in {side} (count)": sum(counts.values()) for side, counts in by_function().items()}


if __name__ == "__main__":
    for side, counts in by_function().items():
        print(f"{side}: {sum(counts.values()):.0f}", *(f"{n:8.1f} {name}" for name, n in counts.items()), sep="\n")
