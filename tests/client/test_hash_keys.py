"""`hash_keys` is fixed for good. The expected keys come from xxHash's reference library."""

import hashlib
import re
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

from psrpc import InvalidArgumentError, hash_keys

VECTORS = [
    ("", "", 0xEF46DB3751D8E999),
    ("a", "", 0xD24EC4F1A98C6E5B),
    ("user_42", "", 0x42D3ACBA1377E487),
    ("user_42", "item", 0xC8DCDDBD968894D1),
    ("café 漢😀", "", 0x000B3181F881255B),
    ("3f2504e0-4f89-11d3-9a0c-0305e82c3301", "user", 0x7C3A040678F1D0B6),
]
# Each length of UTF-8 at both its ends, and a zero inside. A plain block comes first, and there are several blocks.
EDGES = ["", "a\0b", "\x7f\x80", "\u07ff\u0800", "\ud7ff\ue000\uffff", "\U00010000\U0010ffff", "Ā", "x" * 40]
TEXTS = [f"id{number}" for number in range(17_000)] + EDGES + EDGES


def swapped(array):
    return array.astype(array.dtype.newbyteorder())


def encoded(texts):
    return [text.encode() for text in texts]


LAYOUTS = {
    "list": list,
    "tuple": tuple,
    "NumPy's scalars": lambda texts: list(np.array(texts)),
    "U": np.array,
    "U, the other byte order": lambda texts: swapped(np.array(texts)),
    "U, strided": lambda texts: np.repeat(texts, 2)[::2],
    "S": lambda texts: np.array(encoded(texts)),
    "T": lambda texts: np.array(texts, "T"),
    "O": lambda texts: np.array(texts, object),
    "O, backwards": lambda texts: np.array(texts[::-1], object)[::-1],
    "string": pa.array,
    "large_string": lambda texts: pa.array(texts, pa.large_string()),
    "string_view": lambda texts: pa.array(texts, pa.string_view()),
    "binary": lambda texts: pa.array(encoded(texts)),
    "chunked": lambda texts: pa.chunked_array([texts[:3], [], texts[3:]], pa.string()),
    "dictionary": lambda texts: pa.array(texts).dictionary_encode(),
    "dictionary of views": lambda texts: pa.DictionaryArray.from_arrays(
        np.arange(len(texts)), pa.array(texts, pa.string_view())
    ),
    "dictionary with an unused null": lambda texts: pa.array([*texts, None]).dictionary_encode(
        null_encoding="encode"
    )[:-1],
}


@pytest.mark.parametrize(("value", "salt", "key"), VECTORS)
def test_the_documented_keys(value, salt, key):
    assert hash_keys([value], salt).tolist() == [key]
    assert hash_keys([value.encode()], salt.encode()).tolist() == [key]


def test_every_length_of_bytes():
    keys = hash_keys([bytes(range(255 - size, 255)) for size in range(256)], "salt")
    digest = hashlib.sha256(keys.astype("<u8").tobytes()).hexdigest()
    assert digest == "abdb63d0638f7eaf50cd05da7f8d8847615c0b50a880f7177c4f437f5b7e7421"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_keys(layout):
    values, expected = LAYOUTS[layout](TEXTS), hash_keys(encoded(TEXTS), "salt")
    for part in (slice(None), slice(16_995, -1), slice(0)):
        keys = hash_keys(values[part], "salt")
        assert keys.dtype == np.uint64
        assert np.array_equal(keys, expected[part])


@pytest.mark.parametrize("dtype", [object, "string[python]", "string[pyarrow]", "category"])
def test_pandas(dtype):
    pandas = pytest.importorskip("pandas")
    assert np.array_equal(hash_keys(pandas.Series(TEXTS, dtype=dtype)), hash_keys(TEXTS))
    assert np.array_equal(hash_keys(pandas.Index(TEXTS, dtype=dtype)), hash_keys(TEXTS))
    with pytest.raises(InvalidArgumentError, match=r"values\[1\] is missing"):
        hash_keys(pandas.Series(["a", None], dtype=dtype))


def test_another_library_s_column_is_read_through_arrow():
    class Column:
        def __arrow_c_stream__(self, requested_schema=None):
            return pa.chunked_array([EDGES]).__arrow_c_stream__(requested_schema)

    assert np.array_equal(hash_keys(Column()), hash_keys(iter(EDGES)))


def test_trailing_zeros_count_except_where_numpy_drops_them():
    plain, padded = hash_keys([b"a", b"a\0"])
    assert plain != padded
    assert hash_keys(pa.array([b"bb", b"a\0"], pa.binary(2))[1:]) == padded
    assert hash_keys(np.array([b"a\0"])) == plain


def test_keys_have_the_shape_of_the_values():
    rows = [["a", "b", "c"], ["d", "e", "f"]]
    expected = hash_keys(list("abcdef")).reshape(2, 3)
    for values in (rows, np.array(rows), np.array(rows, object, order="F"), np.array(rows, "T")):
        assert np.array_equal(hash_keys(values), expected)
    assert hash_keys(np.array("a")).shape == ()
    assert hash_keys(np.empty((0, 3))).shape == (0, 3)
    assert hash_keys(pa.array([])).shape == (0,)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ("abc", "many strings, not one"),
        (b"abc", "many strings, not one"),
        (7, "a list or an array of strings, not 7"),
        ([*TEXTS, None], f"values[{len(TEXTS)}] is missing"),
        (["a", float("nan")], "values[1] is missing"),
        ([["a"], [None]], "values[1, 0] is missing"),
        (np.ma.array(["a", "b"], mask=[False, True]), "values[1] is missing"),
        (np.array(["a", None], np.dtypes.StringDType(na_object=None)), "values[1] is missing"),
        (pa.chunked_array([["a"], ["b", None]]), "values[2] is missing"),
        (pa.array(["a", None]).dictionary_encode(null_encoding="encode"), "values[1] is missing"),
        (["a", 7], "values[1] is 7 (int), not str or bytes"),
        ([b"a", np.int64(7)], "(int64), not str or bytes"),
        (np.arange(3), "not of int64; integer ids are keys as they are"),
        (pa.array([1.5]), "not of double"),
        (pa.table({"id": ["a"]}), "a column of strings or bytes, not of struct"),
        ([["a"], ["b", "c"]], "nested lists must be of equal length"),
        (["a", "\ud800"], "values[1] is '\\ud800', whose lone surrogate"),
        (np.array([*TEXTS, "\udfff"]), f"values[{len(TEXTS)}] is '\\udfff', whose lone surrogate"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_is_not_a_string_is_refused_by_position(values, message):
    with pytest.raises(InvalidArgumentError, match=re.escape(message)):
        hash_keys(values)


@pytest.mark.parametrize("salt", [None, 0, 7, "\ud800"], ids=ascii)
def test_a_salt_is_a_string(salt):
    with pytest.raises(InvalidArgumentError, match="salt must be"):
        hash_keys(["a"], salt)


def test_a_list_needs_neither_arrow_nor_pandas():
    code = "import psrpc, sys; psrpc.hash_keys(['a']); assert not {'pyarrow', 'pandas'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
