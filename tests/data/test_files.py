import io
import lzma
import os
import random
import tracemalloc
import zipfile

import fsspec
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest

from psrpc.data import find_files, infer_schema, make_splits, read
from psrpc.data.files import CHUNK_BYTES
from psrpc.data.text import MAX_ROW_BYTES
from tests.data.helpers import assert_same, load, predicted, refused, shop

CODECS = ["gzip", "bz2", "zstd", "lz4", "xz", "zip"]
SPARSE = "".join(f"{i % 2} {i}:1 {i + 7}:0.5\n" for i in range(200))


def zipped(members):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return out.getvalue()


def compress(content, codec):
    if codec == "zip":
        return zipped({"rows": content, "__MACOSX/._rows": "junk"})
    if codec == "xz":
        return lzma.compress(content.encode(), preset=0)
    out = pa.BufferOutputStream()
    with pa.CompressedOutputStream(out, codec) as stream:
        stream.write(content.encode())
    return out.getvalue().to_pybytes()


def test_folders_and_globs_give_each_data_file_once(write, tmp_path):
    wanted = [write("x", name) for name in ("d/a.csv", "d/b[1].csv", "d/more/c.csv")]
    for name, content in {"_SUCCESS": "", ".a.crc": "x", "_logs/a": "x", "empty": ""}.items():
        write(content, f"d/{name}")
    assert find_files([tmp_path / "d"]) == wanted
    assert find_files([f"{tmp_path}/**/*.csv", wanted[1]]) == wanted


def test_what_is_not_a_data_file_is_refused(tmp_path):
    with refused("no file matches"):
        find_files([tmp_path / "*.csv"])
    with refused("holds no data files"):
        find_files([tmp_path])
    with refused("cannot read nosuch://bucket/rows.csv.*Protocol not known"):
        find_files(["nosuch://bucket/rows.csv"])
    os.mkfifo(tmp_path / "pipe")
    with refused("not a regular file"):
        find_files([tmp_path / "pipe"])


@pytest.mark.parametrize("content", [shop(), SPARSE], ids=["csv", "libsvm"])
@pytest.mark.parametrize("codec", CODECS)
def test_compression_changes_nothing(write, codec, content):
    assert_same(load(write(compress(content, codec)), target_bytes=50), load(write(content)))


@pytest.mark.parametrize("codec", CODECS)
def test_a_cut_download_is_refused(write, codec):
    with refused("damaged or cut short"):
        load(write(compress(SPARSE, codec)[:-30]))


@pytest.mark.parametrize("codec", ["gzip", "bz2", "zstd", "xz"])
def test_joined_archives_are_read_to_the_end(write, codec):
    assert len(load(write(compress(SPARSE, codec) * 2))) == 400


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("x,y\n", "no rows to train on"),
        ("1\n0\n1\n", "both a label and a feature"),
        (shop().encode("utf-16"), "give --encoding utf-16"),
        ((shop() + "Köln,1,1,,1\n").encode("latin-1"), "line 62: the text is not UTF-8.*--encoding"),
        (zipped({"a": shop(), "b": shop()}), "just one file"),
        ('[{"x": 1, "y": 0},\n{"x": 2, "y": 1}]\n', "one JSON document; write one object on each line"),
        ("% About\n@RELATION r\n@attribute x real\n@data\n1,0\n2,1\n", "ARFF"),
        ("<!DOCTYPE html>\n<p>Sign in, please</p>\n", "HTML"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "bytes",
)
def test_files_that_are_not_data_are_named_for_what_they_are(write, content, message):
    with refused(message):
        load(write(content))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-8-sig"])
@pytest.mark.parametrize("packed", [False, True])
def test_an_encoding_is_named_once_and_remembered(write, encoding, packed):
    content = shop().replace("Rome", "Köln")
    path = write(lzma.compress(content.encode(encoding), preset=0) if packed else content.encode(encoding))
    schema, expected = infer_schema([path], encoding=encoding.upper()), load(write(content))
    assert_same(load(path, schema, target_bytes=100), expected)
    assert_same(predicted(schema, path), expected)
    assert_same(predicted(schema, write(content), encoding="utf-8"), expected)


def test_a_wrong_encoding_is_refused(write):
    with refused("is not ascii text.*--encoding"):
        infer_schema([write(shop() + "Köln,1,1,,1\n")], encoding="ascii")
    for name in ("klingon", "hex"):
        with refused(f"--encoding {name} is not a text encoding"):
            infer_schema([write(shop())], encoding=name)


