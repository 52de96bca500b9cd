import numpy as np
import pytest

import psrpc
from psrpc.client import encoder
from psrpc.codecs import RowCodec

ROWS = np.random.default_rng(0).normal(size=(300, 64)).astype(np.float32)


@pytest.mark.parametrize(
    ("codec", "width", "error"), [("fp16", 128, 2**-11), ("bf16", 128, 2**-8), ("int8", 68, 1 / 253)]
)
def test_size_and_error(ps, name, codec, width, error):
    assert RowCodec(codec, 64, "float32").width == width
    table, tensor = ps.table(name, 64, codec=codec), ps.tensor(name + "b", 64, dtype="float64", codec=codec)
    errors = np.abs(table.push_pull(range(300), ROWS) - ROWS) / np.abs(ROWS).max(axis=1, keepdims=True)
    assert error / 4 < errors.max() <= error
    np.testing.assert_allclose(tensor.push_pull(ROWS[0]), ROWS[0], atol=4 * error)
    assert not table.push_pull([999], np.zeros((1, 64))).any()
    table.assign(range(300), ROWS)
    np.testing.assert_array_equal(table.pull(range(300)), ROWS)


def test_top_k_sends_the_largest_first_and_the_rest_later(ps, name):
    table = ps.table(name, 64, codec="topk:0.25")
    first = table.push_pull(range(300), ROWS)
    np.testing.assert_array_equal(first != 0, np.abs(ROWS) >= np.sort(np.abs(ROWS))[:, [-16]])
    for _ in range(3):
        table.push(range(300), np.zeros_like(ROWS))
    np.testing.assert_array_equal(table.pull(range(300)), ROWS)


def test_with_no_room_for_residuals_rows_go_whole(ps, name, monkeypatch):
    monkeypatch.setattr(encoder, "MAX_RESIDUAL_BYTES", 0)
    np.testing.assert_array_equal(ps.table(name, 64, codec="topk").push_pull(range(300), ROWS), ROWS)


@pytest.mark.parametrize("value", [np.nan, 7e4])
def test_values_that_a_codec_cannot_carry_are_refused(ps, name, value):
    table = ps.table(name, codec="fp16")
    with pytest.raises(psrpc.InvalidArgumentError, match="65504"):
        table.push([1], [value])
    assert table.size() == 0


@pytest.mark.parametrize(
    ("codec", "cause"),
    [("zip", "--plugin"), ("int8", "saves nothing"), ("topk:2", "between 0 and 1"), (3, "a name")],
)
def test_a_codec_that_cannot_work_makes_no_table(ps, name, codec, cause):
    with pytest.raises(psrpc.InvalidArgumentError, match=cause):
        ps.table(name, codec=codec)
    assert ps.table(name, dim=2).dim == 2


@pytest.mark.parametrize(
    "clear", [lambda table: table.delete([1, 1]), lambda table: table.assign([1], np.zeros((1, 10)))]
)
def test_what_topk_left_out_does_not_outlive_its_row(ps, name, clear):
    table = ps.table(name, 10, codec="topk")
    table.push([1], [np.arange(10)])
    clear(table)
    assert not table.push_pull([1], np.zeros((1, 10))).any()
