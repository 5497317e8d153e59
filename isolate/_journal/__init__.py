"""The journal: an append-only file of a worker's calls, each with digests of its result."""

from isolate._journal.reader import File, Reader
from isolate._journal.records import (
    SUFFIX,
    Executed,
    External,
    Fatal,
    Header,
    NewHolder,
    Outcome,
    Record,
    RecordedResult,
    RecordedValues,
    Sealed,
    arguments_of,
    digest,
    draft_of,
    pack,
    parents_of,
    path_of,
    replay_command,
)
from isolate._journal.writer import Writer, in_use

__all__ = [
    "SUFFIX",
    "Executed",
    "External",
    "Fatal",
    "File",
    "Header",
    "NewHolder",
    "Outcome",
    "Reader",
    "Record",
    "RecordedResult",
    "RecordedValues",
    "Sealed",
    "Writer",
    "arguments_of",
    "digest",
    "draft_of",
    "in_use",
    "pack",
    "parents_of",
    "path_of",
    "replay_command",
]
