"""The kernels that take a whole request, against NumPy on one operation at a time."""

import numpy as np
import pytest

from psrpc.kernels import columns as k
from psrpc.kernels.keys import find_repeats, mix64
from psrpc.protocol.client.key_plan import without_repeats
from psrpc.protocol.wire.batch import decode_columns, decode_list
from psrpc.protocol.wire.columns import ALL_KEYS, Columns
from psrpc.protocol.wire.operation import ASSIGN, COUNT, DELETE, LOAD, PULL, PUSH, SET_LR, Operation
from psrpc.spec import DTYPES
from psrpc.v1 import server_pb2 as pb
from tests.protocol.rig import encode, joined

GUARD = 0xA5


@pytest.fixture(params=range(12))
def rng(request):
    return np.random.default_rng(request.param)


@pytest.fixture
def operations(rng):
    """Of every width, some with no keys. Keys repeat, within operations and among them."""
    pool, made = rng.integers(0, 2**64, 200, np.uint64), []
    for table in range(rng.choice([1, 2, 60])):
        kind = rng.choice([PUSH, PUSH, PULL, PULL, ASSIGN, LOAD, DELETE])
        keys, values = rng.choice(pool, rng.choice([0, 1, 3, 17, 301])), None
        if kind in (PUSH, ASSIGN):
            values = (rng.normal(size=(len(keys), rng.choice([1, 2, 3, 16, 19]))) * 1000).astype(
                rng.choice(DTYPES)
            )
        elif kind == LOAD:
            values = rng.integers(0, 256, (len(keys), rng.choice([1, 5, 13, 67])), np.uint8)
        made.append(operation := Operation(table, int(kind), keys, values))
        if kind == PULL:
            operation.width = int(rng.choice([4, 8, 12, 64, 76]))
    return made


def padded(arrays):
    return joined(array.tobytes() + bytes(-array.nbytes % 8) for array in arrays)


def selection(indexes):
    return np.concatenate([list(map(len, indexes)), *indexes]).astype(np.uint32).tobytes()


def some_of_each(rng, operations):
    return [np.flatnonzero(rng.random(len(each.keys)) < rng.choice([0, 0.5, 1])) for each in operations]


def first_seen(operation):
    """Where each distinct key first is, and each key's position among those."""
    if operation.kind not in (PUSH, PULL):
        return np.arange(len(operation.keys)), np.arange(len(operation.keys))
    _, firsts, inverse = np.unique(operation.keys, return_index=True, return_inverse=True)
    return np.sort(firsts), np.argsort(np.argsort(firsts))[inverse]


def rows_for(rng, operations):
    return [
        rng.integers(0, 256, (len(each.keys), each.width * (each.kind == PULL)), np.uint8)
        for each in operations
    ]


def guarded(size):
    """Room for a kernel's output, followed by bytes that it must leave alone."""
    whole = np.full(size + 64, GUARD, np.uint8)
    return whole[:size], whole[size:]


def test_route_gives_each_owner_its_keys_in_order(rng, operations):
    for shards, count in ((1, 1), (7, 3), (256, 8)):
        owners = rng.integers(0, count + 1, shards, np.int32)
        owned = [owners[mix64(each.keys) % np.uint64(shards)] for each in operations]
        expected = [selection([np.flatnonzero(each == owner) for each in owned]) for owner in range(count)]
        assert list(map(bytes, Columns.of(operations).route(owners, count))) == expected


@pytest.mark.parametrize("with_keys", [True, False])
def test_take_packs_the_selected_keys_and_rows(rng, operations, with_keys):
    columns, indexes = Columns.of(operations), some_of_each(rng, operations)
    pairs = list(zip(operations, indexes, strict=True))
    expected = (
        joined(k.HEADER.pack(each.table, each.kind, 0, len(at), each.width, 0, 0) for each, at in pairs)
        + joined(each.keys[at] for each, at in pairs if with_keys)
        + padded(each.values[at] for each, at in pairs if each.values is not None)
    )
    given = columns.headers, columns.keys if with_keys else b"", columns.values, selection(indexes)
    out, beyond = guarded(len(expected))
    assert k.take.run(*given, out[:-1]) == len(expected) and (out == GUARD).all()
    assert k.take.run(*given, out) == len(expected)
    assert out.tobytes() == expected and (beyond == GUARD).all()


def test_put_answer_fills_only_the_selected_rows(rng, operations):
    headers, rows = Columns.of(operations).headers, rows_for(rng, operations)
    indexes, whole = some_of_each(rng, operations), padded(rows)
    payload = padded(each[at] for each, at in zip(rows, indexes, strict=True))
    out, beyond = guarded(len(whole))
    out[:] = 0
    assert k.put_answer.run(headers, selection(indexes), payload[:-1], out) == len(payload) and not out.any()
    assert k.put_answer.run(headers, selection(indexes), payload, out) == len(payload)
    for each, at in zip(rows, indexes, strict=True):
        each[np.setdiff1d(np.arange(len(each)), at)] = 0
    assert out.tobytes() == padded(rows)
    assert k.put_answer.run(headers, ALL_KEYS, whole, out) == len(whole)
    assert out.tobytes() == whole and (beyond == GUARD).all()


def test_an_answers_last_padding_needs_no_room():
    out, beyond = guarded(12)
    assert k.put_answer.run(k.HEADER.pack(1, PULL, 0, 3, 4, 0, 0), ALL_KEYS, bytes(range(16)), out) == 16
    assert out.tolist() == list(range(12)) and (beyond == GUARD).all()


