import contextlib
import os

import pytest

from isolate import JournalError
from isolate import _journal as journal
from tests.support import ROOT

(FIXTURE,) = (ROOT / "tests" / "fixtures" / "state-v1" / "journals").iterdir()
with journal.Reader(FIXTURE) as _reader:
    HEADER, RECORDS = _reader.header, list(_reader)
NEWEST = b"isolate journal 4\n" + b"".join(map(journal.pack, [HEADER, *RECORDS]))
each_format = pytest.mark.parametrize("whole", [FIXTURE.read_bytes(), NEWEST], ids=["format 1", "format 4"])


def read(path, data):
    path.write_bytes(data)
    with journal.Reader(path) as reader:
        return list(reader)


def ends_in(path, data):
    path.write_bytes(data)
    with journal.Reader(path) as reader:
        return [reader.position, *(reader.position for _ in reader)]


@each_format
def test_a_journal_cut_at_any_byte_opens_up_to_its_last_whole_record(tmp_path, whole):
    ends = ends_in(tmp_path / "j", whole)
    assert len(RECORDS) >= 6
    for cut in range(len(whole)):
        if cut < ends[0]:
            with pytest.raises(JournalError, match="cut short"):
                read(tmp_path / "j", whole[:cut])
        else:
            assert read(tmp_path / "j", whole[:cut]) == RECORDS[: sum(end <= cut for end in ends) - 1]
    assert read(tmp_path / "j", whole + bytes(5000)) == RECORDS


def test_whatever_part_of_a_mapped_record_was_stored_it_reads_as_a_cut(tmp_path):
    """A kill leaves any part but the first byte. A power cut may keep that, and lose the pages after it."""
    start = ends_in(tmp_path / "j", NEWEST)[-2]
    last = NEWEST[start:]
    for cut in range(1, len(last)):
        for stored in (b"\0" + last[1 : cut + 1], bytes(cut) + last[cut:], last[:cut]):
            assert read(tmp_path / "j", NEWEST[:start] + stored + bytes(4096)) == RECORDS[:-1]


@each_format
def test_a_changed_byte_anywhere_is_reported(tmp_path, whole):
    for at in range(len(whole)):
        with pytest.raises(JournalError, match=r"damaged at byte|not an isolate journal"):
            read(tmp_path / "j", whole[:at] + bytes([whole[at] ^ 0x40]) + whole[at + 1 :])


def test_a_newer_version_and_other_files_are_named_as_such(tmp_path):
    with pytest.raises(JournalError, match=r"version 5.*version 4"):
        read(tmp_path / "j", NEWEST.replace(b"journal 4", b"journal 5", 1))
    with pytest.raises(JournalError, match="not an isolate journal"):
        read(tmp_path / "j", b"PK\x03\x04")
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path, tmp_path / "missing", tmp_path / "pipe"):
        with pytest.raises(JournalError):
            journal.Reader(path)


@pytest.mark.parametrize(
    "record", [[9], [1, [9, 1, None], 0], [0, {"target": "a:b", "new_limit": 1}, 0, True, {}, "", "", True]]
)
def test_a_whole_record_of_a_later_release_isnt_called_damage(tmp_path, record):
    with pytest.raises(JournalError, match=f"byte {len(NEWEST)}.*upgrade"):
        read(tmp_path / "j", NEWEST + journal.pack(record))


def test_a_killed_writers_room_is_given_back_and_a_live_ones_is_not(tmp_path):
    writer = journal.Writer(path := str(tmp_path / "j"))
    writer.start(HEADER)
    ends_in_zeros = journal.Fatal(RECORDS[0].call, "\0" * 100)
    for record in (*RECORDS, ends_in_zeros):
        writer.append(record)
    writer.reserve(3 << 20)
    journal.trim(path)
    assert journal.in_use(path) and os.path.getsize(path) > 3 << 20
    writer.let_go()
    journal.trim(path)
    assert (tmp_path / "j").read_bytes() == NEWEST + journal.pack(ends_in_zeros)


def test_a_reader_sees_what_a_live_writer_stores_after_it_was_opened(tmp_path):
    with contextlib.closing(journal.Writer(path := str(tmp_path / "j"))) as writer:
        writer.start(HEADER)
        writer.append(RECORDS[0])
        with journal.Reader(path) as reader:
            writer.append(RECORDS[1])
            assert list(reader) == RECORDS[:2] and not reader.cut_short
