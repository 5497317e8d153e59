"""Writes a run's episodes to a file of JSON lines or Parquet, a row for each, whole or not at all."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

from msgspec.structs import asdict

from isolate._protocol.failures import as_unicode
from isolate._runs.listing import StoredEpisode
from isolate._runs.messages import messages_of, players_in, tools_of
from isolate._runs.seats import Player
from isolate._runs.transcript import Turn, as_number
from isolate._values.plain import as_json
from isolate.errors import ConfigError, EncodeError, JournalError

Row = dict[str, Any]

_FIELDS = ("episode_id", "target", "seed", "tags", "parent", "started", "steps", "reward", "outcome")
_OF_A_TURN = ("action", "observation", "reward", "terminated", "truncated", "info", "error", "player")
_IN_ORDER_BYTES, _HEAD_BYTES = 4 << 20, 10 << 20  # of a file of JSON lines
_LONG_NUMBER = re.compile(r"[ \[]-?\d{19}")
_GROUP_BYTES = 8 << 20  # of a Parquet row group, which is all that is held at once


def summary_of(episode: StoredEpisode) -> Row:
    row = {name: getattr(episode, name) for name in _FIELDS}
    row["reward"] = episode.reward if math.isfinite(episode.reward or 0.0) else None
    row["rewards"] = as_json(episode.rewards) if episode.is_of_several else None
    return {**row, "errors": list(episode.errors), "crashes": [asdict(crash) for crash in episode.crashes]}


def export(
    episodes: Iterable[StoredEpisode],
    path: str,
    on_problem: Callable[[str], None],
    *,
    overwrite: bool,
    messages: bool = False,
    arguments: bool = False,
    player: str | None = None,
) -> int:
    """Return the number of episodes. An episode that can't be read is reported, and left out."""

    def rows() -> Iterator[Row]:
        known: set[str] = set()
        for episode in episodes:
            try:
                own = _rows(episode, messages, arguments, player)
            except (EncodeError, JournalError, RecursionError) as error:
                on_problem(f"The episode {episode.episode_id!r} is left out: {error}")
            else:
                known.update(map(str, episode.rewards or ()))
                if own:
                    next(count)
                yield from own
        if known and player not in (None, *known):  # which a run that wasn't recorded shows only in its replays
            raise ConfigError(
                f"No game of several has the player {player!r}. Their players: {', '.join(sorted(known))}."
            )

    write = {".jsonl": _write_json_lines, ".parquet": _write_parquet}.get(os.path.splitext(path)[1].lower())
    if write is None:
        raise ConfigError(f"{path!r} must end in .jsonl or .parquet.")
    count = itertools.count()
    with written_whole(path, overwrite=overwrite) as file:
        write(rows(), file)
    return next(count)


@contextlib.contextmanager
def written_whole(path: str, *, overwrite: bool) -> Iterator[IO[bytes]]:
    """The file gets its name only if the block ends well."""
    exists = ConfigError(f"{path!r} exists. Pass --force to overwrite it.")
    if os.path.lexists(path) and not overwrite:
        raise exists
    draft = os.path.join(os.path.dirname(path), f".isolate-export-{secrets.token_hex(4)}")
    try:
        with open(draft, "xb") as file:
            yield file
        if os.path.lexists(path) and not overwrite:
            raise exists
        os.replace(draft, path)
    except OSError as error:
        raise ConfigError(f"{path!r} can't be written: {error.strerror}.") from None
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft)


def _rows(episode: StoredEpisode, messages: bool, arguments: bool, only: str | None) -> list[Row]:
    """With `messages`, a game of several has a row for each player."""
    turns = list(episode.transcript())
    if not (episode.recorded or episode.note or episode.playback.is_object):
        _take_rewards(episode, turns)
        if only is not None:
            if not episode.is_of_several:
                return []
            episode.reward = {str(seat): each for seat, each in (episode.rewards or {}).items()}.get(only)
    row = summary_of(episode) | {
        "task": as_json(episode.task),
        "branched_at": episode.branched[0].step if episode.branched else None,
        "note": episode.note,
        "transcript": [{name: as_json(turn[name]) for name in _OF_A_TURN} for turn in turns],
    }
    row |= {"arguments": as_json(episode.arguments())} if arguments else {}
    if not messages:
        return [row]
    row |= {"player": None, "messages": None, "tools": tools_of(episode)}
    if episode.note:  # a chat without what the agent saw would teach it nonsense
        return [row]
    if len(players := players_in(turns)) < 2 and not episode.is_of_several:
        return [row | {"messages": messages_of(episode, turns, None)}]
    return [
        row | {"player": player, "reward": as_json((episode.rewards or {}).get(player)), "messages": chat}
        for player in players
        if only in (None, str(player)) and (chat := messages_of(episode, turns, player))
    ]


