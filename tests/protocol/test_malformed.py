"""Valid messages with seeded damage. A server may refuse one, but must not raise or change a row if it does."""

import random
from collections import Counter

import numpy as np
import pytest
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError

from psrpc import optim
from psrpc.kernels.columns import CLOCKED, ENCODED, HEADER, HEADER_BYTES
from psrpc.kernels.keys import mix64
from psrpc.protocol.wire import operation as kinds
from psrpc.protocol.wire.batch import decode_columns, decode_list
from psrpc.protocol.wire.failures import ProtocolError
from psrpc.protocol.wire.operation import Operation
from psrpc.protocol.wire.shards import each_shard, to_bitmap
from psrpc.spec import IDLE_BYTES, TableSpec
from psrpc.v1 import server_pb2 as pb
from tests.protocol.rig import FORMS, Rig, encode, joined, push

SPECS = [
    TableSpec("async", dim=3, codec="fp16", optimizer=optim.SGD(lr=0.5, momentum=0.5)),
    TableSpec("sync", dim=3, optimizer=optim.SGD(lr=0.5, momentum=0.5), consistency="sync", reduce="mean"),
    TableSpec("bounded", dim=2, dtype="int32", consistency="bounded"),
    TableSpec("limited", dim=1, admit_after=2, max_rows=1000),
]
CLIENT_KINDS = sorted(kinds.READS | kinds.WRITES)
KEYS = np.arange(64, dtype=np.uint64)


def valid_operations(rng, node, session, sequence):
    """With their batch: a client's or, with a stamp, that of the head of the other chain."""
    is_entry = rng.random() < 0.3
    shards = node.duties.held & ~node.duties.headed if is_entry else node.duties.headed
    keys = keys_in(node, shards)
    batch = pb.Batch(index=1, session=session.id, sequence=sequence, shards=to_bitmap(shards))
    operations = []
    for table in rng.choices(list(session.tables.values()), k=rng.randint(1, 3)):
        kind = rng.choice([*CLIENT_KINDS, kinds.PUSH, *([kinds.CLOSE, kinds.REFUSE] * is_entry)])
        some, values, flags = keys[: rng.randint(0, 4)], None, 0
        if kind in (kinds.PUSH, kinds.ASSIGN):
            values = np.ones((len(some), table.spec.dim), table.spec.dtype)
            if kind == kinds.PUSH and table.spec.codec and not is_entry:
                flags, values = ENCODED, values.astype(np.float16)
        elif kind == kinds.LOAD:
            values = np.zeros((len(some), node.replica.tables[table.id].store.record_bytes), np.uint8)
        operations.append(operation := Operation(table.id, kind, some, values))
        operation.flags = flags
        if table.clock:
            operation.clock = table.clock[0], sequence // 8
        if kind == kinds.SET_LR or rng.random() < 0.3:
            operation.detail = pb.Operation(lr=0.25)
    if is_entry:
        batch.stamp.epoch, batch.stamp.count = node.epoch, 1000 + sequence
        if rng.random() < 0.2:
            operations += next(node.replica.export(shards)).operations()
    return batch, operations


def keys_in(node, shards):
    return KEYS[np.isin(mix64(KEYS) % node.view.shards, list(each_shard(shards)))]


def valid_message(rng, node, session, sequence, form):
    return encode(node.epoch, *valid_operations(rng, node, session, sequence), form)


def valid_pair(rng, node, session, sequence, form):
    """A pull that has its keys kept, and a batch that names them."""
    batch, operations = valid_operations(rng, node, session, sequence)
    first = pb.Batch(index=1, session=session.id, sequence=sequence, shards=batch.shards, keep_keys=True)
    if batch.HasField("stamp"):
        first.stamp.CopyFrom(batch.stamp)
        batch.stamp.count += 1
    pulls = [Operation(operation.table, kinds.PULL, operation.keys) for operation in operations]
    batch.index, batch.keys_of = 2, 1
    return encode(node.epoch, first, pulls, form), encode(node.epoch, batch, operations, form)


def damage_field(rng, message):
    field = rng.choice(message.DESCRIPTOR.fields)
    value = getattr(message, field.name)
    if field.message_type:
        if field.is_repeated:
            value = rng.choice(value) if value and rng.random() < 0.9 else value.add()
        if value.DESCRIPTOR.fields:
            damage_field(rng, value)
    elif field.is_repeated:
        value.append(rng.randint(0, 3))
    elif field.type == FieldDescriptor.TYPE_BYTES:
        setattr(message, field.name, rng.randbytes(rng.choice([0, 1, 2, 600])))
    elif field.type == FieldDescriptor.TYPE_DOUBLE:
        setattr(message, field.name, rng.choice([-1, np.nan, np.inf]))
    elif field.type == FieldDescriptor.TYPE_BOOL:
        setattr(message, field.name, not value)
    elif field.type != FieldDescriptor.TYPE_STRING:
        bits = {
            FieldDescriptor.TYPE_UINT32: 32,
            FieldDescriptor.TYPE_ENUM: 31,
            FieldDescriptor.TYPE_INT64: 63,
        }
        top = 2 ** bits.get(field.type, 64)
        setattr(
            message, field.name, rng.choice([value - 1, value + 1, 2 * value, rng.randint(0, 13), -1]) % top
        )


