"""Runs isolate beside its peers, and writes the figures as JSON, as tables and as plots."""

from __future__ import annotations

import argparse
import itertools
import json
import logging
import os
import subprocess
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bench.machine import machine
from bench.offline import offline

# Crowds come last, since a machine may stay slow for a while after thousands of processes.
PARTS = ("loops", "sandbox", "local", "ray", "crowds")
ON_RAY = ("bandit", "5 ms")  # the cost of a call, and work that hides it
CROWDS = [("bandit", "isolate"), ("bandit", "lean floor"), ("cartpole", "isolate")]

Figures = dict[str, Any]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a little of everything, to show that it works")
    parser.add_argument("--out", type=Path, default=Path("bench/out"))
    parser.add_argument("--part", choices=PARTS, help="measure only this, and keep the others' figures in --out")
    parser.add_argument("--work", nargs="+", help="measure only the throughput of these, and write nothing")
    parser.add_argument("--sessions", nargs="+", type=int, default=[1, 16, 256])
    parser.add_argument("--repeats", type=int, default=15, help="at 16 sessions, where the targets are set")
    options = parser.parse_args()
    if max(options.sessions) > 256:
        parser.error("above 256 sessions, the peers don't fit in memory. Use --part crowds")
    if options.part:
        _measure(options)
        return
    for part in PARTS:  # each in a process of its own, so that it has the memory and the processors to itself
        subprocess.run([sys.executable, "-m", "bench", *sys.argv[1:], "--part", part], check=True)
    if not options.work:
        print((options.out / "results.md").read_text(encoding="utf-8"))


def _measure(options: argparse.Namespace) -> None:
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", GRADIO_ANALYTICS_ENABLED="0", OPENBLAS_NUM_THREADS="1")
    if "BENCH_OFFLINE" not in os.environ:
        _fetch_word_lists()
        if options.part == "ray":
            command = offline(sys.executable, "-m", "bench", *sys.argv[1:])
            os.execvpe(command[0], command, {**os.environ, "BENCH_OFFLINE": "1"})
    os.environ["PYTHONPATH"] = str(Path(__file__).resolve().parents[1])
    warnings.simplefilter("ignore")
    logging.getLogger("isolate").setLevel(logging.ERROR)

    parts = {"loops": _in_loops, "sandbox": _in_sandboxes, "local": _on_one_machine, "ray": _on_ray, "crowds": _crowds}
    results: Figures = {"machine": machine(), "is_finished": False}
    for figures in parts[options.part](options):
        results |= figures
        _write(options, results)
    _write(options, results | {"is_finished": True})


def _write(options: argparse.Namespace, results: Figures) -> None:
    """A run takes an hour, so each figure is written as soon as it is known."""
    from bench import report

    if not options.work:
        options.out.mkdir(parents=True, exist_ok=True)
        (options.out / f"{options.part}.json").write_text(json.dumps(results, indent=1) + "\n")
        if results["is_finished"]:
            report.write(options.out)


def _in_loops(options: argparse.Namespace) -> Iterator[Figures]:
    from bench import loops

    if not options.work:
        yield {"loops": loops.figures(_scale(options))}


def _in_sandboxes(options: argparse.Namespace) -> Iterator[Figures]:
    from bench import sandbox

    if not options.work:
        yield {"figures": sandbox.figures(_scale(options))}


def _on_one_machine(options: argparse.Namespace) -> Iterator[Figures]:
    from bench import costs, features, snapshots
    from bench.rig import Rig

    scale = _scale(options)
    if not options.work:
        floors = subprocess.run([sys.executable, "-m", "bench.floors", str(scale)], check=True, stdout=subprocess.PIPE)
        yield {"floors": json.loads(floors.stdout)}
        of_features = features.renewal(scale) | features.objects(scale) | features.runs(scale)
        yield {"features": of_features | features.opening_objects(scale)}
        yield {"snapshots": snapshots.figures(scale)}
        yield {"lifecycle": costs.lifecycle(scale)}
    with Rig() as rig:
        if not options.work:
            yield {"opening": costs.opening(rig, *_counts(options))}
            yield {"tail": costs.tail(rig, 5 * scale)}
        yield from _throughput(rig, options, _cells(options), ray=False)


def _crowds(options: argparse.Namespace) -> Iterator[Figures]:
    from bench import costs, throughput
    from bench.rig import Rig

    if options.work:
        return
    rows, scale = list[Figures](), _scale(options)
    for count, (name, runner) in itertools.product((2, 8) if options.quick else (256, 2000), CROWDS):
        with Rig() as rig:  # two crowds don't fit in memory together
            rows += throughput.measure(rig, name, count, [runner], 1 if options.quick else 5, scale)
        yield {"throughput": rows}
    yield {"opening": costs.crowd(int(2000 * scale))}


def _on_ray(options: argparse.Namespace) -> Iterator[Figures]:
    from bench import costs, features
    from bench.rig import Rig

    with Rig() as rig:
        yield from _throughput(rig, options, [cell for cell in _cells(options) if cell[0] in ON_RAY], ray=True)
        if not options.work:
            yield {"opening": costs.opening_on_ray(rig, *_counts(options))}
            yield {"method": features.method_on_ray(_scale(options))}


def _throughput(rig: Any, options: argparse.Namespace, cells: list[tuple[str, int]], *, ray: bool) -> Iterator[Figures]:
    from bench import throughput

    rows = []
    for name, count in cells:
        if chosen := throughput.runners_for(name, 16 if options.quick else count, ray=ray):
            repeats = 1 if options.quick else options.repeats if count == 16 and not ray else 5
            for row in throughput.measure(rig, name, count, chosen, repeats, _scale(options)):
                print("{work}, {sessions} sessions, {runner}: {median:,.0f} steps/s".format_map(row), file=sys.stderr)
                rows.append(row)
            yield {"throughput": rows}


def _cells(options: argparse.Namespace) -> list[tuple[str, int]]:
    from bench.work import WORKS

    if options.quick:  # each peer takes seconds over each Wordle that it builds
        return [(name, 2) for name in options.work or WORKS if name not in ("wordle", "connectfour")]
    return [(name, count) for count in sorted(options.sessions) for name in options.work or WORKS]


def _scale(options: argparse.Namespace) -> float:
    return 0.02 if options.quick else 1.0


def _counts(options: argparse.Namespace) -> tuple[int, int]:
    """How many sessions to open of a slow peer, and of isolate."""
    return (1, 2) if options.quick else (3, 64)


def _fetch_word_lists() -> None:
    """Download NLTK's data if it is missing, while there is a network and before any runner is timed."""
    import nltk

    from workers.simulators import nltk_data

    nltk_data.download_only_if_missing()
    nltk.download(["words", "averaged_perceptron_tagger_eng"])


if __name__ == "__main__":
    main()
