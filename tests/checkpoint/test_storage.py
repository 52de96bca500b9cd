"""Storage that caches, fills up, or is not what its name suggests."""

import errno
import os
import subprocess

import pytest
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem

import psrpc
from psrpc.checkpoint import catalog, cleanup, manifest
from psrpc.checkpoint.folder import Folder
from psrpc.spec import TableSpec
from tests.checkpoint import nfs
from tests.checkpoint.clusters import counts, fill, restore, save, saved_counts
from tests.checkpoint.files import files_under, random_columns, write_checkpoint, write_parts

SPEC = TableSpec("t")
ROWS = {SPEC: [random_columns(SPEC, [1, 2])]}


def copy_from_another_host(source, target):
    subprocess.run(["cp", "-R", source, target], check=True)


def failing(number):
    return OSError(number, os.strerror(number))


def test_a_checkpoint_that_was_asked_for_too_early_is_found_once_it_is_there(tmp_path, monkeypatch):
    write_checkpoint(tmp_path / "best", ROWS)
    (mount := tmp_path / "nfs").mkdir()
    nfs.Client(mount, monkeypatch, revalidates=True)
    with pytest.raises(psrpc.InvalidArgumentError, match="there is no checkpoint"):
        psrpc.read_checkpoint(mount / "best")
    copy_from_another_host(tmp_path / "best", mount)
    assert not os.path.exists(f"{mount}/best")
    assert psrpc.read_checkpoint(mount / "best")["t"].keys.tolist() == [1, 2]


def test_an_old_listing_neither_fails_a_checkpoint_nor_gets_it_removed(tmp_path, monkeypatch):
    saved = write_checkpoint(tmp_path / "best", ROWS)
    inner = saved.tables[0].parts[0].file.partition("/")[0]
    (tmp_path / "nfs" / "best" / inner).mkdir(parents=True)
    nfs.Client(tmp_path / "nfs", monkeypatch, revalidates=False)
    folder = Folder.at(tmp_path / "nfs" / "best")
    assert (folder.list(), folder.child(inner).list()) == ({inner: None}, {})
    copy_from_another_host(tmp_path / "best", tmp_path / "nfs")
    assert (folder.list(), folder.child(inner).list()) == ({inner: None}, {})
    cleanup.sweep(folder)
    assert manifest.read_complete(folder) == saved


@pytest.mark.parametrize("times", [1, 2])
def test_a_stale_handle_is_tried_once_more(tmp_path, monkeypatch, times):
    (tmp_path / "file").write_bytes(b"new")
    errors, cat_file = [failing(errno.ESTALE)] * times, LocalFileSystem.cat_file

    def stale(*arguments, **options):
        if errors:
            raise errors.pop()
        return cat_file(*arguments, **options)

    monkeypatch.setattr(LocalFileSystem, "cat_file", stale)
    if times == 1:
        assert Folder.at(tmp_path).read("file", 9) == b"new"
    else:
        with pytest.raises(psrpc.Error, match=r"cannot read .*/file: Stale"):
            Folder.at(tmp_path).read("file", 9)


def test_a_rename_that_was_resent_counts(tmp_path, monkeypatch):
    def twice(_, source, target):
        os.rename(source, target)
        os.rename(source, target)

    monkeypatch.setattr(LocalFileSystem, "mv", twice)
    saved = write_checkpoint(tmp_path, ROWS)
    assert manifest.read_complete(Folder.at(tmp_path)) == saved


def test_everything_reaches_the_disk_before_the_manifest_has_its_name(tmp_path, monkeypatch):
    synced, paths, os_open = {}, {}, os.open

    def remember(path, *arguments):
        paths[descriptor := os_open(path, *arguments)] = path
        return descriptor

    def fsync(descriptor):
        synced.setdefault(paths[descriptor], []).append((best / manifest.FILE).exists())

    monkeypatch.setattr(os, "open", remember)
    monkeypatch.setattr(os, "fsync", fsync)
    part = (best := tmp_path / "best") / write_checkpoint(best, ROWS).tables[0].parts[0].file
    before, after = [False], [True]
    assert synced == {
        str(part): before,
        str(part.parent): before,
        f"{best}/{manifest.FILE}.tmp": before,
        str(best): before + after,
        str(tmp_path): after,
    }