def damage_header(rng, count, payload):
    """Change one field in the header of a column's operation, or swap it with another's."""
    headers = [list(header) for header in HEADER.iter_unpack(payload[: count * HEADER_BYTES])]
    (header, other), field = rng.choices(headers, k=2), rng.choice([0, 1, 1, 2, 2, 3, 4, 5, 6])
    value, top = header[field], 2**32 if 1 <= field <= 4 else 2**64
    if header is not other and rng.random() < 0.5:
        header[field], other[field] = other[field], value
    else:
        flipped = value ^ 1 << rng.randrange(5)
        header[field] = rng.choice([value - 1, value + 1, flipped, rng.randint(0, 17), top // 2, -1]) % top
    payload[: count * HEADER_BYTES] = joined(HEADER.pack(*header) for header in headers)


def damage(rng, request, payload):
    for _ in range(rng.randint(1, 2)):
        choice, at = rng.random(), rng.randint(0, len(payload))
        if choice < 0.4 and 0 < request.batch.columns * HEADER_BYTES <= len(payload):
            damage_header(rng, request.batch.columns, payload)
        elif choice < 0.7:
            damage_field(rng, rng.choice([request, request.batch, *request.batch.operations]))
        elif choice < 0.8:
            payload[at : at + rng.choice([0, 1, 8])] = rng.randbytes(rng.choice([0, 1, 8]))
        elif choice < 0.9:
            payload[at - at % 4 : at - at % 4 + 4] = b"\xff" * 4  # A NaN, or a key of some other shard.
        else:
            header = bytearray(request.SerializeToString())
            header[rng.randrange(len(header))] ^= 1 << rng.randrange(8)
            try:
                request = pb.ExchangeRequest.FromString(header)
            except DecodeError:
                continue
    return request, memoryview(payload)


def rows(node):
    """With their state, but not their idle time, which passes whatever a message holds."""
    found = []
    for table in node.replica.tables.values():
        for store in table.stores():
            keys, records = store.export(KEYS)
            records = records[:, : store.record_bytes - IDLE_BYTES * table.spec.has_limits]
            found.append((store.size(), keys.tobytes(), records.tobytes(), store.rates.tobytes()))
    return found


def start():
    rig = Rig("ab", replicas=2)
    session, *tables = rig.connect(*SPECS, workers=1)
    rig.call(session, *[push(table, KEYS) for table in tables], push(tables[-1], KEYS[::2]))
    return rig, rig.nodes["a"], session


def decode(batch, payload, kept=None):
    if batch.columns:
        return decode_columns(batch, batch.columns, payload, kept)
    return decode_list(batch, payload, kept)


@pytest.mark.parametrize("form", FORMS)
def test_decoding_accounts_for_every_byte_or_refuses(form):
    rng, (_, node, session), refused = random.Random(0), start(), 0
    for sequence in range(1000):
        request, payload = damage(rng, *valid_message(rng, node, session, sequence, form))
        try:
            operations = decode(request.batch, payload).operations()
        except ProtocolError:
            refused += 1
            continue
        arrays = [array for each in operations for array in (each.keys, each.values) if array is not None]
        size = sum(-(-array.nbytes // 8) * 8 for array in arrays) + request.batch.columns * HEADER_BYTES
        # A listed pull may carry values, which are passed over.
        listed = [] if request.batch.columns else request.batch.operations
        size += sum(-(-each.value_bytes // 8) * 8 for each in listed if each.kind == kinds.PULL)
        assert size == len(payload)
    assert 100 < refused < 900


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("seed", range(4))
def test_a_server_survives_damaged_messages(seed, form):
    rng, outcomes = random.Random(seed), Counter()
    for _ in range(10):  # Damaged numbers soon make all later messages duplicates.
        rig, node, session = start()
        for sequence in range(2, 60):
            if rng.random() < 0.7:
                messages = [damage(rng, *valid_message(rng, node, session, sequence, form))]
            else:
                messages = list(valid_pair(rng, node, session, sequence, form))
                at = rng.choice([0, 1, 1])
                messages[at] = damage(rng, *messages[at])
            outcomes.update(send(rig, node, messages))
        assert not any(inbox.broken for inbox in rig.nodes["b"].inboxes), "damage was passed down the chain"
    assert min(outcomes[outcome] for outcome in ("broken", "refused", "taken", "taken with kept keys")) > 0


def send(rig, node, messages):
    """On one stream. Yields what became of each."""
    responses, sent = [], {}
    inbox = node.open_inbox(lambda header, *_: responses.append(pb.ExchangeResponse.FromString(header)))
    for request, payload in messages:
        before, batch = rows(node), request.batch
        responses.clear()
        inbox.receive(request, memoryview(payload), 0)
        rig.deliver()
        sent.setdefault(batch.index, (batch, payload))
        acks = [response.ack for response in responses if response.ack.index]
        is_refused = acks and all(is_refusal(ack, *sent[ack.index]) for ack in acks)
        if inbox.broken or is_refused:
            assert rows(node) == before
            yield "broken" if inbox.broken else "refused"
        else:
            yield "taken with kept keys" if acks and batch.keys_of else "taken"
    node.close_inbox(inbox)


def is_refusal(ack, batch, payload):
    """A refused push ticks its clock, which may close a round of earlier ones. So that does not count."""
    if batch.columns:
        clocked = [
            header[2] & CLOCKED for header in HEADER.iter_unpack(payload[: batch.columns * HEADER_BYTES])
        ]
    else:
        clocked = [operation.HasField("clock") for operation in batch.operations]
    refusals = {result.operation for result in ack.results if result.HasField("failure")}
    return refusals and refusals == set(range(len(clocked))) and not any(clocked)