def test_zstandard_may_begin_with_a_skippable_frame(write):
    frame = b"\x50\x2a\x4d\x18\x04\0\0\0size" + compress(SPARSE, "zstd")
    assert_same(load(write(frame * 2)), load(write(SPARSE * 2)))


@pytest.mark.parametrize("pattern", ["", "/*/*.csv", "/day=1"])
def test_a_delta_lake_table_is_refused(write, tmp_path, pattern):
    write(shop(), "t/day=1/a.csv")
    write("{}", "t/_delta_log/0.json")
    with refused("_delta_log"):
        find_files([f"{tmp_path}/t{pattern}"])


def test_files_may_be_urls(write, tmp_path):
    fs, root = fsspec.filesystem("memory"), f"memory://{tmp_path}"
    expected = load(local := write(shop()))
    fs.pipe(
        {
            f"{root}/a.csv": shop().encode(),
            f"{root}/b/c.gz": compress(shop(), "gzip"),
            f"{root}/_SUCCESS": b"",
        }
    )
    with fs.open(f"{root}/b/d.parquet", "wb") as file:
        pa.parquet.write_table(pa.csv.read_csv(local), file)
    paths = find_files([root])
    assert paths == [f"{root}/{name}" for name in ("a.csv", "b/c.gz", "b/d.parquet")]
    assert find_files([f"{root}/b/*.gz"]) == paths[1:2]
    for path in paths:
        assert_same(load(path, target_bytes=300), expected)
    fs.rm(root, recursive=True)


SHAPES = {
    "libsvm": ("# top\n", lambda i, pad: f"{i} 1:1 # {pad}"),
    "csv": ("\ufeffTitle\n\nlabel,x\n", lambda i, pad: f"{i},a{pad}"),
    "quoted": ("label,x\n", lambda i, pad: f'{i},"a,""{pad}"'),
    "multiline": ("label,x\n", lambda i, pad: f'{i},"a\n7,{pad}\n"' if i % 17 == 3 else f"{i},b"),
    "ratings": ("", lambda i, pad: f"u{pad}::m::{i}"),
}


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("shape", SHAPES)
def test_splits_cover_each_row_once(write, shape, end):
    r = random.Random(shape)
    top, row = SHAPES[shape]
    lines = [row(i, "x" * r.randrange(12)) + "\n" * r.choice([1, 1, 1, 2]) for i in range(12)]
    path = write((top + "".join(lines)).rstrip("\n").replace("\n", end))
    schema = infer_schema([path], task="regression")
    for target_bytes in (1, 7, 64, 10**6):
        assert load(path, schema, target_bytes).labels.tolist() == list(range(12))
    if end != "\r" and shape != "multiline":
        assert len(make_splits([path], schema, 20)) > 4


@pytest.mark.parametrize("shape", ["libsvm", "csv", "multiline"])
def test_rows_and_line_numbers_survive_chunk_ends(write, shape):
    top, row = SHAPES[shape]
    content = top + "".join(row(i, "x" * 9000) + "\n" for i in range(4500 if shape == "multiline" else 300))
    assert len(content) > 2 * CHUNK_BYTES
    schema = infer_schema([write(top + "".join(row(i, "x" * i) + "\n" for i in range(5)))], task="regression")
    labels = load(write(content), schema).labels
    assert labels.tolist() == list(range(4500 if shape == "multiline" else 300))
    with refused(f"line {content.count(chr(10)) + 1}: the label 'x'"):
        load(write(content + ("x 1:1" if shape == "libsvm" else "x,b")), schema, 10**6)


def test_a_row_past_the_limit_is_refused(write):
    with refused("line 201: the row is longer than 8 MiB"):
        load(write(SPARSE + "1 " + "1:1 " * (MAX_ROW_BYTES // 3)), infer_schema([write(SPARSE)]))


def test_a_file_that_shrinks_is_refused(write):
    path = write(SPARSE, "rows")
    schema = infer_schema([path])
    [split] = make_splits([path], schema, 10**6)
    write(SPARSE[:100], "rows")
    with refused("has shrunk"):
        list(read(split, schema))


def test_memory_does_not_grow_with_the_file(write):
    def peak(chunks):
        path = write(compress(rows * (chunks * CHUNK_BYTES // len(rows)), "zstd"))
        [split] = make_splits([path], schema, 1)
        tracemalloc.start()
        try:
            assert sum(1 for _ in read(split, schema)) >= chunks
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    rows = "".join(f"{i % 2}\t{i % 7}\tvalue-of-some-length-{i % 5}\n" for i in range(100))
    schema = infer_schema([write(rows)])
    assert peak(15) < 1.2 * peak(3)