def test_a_file_must_sync_but_a_folder_need_not(tmp_path, monkeypatch):
    def fsync(descriptor):
        if refuses(descriptor):
            raise failing(errno.EINVAL)

    monkeypatch.setattr(os, "fsync", fsync)
    refuses = os.path.isdir
    write_checkpoint(tmp_path, ROWS)
    refuses = os.path.isfile
    with pytest.raises(psrpc.Error, match="cannot write"):
        write_checkpoint(tmp_path, ROWS)


def test_a_folder_is_made_and_tried_without_a_trace(tmp_path):
    cleanup.prepare(Folder.at(tmp_path / "new" / "checkpoints"))
    assert os.listdir(tmp_path / "new" / "checkpoints") == []


def test_a_folder_that_cannot_be_written_is_refused_but_can_be_read(tmp_path, monkeypatch):
    write_checkpoint(tmp_path / "best", ROWS)

    def read_only(*_, **__):
        raise failing(errno.EROFS)

    for method in ("pipe_file", "makedirs", "rm", "mv"):
        monkeypatch.setattr(LocalFileSystem, method, read_only)
    with pytest.raises(psrpc.Error, match=r"cannot be saved in .*Read-only.*give --restore"):
        cleanup.prepare(Folder.at(tmp_path))
    assert psrpc.read_checkpoint(catalog.latest(Folder.at(tmp_path)).url)["t"].keys.tolist() == [1, 2]


def test_a_full_folder_is_refused_only_if_no_unfinished_save_can_make_room(tmp_path, monkeypatch):
    write_checkpoint(tmp_path / catalog.automatic_name(0), ROWS)
    whole, pipe_file = files_under(tmp_path), LocalFileSystem.pipe_file
    write_parts(tmp_path / catalog.automatic_name(1), ROWS)

    def limited(*arguments):
        if len(files_under(tmp_path)) >= room:
            raise failing(errno.ENOSPC)
        pipe_file(*arguments)

    monkeypatch.setattr(LocalFileSystem, "pipe_file", limited)
    room = len(whole) + 1
    cleanup.prepare(Folder.at(tmp_path))
    room = len(whole)
    with pytest.raises(psrpc.ResourceExhaustedError, match="No space"):
        cleanup.prepare(Folder.at(tmp_path))
    assert files_under(tmp_path) == whole


class Buckets(MemoryFileSystem):
    """Like s3fs, it creates a bucket when it is asked for a folder. Unlike it, it cannot even copy."""

    def makedirs(self, path, exist_ok=False):
        if not self.exists(bucket := path.partition("/")[0]):
            self.mkdir(bucket)

    def pipe_file(self, path, value, **options):
        if not self.exists(path.partition("/")[0]):
            raise FileNotFoundError("no such bucket")
        super().pipe_file(path, value, **options)

    mv = cp_file = None


def test_an_object_store_needs_no_rename_and_gets_no_new_bucket(name):
    fs = Buckets()
    best = Folder(f"buckets://{name}/best", fs, f"{name}/best")
    best.make()
    with pytest.raises(psrpc.Error, match="no such bucket"):
        cleanup.prepare(best)
    assert not fs.exists(name)
    fs.mkdir(name)
    best.replace("file", b"whole")
    assert best.read("file", 9) == b"whole"


@pytest.mark.slow
def test_a_cluster_saves_and_restores_though_each_process_caches(tmp_path, monkeypatch):
    monkeypatch.setenv(nfs.VARIABLE, str(tmp_path))
    monkeypatch.setenv("PSRPC_PLUGIN", nfs.__name__)
    directory = tmp_path / "checkpoints"
    with psrpc.LocalCluster(2, 2, checkpoint_dir=directory, scheduler_args=["--restore=latest"]) as cluster:
        with pytest.raises(psrpc.InvalidArgumentError, match="there is no checkpoint"):
            restore(cluster, "best")
        for value in (1, 2):
            fill(cluster, value)
            save(cluster, "best")
        fill(cluster, 3)
        restore(cluster, "best")
        assert counts(cluster) == {2}
    assert [saved_counts(path) for path in directory.iterdir()] == [{2}, {2}]


def test_a_scheduler_does_not_start_with_a_folder_that_cannot_be_written(tmp_path, run_psrpc):
    (tmp_path / "file").touch()
    result = run_psrpc("scheduler", "--listen=127.0.0.1:0", f"--checkpoint-dir={tmp_path}/file")
    assert result.returncode == 1
    assert result.stderr.startswith(f"Error: checkpoints cannot be saved in {tmp_path}/file")
