import contextlib
import shutil
import sqlite3
from pathlib import Path

import pytest

import psrpc
from psrpc.scheduler.state_file import FILE_NAME, StateFile

FIXTURE = Path(__file__).parents[1] / "fixtures" / "scheduler-v1"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FIXTURE, tmp_path / "state")


def load(folder):
    with contextlib.closing(StateFile(folder)) as file:
        return file.load()


def test_format_1_is_read(folder):
    view = load(folder)
    assert (view.shards, view.replicas) == (16, 2)
    assert sorted(server.name for server in view.servers) == ["server-0", "server-1"]
    assert [(table.spec.name, table.spec.dim, table.spec.consistency) for table in view.tables] == [
        ("users", 4, "sync")
    ]
    assert [(group.name, len(group.ranks)) for group in view.groups] == [("job", 2)]
    assert [len(chain.servers) for chain in view.chains] == [2, 2]
    assert len(view.sessions) == 1


def test_a_new_folder_has_no_state(tmp_path):
    assert load(tmp_path / "new" / "folder") is None


def test_a_newer_format_is_refused_and_left_alone(folder):
    with contextlib.closing(sqlite3.connect(folder / FILE_NAME)) as database:
        database.execute("PRAGMA user_version = 2")
    before = (folder / FILE_NAME).read_bytes()
    with pytest.raises(psrpc.InvalidArgumentError, match=r"scheduler\.sqlite has format 2.*upgrade"):
        load(folder)
    assert (folder / FILE_NAME).read_bytes() == before


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[: len(data) // 2],
        lambda data: b"not a database" * 100,
        lambda data: data.replace(b"users", b"usurp"),
        lambda data: data.replace(b"crc32", b"crc33"),
    ],
    ids=["cut short", "another file", "changed content", "changed schema"],
)
def test_a_damaged_file_is_refused_by_name(folder, damage):
    path = folder / FILE_NAME
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(psrpc.DataLostError, match=r"scheduler\.sqlite is damaged.*--restore"):
        load(folder)


def test_a_second_scheduler_is_refused(folder, run_psrpc):
    with contextlib.closing(StateFile(folder)):
        second = run_psrpc("scheduler", "--listen=127.0.0.1:0", "--state-dir", folder)
    assert second.returncode == 1
    assert "another scheduler is using" in second.stderr and "Traceback" not in second.stderr


def test_a_file_in_the_folders_place_is_named(tmp_path):
    (tmp_path / "state").touch()
    with pytest.raises(psrpc.Error, match=r"cannot write .*--state-dir"):
        load(tmp_path / "state")