def _take_rewards(episode: StoredEpisode, turns: list[Turn]) -> None:
    """The rewards of an episode that wasn't recorded are known once it has been replayed."""
    rewards: dict[Player, float] = {}
    for player, reward in (each for turn in turns for each in (turn.rewards or {}).items()):
        rewards[player] = rewards.get(player, 0.0) + as_number(reward)
    episode.is_of_several, episode.rewards = len(players_in(turns)) > 1, rewards or None
    episode.reward = None if episode.is_of_several else sum(as_number(turn.reward) for turn in turns)


def _write_json_lines(rows: Iterator[Row], file: IO[bytes]) -> None:
    """`datasets` takes a file's types from its first 10 MB, so a later row that brings a new one is moved up there."""
    known: set[tuple[str, type]] = set()
    with tempfile.TemporaryFile(dir=os.path.dirname(file.name) or ".") as rest:
        for row in rows:
            if _LONG_NUMBER.search(line := _as_text(row)):
                line = _as_text(row := _with_64_bits(row))
            types = set(_types_in(row)) if file.tell() < _HEAD_BYTES else known
            is_early = file.tell() < _IN_ORDER_BYTES
            (file if is_early or not types <= known else rest).write(f"{line}\n".encode())
            known |= types
        rest.seek(0)
        shutil.copyfileobj(rest, file)


def _with_64_bits(value: Any) -> Any:
    """One longer integer would keep pandas and `datasets` from loading the whole file, so it becomes text."""
    if isinstance(value, dict):
        return {key: _with_64_bits(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_64_bits, value))
    return str(value) if isinstance(value, int) and not -(2**63) <= value < 2**64 else value


def _types_in(value: object, path: str = "") -> Iterator[tuple[str, type]]:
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
        "player": text,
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
        "rewards": text,
        "outcome": text,
        "note": text,
        "errors": pa.list_(text),
        "crashes": pa.list_(pa.struct({"cause": text, "command": text})),
        "transcript": pa.list_(pa.struct(turn)),
        "task": text,
        "branched_at": pa.int64(),
    }
    first, as_it_is = list(itertools.islice(rows, 1)), pa.list_(pa.json_())  # which `datasets` decodes as it reads
    chosen = {"player": text, "messages": as_it_is, "tools": as_it_is, "arguments": text}
    columns |= {name: kind for name, kind in chosen.items() if first and name in first[0]}
    plain = pa.schema({name: pa.list_(text) if kind is as_it_is else kind for name, kind in columns.items()})
    with parquet.ParquetWriter(file, schema := pa.schema(columns)) as writer:
        group, size = [], 0
        for row in itertools.chain(first, rows):
            row = row | {name: _as_text(row.get(name)) for name in ("tags", "task", "arguments", "rewards", "player")}
            for name in ("messages", "tools"):
                row[name] = row.get(name) and list(map(_as_text, row[name]))
                size += sum(map(len, row[name] or ()))
            row["transcript"] = list(map(_as_columns, row["transcript"]))
            size += sum(400 + len(each["observation"] or "") + len(each["info"] or "") for each in row["transcript"])
            group.append(row)
            if (size := size + 1000) > _GROUP_BYTES:
                writer.write_table(pa.Table.from_pylist(group, plain).cast(schema))
                group, size = [], 0
        writer.write_table(pa.Table.from_pylist(group, plain).cast(schema))


def _as_columns(turn: Row) -> Row:
    texts = {name: _as_text(turn[name]) for name in ("action", "observation", "info", "error", "player")}
    return turn | texts | {"reward": None if turn["reward"] is None else as_number(turn["reward"])}


def _as_text(value: object) -> Any:
    return (
        value
        if value is None
        else as_unicode(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
    )
