import json
import shutil
import subprocess
import sys
from pathlib import Path

import fsspec
import numpy as np
import pytest
import safetensors.numpy

from psrpc import init, optim
from psrpc.checkpoint import manifest, parts
from psrpc.checkpoint.folder import Folder
from psrpc.checkpoint.reader import read_checkpoint
from psrpc.errors import DataLostError, InvalidArgumentError
from psrpc.spec import TableSpec
from psrpc.store.layout import record_dtype
from tests.checkpoint.files import flip_last_byte, random_columns, write_checkpoint

FIXTURE = Path(__file__).parents[1] / "fixtures" / "checkpoint-1"
ADAM = TableSpec("users/a:b", 3, optimizer=optim.Adam(lr=0.5))


@pytest.fixture
def path(tmp_path):
    write_checkpoint(tmp_path / "one", {ADAM: [random_columns(ADAM, [5, 1]), random_columns(ADAM, [3])]})
    return tmp_path / "one"


def a_part(path):
    return min(path.glob("parts-*/*.safetensors"))


@pytest.mark.parametrize(
    "spec",
    [
        ADAM,
        TableSpec("counts", 1, "int64"),
        TableSpec("odd", 1, "int32"),
        TableSpec("wide", 5, "float64", optim.RowwiseAdagrad()),
        TableSpec("ftrl", 1, optimizer=optim.FTRL()),
    ],
    ids=lambda spec: spec.name,
)
def test_records_come_back_as_named_columns_in_key_order(tmp_path, spec):
    keys = np.array([2**64 - 1, 7, 0], np.uint64)
    records = np.arange(3 * record_dtype(spec).itemsize, dtype=np.uint8).reshape(3, -1) % 61
    columns = parts.to_columns(spec, [(keys[:1], records[:1]), (keys[1:], records[1:])])
    saved = write_checkpoint(tmp_path, {spec: [columns]})

    table = read_checkpoint(tmp_path)[spec.name]
    fields = records.view(record_dtype(spec))[::-1, 0]
    assert table.keys.tolist() == [0, 7, 2**64 - 1]
    assert table.values.dtype == spec.dtype
    assert ("values", *table.state) == fields.dtype.names
    for name, column in {"values": table.values, **table.state}.items():
        np.testing.assert_array_equal(column, fields[name], strict=True)
    assert table.lr == (spec.optimizer and spec.optimizer.lr)
    again = parts.read(Folder.at(tmp_path), saved.tables[0].parts[0], spec)
    np.testing.assert_array_equal(parts.to_records(again, spec), records, strict=True)


def test_parts_open_with_safetensors_alone(path):
    listed = json.loads((path / "manifest.json").read_text())["tables"][0]["parts"][0]
    columns = safetensors.numpy.load_file(path / listed["file"])
    assert columns["keys"].tolist() == [5, 1]
    assert set(columns) == {"keys", "values", "exp_avg", "exp_avg_sq", "step"}


def test_a_url_works_like_a_folder():
    try:
        write_checkpoint("memory://bucket/one", {ADAM: [random_columns(ADAM, [4, 2])]})
        assert read_checkpoint("memory://bucket/one/")[ADAM.name].keys.tolist() == [2, 4]
    finally:
        fsspec.filesystem("memory").rm("/bucket", recursive=True)


def test_odd_characters_in_a_local_path_mean_nothing(tmp_path):
    write_checkpoint(path := tmp_path / "run [1]::é*", {ADAM: [random_columns(ADAM, [4])]})
    assert read_checkpoint(f"file://{path}")[ADAM.name].keys.tolist() == [4]


def test_an_empty_table_keeps_its_shape(tmp_path):
    write_checkpoint(tmp_path, {ADAM: []})
    assert read_checkpoint(tmp_path)[ADAM.name].values.shape == (0, 3)


def test_a_tensor_comes_whole_with_unwritten_rows_at_their_initial_value(tmp_path):
    spec = TableSpec("w", 4096, init=init.Constant(-2.0), shape=(3, 2000))
    columns = random_columns(spec, [1])
    write_checkpoint(tmp_path, {spec: [columns]})
    expected = np.concatenate([np.full(4096, -2.0), columns["values"][0]])[:6000].reshape(3, 2000)
    np.testing.assert_array_equal(read_checkpoint(tmp_path)["w"].values, expected)


