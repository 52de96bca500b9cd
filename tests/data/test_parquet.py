from datetime import date
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from psrpc.data import column_keys, find_files, infer_schema, make_splits
from tests.data.helpers import HEADER, assert_same, load, refused, roles, shop, shop_rows, text

CITY, AGE, SPEND, JOINED, LABEL = map(list, zip(*shop_rows(), strict=True))
DAYS = pa.array(map(date.fromisoformat, JOINED))
PLAIN = {
    "city": CITY,
    "age": pa.array(map(int, AGE)),
    "spend": pa.array(map(float, SPEND)),
    "joined": DAYS,
    "label": pa.array(map(int, LABEL)),
}


@pytest.fixture
def parquet(write):
    def parquet(**columns):
        path = write("")
        pq.write_table(pa.table({**PLAIN, **columns}), path, row_group_size=7)
        return path

    return parquet


@pytest.mark.parametrize(
    ("name", "column"),
    [
        ("city", pa.array(CITY).dictionary_encode()),
        ("city", pa.array(CITY, pa.large_string())),
        ("city", pa.array(CITY, pa.binary())),
        ("age", PLAIN["age"].cast(pa.uint8())),
        ("age", PLAIN["age"].cast(pa.float64())),
        ("spend", PLAIN["spend"].cast(pa.float32())),
        ("spend", pa.array(map(Decimal, SPEND))),
        ("joined", DAYS.cast(pa.timestamp("ns"))),
        ("joined", DAYS.cast(pa.timestamp("us")).cast(pa.timestamp("us", "Asia/Tokyo"))),
        ("joined", pa.array(f"{d[8:]}/{d[5:7]}/{d[:4]}" for d in JOINED)),
        ("label", PLAIN["label"].cast(pa.bool_())),
    ],
    ids=lambda value: str(getattr(value, "type", value)),
)
def test_every_type_reads_as_its_csv_export_does(write, parquet, name, column):
    path, csv = parquet(**{name: column}), write(shop())
    assert_same(load(path), load(csv))
    assert_same(load(path, infer_schema([csv])), load(csv))


def test_nulls_and_nans_are_empty_cells(write, parquet):
    rows = shop_rows()
    rows[0][:3] = "", "", ""
    rows[1][0] = "São Paulo"
    path = parquet(
        city=[None, "Sa\u0303o Paulo", *CITY[2:]],
        age=[None, *map(int, AGE[1:])],
        spend=[float("nan"), *map(float, SPEND[1:])],
    )
    assert_same(load(path), load(write(text([HEADER, *rows]))))


def test_records_and_null_columns_are_left_out_aloud(parquet):
    path = parquet(place=[{"x": 1}] * 60, grid=[[[1]]] * 60, nothing=pa.nulls(60))
    schema = infer_schema([path])
    assert "place (records), grid (records), nothing (empty)" in schema.describe()[-1]
    assert_same(load(path, schema), load(parquet()))
    with refused("column place holds records"):
        infer_schema([path], categorical=["place"])


@pytest.mark.parametrize(
    "kind", [pa.list_(pa.string()), pa.large_list(pa.string()), pa.list_(pa.int64())], ids=str
)
@pytest.mark.parametrize("flags", [{}, {"categorical": ["tags"]}])
def test_each_element_of_a_list_has_a_key(write, kind, flags):
    lists = [["1", "2"], ["2"], [], None, ["3", "1", "2"]]
    tags = pa.array(lists).cast(kind)
    pq.write_table(pa.table({"tags": tags, "label": [0, 1, 0, 1, 1]}), path := write(""))
    schema = infer_schema([path], **flags)
    found = load(path, schema)
    assert found.offsets.tolist() == [0, 2, 3, 3, 3, 6] and set(found.values) == {1}
    assert found.keys.tolist() == column_keys(schema, "tags", [1, 2, 2, 3, 1, 2]).tolist()
    with refused("column tags holds single values"):
        load(write("tags,label\n1|2,0\n"), schema)


def test_a_list_of_fractions_is_a_vector(write):
    vectors = pa.array([[0.5, -1.5], [2.5, None], [0.0, 1.0]], pa.list_(pa.float32(), 2))
    pq.write_table(pa.table({"v": vectors, "label": [0, 1, 0]}), path := write(""))
    found = load(path)
    assert found.keys[0] == found.keys[2] != found.keys[1] == found.keys[4]
    assert found.values[[1, 2, 4]] / found.values[0] == pytest.approx([-3, 5, 2])


def test_splits_cover_each_row_once(parquet):
    path = parquet(label=range(60))
    schema = infer_schema([path], task="regression")
    assert len(make_splits([path], schema, 1)) == 9
    for target_bytes in (1, 1000, 10**6):
        assert load(path, schema, target_bytes).labels.tolist() == list(range(60))


def test_a_bad_row_is_reported_by_number(parquet):
    path = parquet(label=[*LABEL[:30], None, *LABEL[31:]])
    with refused(f"{path}, row 31: the row has no label"):
        load(path)


def test_a_cut_download_is_refused(write, parquet):
    with refused("damaged or cut short"):
        load(write(Path(parquet()).read_bytes()[:-100]))


def test_partition_columns_are_said_to_be_unread(tmp_path):
    pq.write_to_dataset(pa.table(PLAIN), tmp_path, partition_cols=["city"])
    schema = infer_schema(find_files([tmp_path]))
    assert schema.estimated_rows == 60 and "city" not in roles(schema)
    assert any(line.startswith("Not read: city") for line in schema.describe())
