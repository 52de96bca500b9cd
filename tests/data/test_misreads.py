"""Input that could give wrong or shifted predictions with no word."""

import json

import pyarrow as pa
import pytest

from psrpc.data import Reader, Stream, infer_schema, save_frame
from tests.data.helpers import assert_same, evaluated, load, predicted, refused, roles, shop, text
from tests.data.test_stream import Pipe

PAIRS = "a,b,label\n" + "x,p,0\ny,q,1\n" * 9


def test_other_columns_do_not_decide_how_numbers_are_read(write):
    rows = [[f"{1 + i / 8:.3f}", "ab"[i % 2], str(i % 2)] for i in range(30)]
    schema = infer_schema([write(text([["x", "answers", "label"], *rows], "\t"))])
    found = predicted(schema, write("x\tanswers\n2.375\t1,2\n"))
    assert_same(found, predicted(schema, {"x": 2.375, "answers": "1,2"}))


@pytest.mark.parametrize("frame", [list, pa.Table.from_pylist])
def test_strings_in_a_frame_may_have_the_decimal_commas_of_the_model(write, frame):
    schema = infer_schema([write("x;label\n" + "".join(f"{i},5;{i % 2}\n" for i in range(30)))])
    assert_same(
        predicted(schema, frame([{"x": 2.375}] * 2)), predicted(schema, write("x;label\n" + "2,375;0\n" * 2))
    )
    assert_same(predicted(schema, frame([{"x": "2,5"}] * 2)), predicted(schema, [{"x": 2.5}] * 2))
    with refused("'2,375' in column x could have a decimal or a thousands mark"):
        predicted(schema, frame([{"x": "2,375"}] * 2))


@pytest.mark.parametrize(
    ("pieces", "message"),
    [
        ([b"x,p\ny,q\na,b\nx,q\n"], "line 1: cannot tell a title above the header from a row"),
        ([b"a,b\nx,p\n", b"a,b\ny,q\n"], "line 3: the header comes again"),
        ([b"a,c\n", b"x,p\n"], "lacks the training columns b"),
    ],
)
def test_a_header_out_of_place_shifts_no_prediction(write, pieces, message):
    with refused(message):
        predicted(infer_schema([write(PAIRS)]), Stream(Pipe(pieces)))


def test_files_are_predicted_in_the_order_given(write):
    schema, monday, friday = (
        infer_schema([write(PAIRS)]),
        write("a,b\nx,p\n", "mon"),
        write("a,b\ny,q\n", "fri"),
    )
    assert_same(predicted(schema, [monday, friday, monday]), predicted(schema, write("a,b\nx,p\ny,q\nx,p\n")))


def test_keys_that_differ_only_in_case_are_two_columns_if_a_row_has_both(write):
    rows = [{"m": "ab"[i % 2], "M": "cde"[i % 3], "label": i % 2} for i in range(12)]
    schema = infer_schema([path := write("".join(json.dumps(row) + "\n" for row in rows))])
    assert list(roles(schema)) == ["m", "M (2)", "label"]
    assert_same(predicted(schema, [dict(reversed(row.items())) for row in rows]), load(path))


@pytest.mark.parametrize("kind", ["csv", "json", "parquet"])
def test_ids_come_back_as_written(write, tmp_path, kind):
    rows = [
        {"user": "u", "item": item, "rating": str(i)}
        for i, item in enumerate(["Pokémon™", "Wait…", "Alien³"])
    ]
    path = save_frame(rows if kind == "json" else pa.Table.from_pylist(rows), tmp_path)
    path = write(text([rows[0], *(row.values() for row in rows)])) if kind == "csv" else path
    list((reader := Reader(infer_schema([path], ratings=True), labelled=True, ids=True)).read(path))
    assert set(reader.ids["item"].values()) == {row["item"] for row in rows}


def test_utf8_is_not_read_in_the_encoding_of_the_model(write):
    content = shop().replace("Rome", "Köln")
    with refused("is UTF-8, and the model's files were cp1252; give --encoding"):
        predicted(infer_schema([write(content.encode("cp1252"))], encoding="cp1252"), write(content))


@pytest.mark.parametrize(
    ("good", "bad"), [(PAIRS, "x\n"), (PAIRS, "x,p,7\n"), ("0 1:1\n1 2:1\n" * 9, "1 1:x\n")]
)
def test_the_rows_above_a_bad_one_in_a_stream_are_not_lost(write, good, bad):
    blocks = Reader(infer_schema([path := write(good)]), labelled=True).read(
        Stream(Pipe([(good + bad * 2).encode()]))
    )
    assert_same(next(blocks), load(path))
    with refused("standard input, line (19|20): "):
        next(blocks)


def test_a_first_record_with_no_weight_does_not_switch_weights_off(write):
    schema = infer_schema([write("a,w,label\nx,1,0\ny,2,1\n")], weight="w")
    pipe = Pipe([b'{"a": "x", "label": 0}\n', b'{"a": "x", "label": 1, "w": 9}\n'])
    assert evaluated(schema, Stream(pipe), skip_bad_rows=1).weights.tolist() == [9]


def test_a_list_column_may_be_empty_throughout_a_frame(tmp_path):
    schema = infer_schema([save_frame([{"tags": ["a"], "label": 0}, {"tags": ["b"], "label": 1}], tmp_path)])
    assert predicted(schema, pa.table({"tags": [None, None]})).offsets.tolist() == [0, 0, 0]


def test_intervals_in_a_frame_are_categories(tmp_path):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"band": pandas.cut(range(12), 3), "label": [0, 1] * 6})
    assert len(set(load(save_frame(frame, tmp_path)).keys)) == 3


def test_a_first_column_of_json_does_not_make_a_table_json_lines(write):
    rows = "".join(f'{{"k": "{i % 3}"}}\t{i % 2}\n' for i in range(30))
    assert len(load(write("doc\tlabel\n" + rows))) == 30


def test_a_first_training_row_that_is_taken_for_a_title_is_reported_once(write, caplog):
    path = write("yes,,\n" + "yes,a,b\nno,c,d\n" * 10)
    assert len(load(path, infer_schema([path], label="1"))) == 20
    assert caplog.messages == [f"{path}: what is above line 2 is taken for a title, and is not trained on"]
    assert len(load(path, infer_schema([path], label="1", header=False))) == 21


@pytest.mark.parametrize(
    ("first", "warned"), [("kg,cm", True), (",cm", True), ("kg,7", False), ("NA,", False)]
)
def test_a_row_of_units_above_codes_gets_a_warning(write, caplog, first, warned):
    schema = infer_schema([write("a,b,label\n" + "1,2,0\n3,4,1\n" * 9)], categorical=["a", "b"])
    assert len(predicted(schema, write(f"a,b\n{first}\n1,2\n3,4\n"))) == 3
    assert ("line 2: words stand above numbers" in caplog.text) == warned


@pytest.mark.parametrize(("other", "warnings"), [("007", 1), (" 7 ", 0), ("70", 0)])
def test_two_ids_that_share_a_key_get_one_warning(write, caplog, other, warnings):
    path = write(f"user,item,rating\nAnn,7,1\nBo,{other},2\nZoë,{other},3\nZoë,7,3\n")
    reader = Reader(infer_schema([path], ratings=True), labelled=True, ids=True)
    list(reader.read([path, path]))
    assert (
        len(caplog.messages) == caplog.text.count("line 3: the items '7' and '007' count as one") == warnings
    )
    assert "7" in reader.ids["item"].values()
