"""s3fs against moto, which serves S3 on loopback. Run by `make test-s3`."""

import os

import fsspec
import pytest
from moto.server import ThreadedMotoServer

import psrpc
from psrpc.checkpoint import catalog, cleanup
from psrpc.checkpoint.folder import Folder
from psrpc.spec import TableSpec
from tests.checkpoint.clusters import counts, fill
from tests.checkpoint.files import random_columns, write_checkpoint, write_parts
from tests.checkpoint.gated import wait_until

SPEC = TableSpec("t")


def rows(*keys):
    return {SPEC: [random_columns(SPEC, keys)]}


@pytest.fixture(scope="module")
def service():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    with pytest.MonkeyPatch.context() as patch:
        for variable in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(variable)
        for variable, value in {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "no_proxy": "127.0.0.1",
        }.items():
            patch.setenv(variable, value)
        yield endpoint
    server.stop()


@pytest.fixture
def s3(service, name):
    """Another host's view of the store, with a bucket called `name`."""
    other = fsspec.filesystem("s3", endpoint_url=service, use_listings_cache=False)
    other.mkdir(name)
    return other


@pytest.mark.parametrize("url", ["s3://mistyped", "s3://mistyped/x"])
def test_a_missing_bucket_is_refused_and_never_created(s3, url):
    with pytest.raises(psrpc.Error, match=f"cannot be saved in {url} .*bucket does not exist"):
        cleanup.prepare(Folder.at(url))
    Folder.at(url).child("best").make()
    with pytest.raises(psrpc.Error, match="bucket does not exist"):
        write_checkpoint(f"{url}/best", rows(1))
    assert "mistyped" not in s3.ls("")


@pytest.mark.parametrize("prefix", ["", "/a/b"])
def test_checkpoints_are_replaced_swept_and_pruned(s3, name, prefix):
    cleanup.prepare(directory := Folder.at(f"s3://{name}{prefix}"))
    assert (s3.find(name), catalog.latest(directory)) == ([], None)
    first, second, third = (directory.child(catalog.automatic_name(second)) for second in range(3))
    write_checkpoint(first.url, rows(1), saved_at=1)
    write_checkpoint(second.url, rows(2), saved_at=2)
    part = write_checkpoint(second.url, rows(3), saved_at=3).tables[0].parts[0].file
    write_parts(third.url, rows(4))
    cleanup.sweep(second)
    cleanup.prune(catalog.Catalog(directory).scan(), 1)
    assert s3.find(name) == [f"{second.path}/manifest.json", f"{second.path}/{part}"]
    assert psrpc.read_checkpoint(catalog.latest(directory).url)["t"].keys.tolist() == [3]


def test_what_another_host_writes_is_seen_at_once(s3, name):
    write_checkpoint(f"s3://{name}/c/old", rows(1), saved_at=1)
    write_checkpoint(f"s3://{name}/elsewhere", rows(2), saved_at=2)
    assert catalog.latest(directory := Folder.at(f"s3://{name}/c")).name == "old"
    assert not directory.child("new").exists()
    for file in s3.find(f"{name}/elsewhere"):
        s3.cp_file(file, file.replace("elsewhere", "c/new"))
    assert psrpc.read_checkpoint(catalog.latest(directory).url)["t"].keys.tolist() == [2]


def test_a_cluster_comes_back_from_its_bucket_and_refuses_a_mistyped_one(s3, name, capfd):
    def start(bucket):
        return psrpc.LocalCluster(1, checkpoint_dir=f"s3://{bucket}/x", scheduler_args=["--restore=latest"])

    with start(name) as cluster:
        fill(cluster, 7)
    with start(name) as cluster:
        assert counts(cluster) == {7}
    with pytest.raises(psrpc.UnavailableError, match="the scheduler exited with status 1"):
        start("mistyped")
    assert "bucket does not exist" in capfd.readouterr().err
    assert "mistyped" not in s3.ls("")


def test_increments_are_followed_and_restored_with_their_files(s3, name):
    url = f"s3://{name}/x"
    with (
        psrpc.LocalCluster(2, checkpoint_dir=url) as trainers,
        psrpc.LocalCluster(1, scheduler_args=[f"--follow={url}"]) as follower,
        psrpc.connect(trainers.address) as ps,
        psrpc.connect(follower.address, read_only=True) as reader,
    ):
        table = ps.table("t")
        table.push(range(1000), [1] * 1000)
        for step in range(1, 4):  # Each replaces its own parent.
            table.push([0], [1])
            table.delete([step])
            path = ps.checkpoint("now", incremental=True, files={"step": bytes([step])})
            wait_until(lambda step=step: reader.open_table("t").pull([0, step]).tolist() == [[1 + step], [0]])
        assert catalog.Catalog(Folder.at(url)).scan().named()[0].rows == 1
        assert psrpc.read_checkpoint(path)["t"].keys.tolist() == [0, *range(4, 1000)]
        table.push([0, 1], [1, 1])
        assert ps.restore("now", tables=["t"]) == {"step": b"\3"}
        assert table.pull([0, 1]).tolist() == [[4], [0]]
        ps.checkpoint("now")
        assert len(s3.find(name)) == 3
