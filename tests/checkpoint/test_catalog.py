import os

import pytest

from psrpc.checkpoint import catalog, cleanup
from psrpc.checkpoint.folder import Folder
from psrpc.checkpoint.reader import read_checkpoint
from psrpc.errors import InvalidArgumentError, PermissionDeniedError
from psrpc.spec import TableSpec
from tests.checkpoint.files import files_under, random_columns, write_checkpoint, write_parts

SPEC = TableSpec("t")


def rows(*keys):
    return {SPEC: [random_columns(SPEC, keys)]}


@pytest.mark.parametrize("name", ["best", "epoch=3", "2030-01-02T03:04:05", "v1.2_final", "auto-save"])
def test_usual_names_are_accepted(name):
    assert catalog.check_name(name) is None


@pytest.mark.parametrize(
    "name",
    ["", "..", "../up", "a/b", "/root", "a\\b", ".hidden", "a*", "a\n", "x" * 201, catalog.automatic_name(0)],
)
def test_other_names_are_refused(name):
    with pytest.raises(InvalidArgumentError):
        catalog.check_name(name)


@pytest.mark.parametrize("location", [None, 7, b"saved", ""])
def test_what_is_no_path_is_named(location):
    with pytest.raises(InvalidArgumentError, match="is not a path or URL"):
        read_checkpoint(location)


def test_a_path_cannot_leave_its_root(tmp_path):
    (root := tmp_path / "root").mkdir()
    (root / "link").symlink_to(tmp_path)
    (tmp_path / "alias").symlink_to(root)
    roots = [str(root), "memory://bucket/root"]
    for inside in (root, root / "a", root / "a" / ".." / "b", tmp_path / "alias" / "a"):
        assert Folder.within(roots, str(inside)).url == os.path.abspath(inside)
    assert Folder.within(roots, "memory://bucket/root/a/").path == "/bucket/root/a"
    for outside in (
        root / "..",
        root / "link" / "a",
        f"{root}2",
        f"file://{tmp_path}",
        f"memory://{root}",
        "memory://bucket/root2",
        "memory://bucket/root/../a",
        "memory://bucket/root/a::memory://other",
    ):
        with pytest.raises(PermissionDeniedError, match="outside"):
            Folder.within(roots, str(outside))


def test_an_unknown_kind_of_url_is_explained():
    with pytest.raises(InvalidArgumentError, match="cannot open nosuch://a"):
        Folder.at("nosuch://a")


def test_the_latest_goes_by_the_time_saved_and_skips_what_never_finished(tmp_path):
    assert catalog.latest(Folder.at(tmp_path / "missing")) is None
    write_checkpoint(tmp_path / "b", rows(1), saved_at=200)
    write_checkpoint(tmp_path / "c", rows(2), saved_at=100)
    write_parts(tmp_path / "d", rows(3))
    (tmp_path / "notes.txt").touch()
    assert catalog.latest(Folder.at(tmp_path)).name == "b"


@pytest.mark.parametrize(("damaged_at", "latest"), [(100, "whole"), (300, "damaged")])
def test_a_damaged_latest_is_not_passed_over_in_silence(tmp_path, damaged_at, latest):
    write_checkpoint(tmp_path / "whole", rows(1), saved_at=200)
    write_checkpoint(tmp_path / "damaged", rows(1))
    (file := tmp_path / "damaged" / "manifest.json").write_text("{")
    os.utime(file, (damaged_at, damaged_at))
    assert catalog.latest(Folder.at(tmp_path)).name == latest


def test_a_sweep_leaves_the_checkpoint_and_the_users_files(tmp_path):
    write_checkpoint(tmp_path, rows(1))
    listed = write_checkpoint(tmp_path, rows(2)).tables[0].parts[0].file
    write_parts(tmp_path, rows(3))
    for stray in ("notes.txt", "manifest.json.tmp", listed.replace("0-0", "9-0")):
        (tmp_path / stray).touch()
    cleanup.sweep(Folder.at(tmp_path))
    assert files_under(tmp_path) == {"manifest.json", "notes.txt", listed}
    assert read_checkpoint(tmp_path)["t"].keys.tolist() == [2]


def test_a_sweep_spares_a_checkpoint_that_it_cannot_read(tmp_path):
    write_checkpoint(tmp_path, rows(1))
    (tmp_path / "manifest.json").write_text('{"version": 2}')
    before = files_under(tmp_path)
    cleanup.sweep(Folder.at(tmp_path))
    assert files_under(tmp_path) == before


def test_retention_counts_only_whole_automatic_checkpoints(tmp_path):
    names = [catalog.automatic_name(second) for second in range(5)]
    for name in ["mine", *names[:4]]:
        write_checkpoint(tmp_path / name, rows(1))
    write_parts(tmp_path / names[4], rows(1))
    cleanup.prune(catalog.Catalog(Folder.at(tmp_path)).scan(), 3)
    assert sorted(os.listdir(tmp_path)) == [*names[1:4], "mine"]
    cleanup.prune(
        catalog.Catalog(Folder.at(tmp_path)).scan(), 2, newest=names[1]
    )  # As after the clock was set back.
    assert sorted(os.listdir(tmp_path)) == [names[1], names[3], "mine"]