def test_only_the_tables_asked_for_are_read(tmp_path):
    other = TableSpec("other")
    write_checkpoint(tmp_path, {other: [random_columns(other, [1])], ADAM: [random_columns(ADAM, [2])]})
    flip_last_byte(a_part(tmp_path))
    assert list(read_checkpoint(tmp_path, [ADAM.name])) == [ADAM.name]
    with pytest.raises(InvalidArgumentError, match="no table 'nope'; it has other, users"):
        read_checkpoint(tmp_path, "nope")


def edit_manifest(old, new):
    def edit(path):
        text = (path / "manifest.json").read_text()
        assert old in text
        (path / "manifest.json").write_text(text.replace(old, new))

    return edit


def rewrite_manifest(change):
    """With a checksum that fits."""

    def rewrite(path):
        saved = manifest.read(Folder.at(path))
        change(saved.tables[0])
        manifest.write(Folder.at(path), saved)

    return rewrite


FAULTS = {
    "flipped bit": (lambda p: flip_last_byte(a_part(p)), DataLostError, "0-0.safetensors does not match"),
    "short part": (lambda p: a_part(p).write_bytes(b"x"), DataLostError, "0-0.safetensors has 1 bytes"),
    "missing part": (lambda p: a_part(p).unlink(), DataLostError, "0-0.safetensors is missing"),
    "no manifest": (lambda p: (p / "manifest.json").unlink(), DataLostError, "is incomplete"),
    "empty manifest": (lambda p: (p / "manifest.json").write_text(""), DataLostError, "not a whole"),
    "deep manifest": (lambda p: (p / "manifest.json").write_text("[" * 10**5), DataLostError, "not a whole"),
    "other JSON": (lambda p: (p / "manifest.json").write_text("[1]"), DataLostError, "not a whole"),
    "edited rate": (edit_manifest('"lr": 0.5', '"lr": 0.6'), DataLostError, "manifest.json does not match"),
    "newer": (edit_manifest('"version": 2', '"version": 3'), InvalidArgumentError, "version 3.*upgrade"),
    "absent": (shutil.rmtree, InvalidArgumentError, "there is no checkpoint"),
    "unknown dtype": (
        rewrite_manifest(lambda table: setattr(table.spec, "dtype", "float8")),
        InvalidArgumentError,
        "newer psrpc.*float8",
    ),
    "escaping part": (
        rewrite_manifest(lambda table: setattr(table.parts[0], "file", "../other.safetensors")),
        DataLostError,
        "not a part of it",
    ),
    "other columns": (
        rewrite_manifest(lambda table: setattr(table.spec, "dim", 2)),
        DataLostError,
        "does not have the columns",
    ),
    "huge row count": (
        rewrite_manifest(lambda table: setattr(table.parts[0], "rows", 2**32 - 1)),
        DataLostError,
        "too small",
    ),
}


@pytest.mark.parametrize(("spoil", "kind", "message"), FAULTS.values(), ids=FAULTS)
def test_an_unfit_checkpoint_is_refused_by_name(path, spoil, kind, message):
    spoil(path)
    with pytest.raises(kind, match=message) as caught:
        read_checkpoint(path)
    assert str(path) in str(caught.value)


def test_a_folder_of_checkpoints_is_explained(path):
    with pytest.raises(InvalidArgumentError, match="name one, such as one"):
        read_checkpoint(path.parent)


def test_a_manifest_may_be_saved_again_by_an_editor(path):
    document = json.loads((path / "manifest.json").read_text())
    text = json.dumps(document, indent=4, sort_keys=True).replace("\n", "\r\n")
    (path / "manifest.json").write_bytes(text.encode("utf-8-sig"))
    assert read_checkpoint(path)[ADAM.name].keys.tolist() == [1, 3, 5]


def test_format_1_still_opens():
    saved = read_checkpoint(FIXTURE)
    users = saved["users"]
    assert users.keys.tolist() == [7, 2**63]
    assert users.values.tolist() == [[-0.5, -1.0], [-1.5, -2.0]]
    assert users.state["momentum"].tolist() == [[1.0, 2.0], [3.0, 4.0]]
    assert users.lr == 0.25
    assert saved["counts"].values.tolist() == [[2**40]]
    assert saved["bias"].values.tolist() == [[0.0, 1.0, 2.0], [3.0, 4.0, 5.0]]


def test_reading_loads_no_kernels():
    script = (
        "import sys; from psrpc.checkpoint.reader import read_checkpoint as read; "
        f"read({str(FIXTURE)!r}); sys.exit('numba' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
