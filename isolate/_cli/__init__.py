"""The `isolate` command."""

from __future__ import annotations

import sys

import click

import isolate
from isolate._cli import bench, check, ls, mcp, openenv, ps, replay, run, runs, serve
from isolate._protocol.failures import printable


class _Commands(click.Group):
    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        """click would take the last of an option that is given twice, and drop the other."""
        name, command, rest = super().resolve_command(ctx, args)
        if command is not None:
            with click.Context(command, ctx, name, resilient_parsing=True) as own:
                given = command.make_parser(own).parse_args(list(rest))[2]
                for each in given:
                    if isinstance(each, click.Option) and not (each.multiple or each.is_flag) and given.count(each) > 1:
                        raise click.UsageError(f"{each.opts[0]} is given twice, and takes one value.")
        return name, command, rest


@click.group(
    cls=_Commands,
    commands=[
        run.run,
        check.check,
        replay.replay,
        serve.serve,
        serve.keygen,
        ps.ps,
        openenv.openenv,
        mcp.mcp,
        bench.bench,
        ls.ls,
        runs.show,
        runs.export,
        runs.view,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@click.version_option(isolate.__version__, prog_name="isolate")
def commands() -> None:
    """A process for every RL-environment session."""


def main() -> None:
    """Exit with 0 for a yes, 1 for a no, and 2 if the command can't run."""
    if "" not in sys.path:
        sys.path.insert(0, "")  # targets name modules in the working directory, as with `python -m`
    try:
        commands(prog_name="isolate")
    except isolate.IsolateError as error:
        print(f"isolate: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
