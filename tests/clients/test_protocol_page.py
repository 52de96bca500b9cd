"""Other languages are checked against the vectors in docs/protocol.md, so those must be psrpc's own."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from psrpc.codecs import RowCodec
from psrpc.kernels.keys import mix64
from psrpc.protocol.wire.batch import encode_list
from psrpc.protocol.wire.columns import Columns
from psrpc.protocol.wire.operation import PULL, PUSH, Operation
from psrpc.v1 import server_pb2

PAGE = (Path(__file__).parents[2] / "docs/protocol.md").read_text()
ROWS = re.findall(r"^\| (\d+) \| (0x\w+) \| (\d+) \| (\d+) \|$", PAGE, re.MULTILINE)
KEYS, MIXED, OF_256, OF_1000 = ([int(cell, 0) for cell in column] for column in zip(*ROWS, strict=True))


def test_vectors_match_the_mixer():
    assert {0, 2**53 + 1, 2**64 - 1} <= set(KEYS)
    assert mix64(np.array(KEYS, np.uint64)).tolist() == MIXED


@pytest.mark.parametrize("shards, expected", [(256, OF_256), (1000, OF_1000)])
def test_vectors_match_the_routing(shards, expected):
    columns = Columns.of([Operation(1, PULL, np.array(KEYS, np.uint64))])
    selections = columns.route(np.arange(shards, dtype=np.int32), shards)
    routed = {at: shard for shard, chosen in enumerate(selections) for at in chosen.cast("I")[1:]}
    assert [routed[at] for at in range(len(KEYS))] == expected


def test_the_printed_mixer_is_the_real_one():
    names = {}
    exec(re.search(r"```python\n(def mix64.*?)```", PAGE, re.DOTALL)[1], names)
    keys = np.random.default_rng(0).integers(2**64, size=1000, dtype=np.uint64)
    assert [names["mix64"](key) for key in keys.tolist()] == mix64(keys).tolist()


def test_the_printed_payload_is_what_is_sent():
    push = Operation(1, PUSH, np.array([7], np.uint64), np.array([[1.5]], np.float32))
    printed = bytes.fromhex(re.search(r"```text\n([0-9a-f ]+)\n```", PAGE)[1])
    assert b"".join(encode_list(Columns.of([push]), server_pb2.Batch())[0]) == printed


@pytest.mark.parametrize("codec", ["fp16", "bf16", "int8", "topk:0.5"])
def test_the_printed_encodings_decode_to_their_rows(codec):
    data, row = re.search(rf"^\| `{codec}` \| `([0-9a-f ]+)` \| `(.+)` \|$", PAGE, re.MULTILINE).groups()
    data, row = np.frombuffer(bytes.fromhex(data), np.uint8), json.loads(row)
    assert RowCodec(codec, len(row), "float32").decode(data[None]).tolist() == [row]