def test_repeats_are_found_within_each_push_and_pull(operations):
    columns, (firsts, inverses) = Columns.of(operations), zip(*map(first_seen, operations), strict=True)
    found = find_repeats(columns.headers, columns.keys, count := len(columns.keys) // 8)
    expected = [selection(inverses), selection(firsts)] if sum(map(len, firsts)) < count else None
    assert (found and [each.tobytes() for each in found]) == expected


def test_the_search_for_repeats_stays_within_the_memory_that_it_asks_for(operations):
    columns = Columns.of(operations)
    scratch, beyond = guarded(-k.find_repeats.run(columns.headers, columns.keys, 1, bytearray()))
    distinct = k.find_repeats.run(columns.headers, columns.keys, 1, scratch)
    assert distinct == sum(len(first_seen(each)[0]) for each in operations) and (beyond == GUARD).all()


def test_a_pushs_repeats_are_summed_in_order_and_other_writes_keep_theirs(operations):
    firsts, inverses = zip(*map(first_seen, operations), strict=True)
    repeats = tuple(np.frombuffer(selection(each), np.uint32) for each in (inverses, firsts))
    distinct = without_repeats(Columns.of(operations), repeats, operations).operations()
    for given, left, first, inverse in zip(operations, distinct, firsts, inverses, strict=True):
        assert np.array_equal(left.keys, given.keys[first])
        if given.values is not None and len(first):
            np.add.at(total := np.zeros_like(given.values[first]), inverse, given.values)
            assert np.array_equal(left.values.view(total.dtype), total)


def test_take_answer_gives_each_repeat_its_row(rng, operations):
    firsts, inverses = zip(*map(first_seen, operations), strict=True)
    distinct = Columns.of(operations).take(selection(firsts))
    rows = rows_for(rng, distinct.operations())
    expected = padded(each[inverse] for each, inverse in zip(rows, inverses, strict=True))
    out, beyond = guarded(len(expected))
    out[:] = 0
    k.take_answer.run(distinct.headers, selection(inverses), padded(rows), out)
    assert out.tobytes() == expected and (beyond == GUARD).all()


def test_describe_and_measure_count_every_byte(rng, operations):
    columns = Columns.of(operations)
    size, answer_bytes, _ = k.describe.run(columns.headers, b"")
    assert size == sum(len(each.keys) * (8 + each.width) for each in operations)
    assert answer_bytes == len(padded(rows_for(rng, operations)))
    values = padded(each.values for each in operations if each.values is not None)
    assert k.measure.run(columns.headers) == (sum(each.keys.nbytes for each in operations), len(values), 0)


@pytest.mark.parametrize(
    ("request_", "earlier", "traits"),
    [
        ([(PULL, 0, 3), (PULL, 0, 5)], [], k.HAS_PULL),
        ([(PUSH, 0, 3), (PULL, 0, 5)], [(PULL, 0, 3), (PULL, 0, 5)], k.HAS_WRITE | k.HAS_PULL | k.IS_ALIKE),
        ([(PUSH, 0, 3), (PUSH, 0, 5)], [(PULL, 0, 5), (PULL, 0, 3)], k.HAS_WRITE),
        ([(PUSH, 0, 3), (PUSH, 0, 5)], [(PULL, 0, 3)], k.HAS_WRITE),
        ([(PUSH, 0, 3), (ASSIGN, 0, 5)], [(PULL, 0, 3), (PULL, 0, 5)], k.HAS_WRITE),
        ([(DELETE, 0, 3)], [(ASSIGN, 0, 3)], k.HAS_WRITE | k.IS_ALIKE),
        ([(PULL, 0, 3), (COUNT, 0, 0)], [], k.HAS_PULL | k.HAS_QUERY | k.IS_FOR_ALL),
        ([(SET_LR, 0, 0)], [], k.HAS_WRITE | k.IS_FOR_ALL),
        ([(PUSH, k.CLOCKED, 3)], [], k.HAS_WRITE | k.IS_FOR_ALL),
        ([(PUSH, k.CLOCKED | k.PARTIAL, 3), (PULL, k.CLOCKED, 3)], [], k.HAS_WRITE | k.HAS_PULL),
    ],
)
def test_describe_gives_a_requests_traits(request_, earlier, traits):
    headers = (joined(k.HEADER.pack(1, *each, 4, 0, 0) for each in given) for given in (request_, earlier))
    assert k.describe.run(*headers)[2] == traits


def contents(operation):
    values = b"" if operation.values is None else operation.values.tobytes()
    header = operation.table, operation.kind, operation.flags, operation.clock
    return header, operation.keys.tobytes(), values, operation.detail.lr


def test_both_forms_of_a_batch_decode_to_the_same_columns(rng, operations):
    for operation in operations:
        if operation.kind == PULL or not len(operation.keys):  # A list has no widths, only sizes of values.
            operation.width = 0
        operation.flags = int(rng.choice([0, 0, k.PARTIAL, k.ENCODED]))
        if rng.random() < 0.3:
            operation.clock = 2**63, int(rng.integers(2**40))
        if rng.random() < 0.3:
            operation.detail = pb.Operation(lr=1 + rng.random())
    request, payload = encode(1, pb.Batch(), operations, "list")
    listed = decode_list(request.batch, memoryview(payload), None)
    request, payload = encode(1, pb.Batch(), operations, "columns")
    columns = decode_columns(request.batch, request.batch.columns, memoryview(payload), None)
    assert (listed.headers, listed.flags) == (columns.headers, columns.flags)
    for decoded in (listed, columns):
        assert list(map(contents, decoded.operations())) == list(map(contents, operations))
