import os

import pytest

from isolate import JournalError
from isolate import _journal as journal
from tests.support import ROOT

(FIXTURE,) = (ROOT / "tests" / "fixtures" / "state-v1" / "journals").iterdir()
WHOLE = FIXTURE.read_bytes()


def read(path, data):
    path.write_bytes(data)
    with journal.Reader(path) as reader:
        return list(reader)


def test_a_journal_cut_at_any_byte_opens_up_to_its_last_whole_record(tmp_path):
    records = read(tmp_path / "j", WHOLE)
    with journal.Reader(FIXTURE) as reader:
        ends = [reader.position, *(reader.position for _ in reader)]
    assert len(records) >= 6
    for cut in range(len(WHOLE)):
        if cut < ends[0]:
            with pytest.raises(JournalError, match="cut short"):
                read(tmp_path / "j", WHOLE[:cut])
        else:
            assert read(tmp_path / "j", WHOLE[:cut]) == records[: sum(end <= cut for end in ends) - 1]
    assert read(tmp_path / "j", WHOLE + bytes(5000)) == records


def test_a_changed_byte_anywhere_is_reported(tmp_path):
    for at in range(len(WHOLE)):
        with pytest.raises(JournalError, match=r"damaged at byte|not an isolate journal"):
            read(tmp_path / "j", WHOLE[:at] + bytes([WHOLE[at] ^ 0x40]) + WHOLE[at + 1 :])


def test_a_newer_version_and_other_files_are_named_as_such(tmp_path):
    with pytest.raises(JournalError, match=r"version 4.*version 3"):
        read(tmp_path / "j", WHOLE.replace(b"journal 1", b"journal 4", 1))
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
    with pytest.raises(JournalError, match=f"byte {len(WHOLE)}.*upgrade"):
        read(tmp_path / "j", WHOLE + journal.pack(record))


def test_a_journal_at_its_size_limit_is_sealed(tmp_path, monkeypatch):
    monkeypatch.setattr(journal.writer, "MAX_SIZE", len(WHOLE) + 1)
    writer = journal.Writer(str(tmp_path / "j"), fsync=False)
    with journal.Reader(FIXTURE) as reader:
        writer.start_from(reader.file, len(WHOLE))
    for _ in range(3):
        writer.append(journal.NewHolder("session", True, "late"))
    assert journal.in_use(writer.path)
    writer.close()
    with journal.Reader(writer.path) as reader:
        assert reader.extent().sealed and list(reader)[-2:] == [
            journal.NewHolder("session", True, "late"),
            journal.Sealed(),
        ]
