"""The journal: an append-only file of a worker's calls, each with digests of its result."""

from isolate._journal.reader import Reader
from isolate._journal.records import (
    SUFFIX,
    Executed,
    Fatal,
    Header,
    NewHolder,
    Outcome,
    Record,
    Sealed,
    Seen,
    arguments_of,
    digest,
    draft_of,
    pack,
    path_of,
    replay_command,
)
from isolate._journal.writer import Writer, in_use

__all__ = [
    "SUFFIX",
    "Executed",
    "Fatal",
    "Header",
    "NewHolder",
    "Outcome",
    "Reader",
    "Record",
    "Sealed",
    "Seen",
    "Writer",
    "arguments_of",
    "digest",
    "draft_of",
    "in_use",
    "pack",
    "path_of",
    "replay_command",
]
