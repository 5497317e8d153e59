"""What the commands share: options that name an environment, tables, progress and JSON."""

from __future__ import annotations

import contextlib
import json
import reprlib
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import click
from rich.console import Console
from rich.table import Table
from rich.text import Text

from isolate._files.text import read_lines
from isolate._protocol.failures import printable
from isolate._runs import seats
from isolate._values.plain import as_json
from isolate.errors import ConfigError

SEED = click.IntRange(0, 2**64 - 1)

_SHOWN = 4000


def literal(text: str) -> Any:
    """Return the JSON value that `text` spells, or else the text."""
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except (ValueError, RecursionError):
        return text


def pairs(context: click.Context, parameter: click.Parameter, items: Sequence[str]) -> dict[str, str]:
    parts = [item.partition("=") for item in items]
    if not all(name and equals for name, equals, _ in parts):
        raise click.BadParameter("write it as NAME=VALUE.")
    given = {name: text for name, _, text in parts}
    if twice := [name for name, _, text in parts if given[name] != text]:
        raise click.BadParameter(printable(f"{twice[0]!r} is given two values."))
    return given


def assignments(context: click.Context, parameter: click.Parameter, items: Sequence[str]) -> dict[str, Any]:
    return {name: literal(text) for name, text in pairs(context, parameter, items).items()}


kwarg_option = click.option(
    "--kwarg",
    "kwargs",
    multiple=True,
    callback=assignments,
    metavar="NAME=VALUE",
    help="For the constructor.",
)


def _spec_fields(context: click.Context, parameter: click.Parameter, items: Sequence[str]) -> dict[str, Any]:
    fields = assignments(context, parameter, items)
    if "clock" in fields:
        fields["clock"] = click.DateTime().convert(str(fields["clock"]), parameter, context)
    return fields


spec_option = click.option(
    "--option",
    "options",
    multiple=True,
    callback=_spec_fields,
    metavar="NAME=VALUE",
    help="A field of Spec, such as checkpoint=1 or clock=2020-01-01.",
)
json_option = click.option("--json", "as_data", is_flag=True, help="Print JSON instead.")
actions_option = click.option(
    "--actions", metavar="FILE", help="One action a line: text for TextArena, otherwise JSON or text."
)


def read_actions(path: str | None, target: str) -> list[Any] | None:
    if path is None:
        return None
    if not (lines := read_lines(path)):
        raise ConfigError(f"{path!r} has no actions. Write one on each line.")
    return lines if target.startswith("textarena:") else [literal(line) for line in lines]


def console() -> Console:
    """In a pipe there is no width to fit, so rows stay whole."""
    fitted = Console(markup=False, highlight=False, emoji=False)
    return fitted if fitted.is_terminal else Console(markup=False, highlight=False, emoji=False, width=400)


def table(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> Table:
    """Lay out the rows. A cell is always plain text, whatever it holds."""
    laid_out = Table(box=None, pad_edge=False)
    for column in columns:
        laid_out.add_column(column, overflow="fold")
    for row in rows:
        laid_out.add_row(*(Text("-" if cell is None else one_line(str(cell))) for cell in row))
    return laid_out


def one_line(text: str) -> str:
    return text if text.isprintable() else printable(text).replace("\n", "\\n").replace("\t", "\\t")


def print_table(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    with (out := console()).capture() as captured:
        out.print(table(columns, rows))
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def print_json(value: object) -> None:
    print(json.dumps(as_json(value), indent=2))


@contextlib.contextmanager
def progress(doing: str) -> Iterator[Callable[[str], None]]:
    """Show what is going on, on standard error and only if that is a terminal."""
    errors = Console(stderr=True)
    if not errors.is_terminal:
        yield lambda doing: None
        return
    with errors.status(Text(printable(doing))) as status:
        yield lambda doing: status.update(Text(printable(doing)))


@contextlib.contextmanager
def needing(extra: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise ConfigError(f"{error}. Install the extra, from isolate's folder: pip install '.[{extra}]'") from None


def mebibytes(size: float | None) -> str | None:
    return None if size is None else f"{size / 2**20:.1f} MiB"


class _Short(reprlib.Repr):
    """Prints an episode turn by turn, showing only what is new at each."""

    def repr_int(self, x: int, level: int) -> str:
        return self.repr1(text, level) if isinstance(text := as_json(x), str) else super().repr_int(x, level)

    def repr__Fields(self, x: Any, level: int) -> str:
        return self.repr_dict(x, level)


short = _Short()
short.maxstring = short.maxother = 200
short.maxlist = short.maxdict = 12


def as_call(method: str, args: Sequence[Any], kwargs: dict[str, Any]) -> str:
    named = (f"{name}={short.repr(value)}" for name, value in kwargs.items())
    return f"{method}({', '.join([*map(short.repr, args), *named])})"


class Story:
    def __init__(self) -> None:
        self._seen = seats.Observations()

    def tell(self, title: str, result: dict[str, Any]) -> None:
        """`result` has the fields of a step, or an `error`, or neither."""
        flags = "".join(f", {flag}" for flag in ("terminated", "truncated") if result.get(flag))
        reward = "" if result.get("reward") is None else f" -> reward {_shown(result['reward'])}"
        if len(rewards := seats.rewards_in(result.get("info")) or {}) > 1:
            reward = f" -> rewards {seats.as_text(rewards)}"
        print(printable(f"\n{title}{reward}{flags}"))
        text = result.get("error") or ("" if result.get("observation") is None else self._new_in(result))
        if len(text) > _SHOWN:  # a game's latest board is at the end
            text = f"{text[: _SHOWN // 2]}\n[...]\n{text[-_SHOWN // 2 :]}"
        if text := text.strip("\n"):
            print(textwrap.indent(printable(text), "    "))

    def _new_in(self, result: dict[str, Any]) -> str:
        observation, info = result["observation"], result.get("info")
        if not isinstance(observation, str):
            return str(as_json(observation))
        return self._seen.new_in(observation, info)


def _shown(reward: object) -> Any:
    return reward if isinstance(reward, float) else as_json(reward)
