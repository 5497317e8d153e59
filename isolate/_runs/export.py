"""Writes a run's episodes to a file of JSON lines or Parquet, a row for each, whole or not at all."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import os
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

from msgspec.structs import asdict

from isolate._protocol.failures import as_unicode
from isolate._runs.episodes import StoredEpisode
from isolate._runs.messages import messages_of
from isolate._runs.transcript import as_number
from isolate._values.plain import as_json
from isolate.errors import ConfigError, EncodeError, JournalError

Row = dict[str, Any]

_FIELDS = ("episode_id", "target", "seed", "tags", "parent", "started", "steps", "reward", "outcome")
_IN_ORDER_BYTES, _HEAD_BYTES = 4 << 20, 10 << 20  # of a file of JSON lines
_GROUP_BYTES = 8 << 20  # of a Parquet row group, which is all that is held at once


def summary_of(episode: StoredEpisode) -> Row:
    row = {name: getattr(episode, name) for name in _FIELDS}
    row["reward"] = episode.reward if math.isfinite(episode.reward or 0.0) else None
    return {**row, "errors": list(episode.errors), "crashes": [asdict(crash) for crash in episode.crashes]}


def export(
    episodes: Iterable[StoredEpisode],
    path: str,
    on_problem: Callable[[str], None],
    *,
    overwrite: bool,
    messages: bool = False,
    arguments: bool = False,
) -> int:
    """Return the number of rows. An episode that can't be read is reported, and left out."""

    def rows() -> Iterator[Row]:
        for episode in episodes:
            try:
                row = _row(episode, messages, arguments)
            except (EncodeError, JournalError, RecursionError) as error:
                on_problem(f"The episode {episode.episode_id!r} is left out: {error}")
            else:
                next(count)
                yield row

    write = {".jsonl": _write_json_lines, ".parquet": _write_parquet}.get(os.path.splitext(path)[1].lower())
    if write is None:
        raise ConfigError(f"{path!r} must end in .jsonl or .parquet.")
    exists = ConfigError(f"{path!r} exists. Pass --force to overwrite it.")
    if os.path.lexists(path) and not overwrite:
        raise exists
    draft, count = os.path.join(os.path.dirname(path), f".isolate-export-{secrets.token_hex(4)}"), itertools.count()
    try:
        with open(draft, "xb") as file:
            write(rows(), file)
        if os.path.lexists(path) and not overwrite:
            raise exists
        os.replace(draft, path)
    except OSError as error:
        raise ConfigError(f"{path!r} can't be written: {error.strerror}.") from None
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft)
    return next(count)


def _row(episode: StoredEpisode, messages: bool, arguments: bool) -> Row:
    turns = list(episode.transcript())
    row = summary_of(episode) | {
        "task": as_json(episode.task),
        "branched_at": episode.branches[-1].step if episode.branches else None,
    }
    row |= {"note": episode.note, "transcript": [as_json(asdict(turn)) for turn in turns]}
    if messages:  # a chat without what the agent saw would teach it nonsense
        row["messages"] = None if episode.note else messages_of(episode, turns)
    return row | ({"arguments": as_json(episode.arguments())} if arguments else {})


def _write_json_lines(rows: Iterator[Row], file: IO[bytes]) -> None:
    """`datasets` takes a file's types from its first 10 MB, so a later row that brings a new one is moved up there."""
    known: set[tuple[str, type]] = set()
    with tempfile.TemporaryFile(dir=os.path.dirname(file.name) or ".") as rest:
        for row in rows:
            types = set(_types_in(row)) if file.tell() < _HEAD_BYTES else known
            is_early = file.tell() < _IN_ORDER_BYTES
            (file if is_early or not types <= known else rest).write(f"{_as_text(row)}\n".encode())
            known |= types
        rest.seek(0)
        shutil.copyfileobj(rest, file)


def _types_in(value: Any, path: str = "") -> Iterator[tuple[str, type]]:
    yield path, type(value)
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _types_in(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value if path in (".transcript", ".messages") else value[:1]:  # an array's items are all alike
            yield from _types_in(item, f"{path}[]")


def _write_parquet(rows: Iterator[Row], file: IO[bytes]) -> None:
    """A column has one type, so what varies from one environment to the next is text: as it is, or else as JSON."""
    import pyarrow as pa
    from pyarrow import parquet

    text, number, flag = pa.string(), pa.float64(), pa.bool_()
    turn = {
        "action": text,
        "observation": text,
        "reward": number,
        "terminated": flag,
        "truncated": flag,
        "info": text,
        "error": text,
    }
    columns = {
        "episode_id": text,
        "target": text,
        "seed": pa.uint64(),
        "tags": text,
        "parent": text,
        "started": number,
        "steps": pa.int64(),
        "reward": number,
        "outcome": text,
        "note": text,
        "errors": pa.list_(text),
        "crashes": pa.list_(pa.struct({"cause": text, "command": text})),
        "transcript": pa.list_(pa.struct(turn)),
        "task": text,
        "branched_at": pa.int64(),
    }
    call = pa.struct({"type": text, "function": pa.struct({"name": text, "arguments": text})})
    message = pa.struct({"role": text, "content": text, "name": text, "tool_calls": pa.list_(call)})
    first = list(itertools.islice(rows, 1))
    columns |= {
        name: kind
        for name, kind in (("messages", pa.list_(message)), ("arguments", text))
        if first and name in first[0]
    }
    with parquet.ParquetWriter(file, schema := pa.schema(columns)) as writer:
        group, size = [], 0
        for row in itertools.chain(first, rows):
            for each in row.get("messages") or ():
                each["content"] = _as_text(each.get("content"))
                for used in each.get("tool_calls") or ():
                    used["function"]["arguments"] = _as_text(used["function"]["arguments"])
            for each in row["transcript"]:
                each |= {name: _as_text(each[name]) for name in ("action", "observation", "info", "error")}
                each["reward"] = None if each["reward"] is None else as_number(each["reward"])
                size += 400 + len(each["observation"] or "") + len(each["info"] or "")
            group.append(row | {name: _as_text(row.get(name)) for name in ("tags", "task", "arguments")})
            if (size := size + 1000) > _GROUP_BYTES:
                writer.write_table(pa.Table.from_pylist(group, schema))
                group, size = [], 0
        writer.write_table(pa.Table.from_pylist(group, schema))


def _as_text(value: Any) -> Any:
    return (
        value
        if value is None
        else as_unicode(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
    )
