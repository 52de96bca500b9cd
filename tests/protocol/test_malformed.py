"""Valid messages with seeded damage. A server may refuse one, but must not raise or change a row if it does."""

import random
from collections import Counter

import numpy as np
import pytest
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError

from psrpc import optim
from psrpc.kernels.keys import mix64
from psrpc.protocol.server.shortcut import Shortcut
from psrpc.protocol.wire import operation as kinds
from psrpc.protocol.wire.failures import ProtocolError
from psrpc.protocol.wire.operation import Operation, decode, encode
from psrpc.protocol.wire.shards import each_shard, to_bitmap
from psrpc.spec import TableSpec
from psrpc.v1 import server_pb2 as pb
from tests.protocol.rig import Rig, joined, push

SPECS = [
    TableSpec("async", dim=3, codec="fp16", optimizer=optim.SGD(lr=0.5, momentum=0.5)),
    TableSpec("sync", dim=3, optimizer=optim.SGD(lr=0.5, momentum=0.5), consistency="sync", reduce="mean"),
    TableSpec("bounded", dim=2, dtype="int32", consistency="bounded"),
]
CLIENT_KINDS = sorted(kinds.READS | kinds.WRITES)
KEYS = np.arange(64, dtype=np.uint64)


def valid_message(rng, node, session, sequence):
    """From a client or, with a stamp, from the head of the other chain."""
    is_entry = rng.random() < 0.3
    shards = node.duties.held & ~node.duties.headed if is_entry else node.duties.headed
    keys = KEYS[np.isin(mix64(KEYS) % node.view.shards, list(each_shard(shards)))][: rng.randint(0, 4)]
    batch = pb.Batch(index=1, session=session.id, sequence=sequence, shards=to_bitmap(shards))
    operations = []
    for table in rng.choices(list(session.tables.values()), k=rng.randint(1, 2)):
        kind = rng.choice([*CLIENT_KINDS, kinds.PUSH, *([kinds.CLOSE, kinds.REFUSE] * is_entry)])
        header, values = pb.Operation(kind=kind, table=table.id, lr=0.25), None
        if table.clock:
            header.clock.generation, header.clock.step = table.clock[0], sequence // 8
        if kind in (kinds.PUSH, kinds.ASSIGN):
            values = np.ones((len(keys), table.spec.dim), table.spec.dtype)
            if kind == kinds.PUSH and table.spec.codec and not is_entry:
                header.encoded, values = True, values.astype(np.float16)
        elif kind == kinds.LOAD:
            values = np.zeros((len(keys), node.replica.tables[table.id].store.record_bytes), np.uint8)
        operations.append(Operation(header, keys, values))
    if is_entry:
        batch.stamp.epoch, batch.stamp.count = node.epoch, 1000 + sequence
        if rng.random() < 0.2:
            operations.append(node.replica.export(shards))
    payload = bytearray(joined(encode(operations, batch)))
    return pb.ExchangeRequest(epoch=node.epoch, batch=batch), payload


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


def damage(rng, request, payload):
    for _ in range(rng.randint(1, 2)):
        choice, at = rng.random(), rng.randint(0, len(payload))
        if choice < 0.7:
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
    return [
        (table.store.size(), joined([*table.store.export(KEYS), table.store.rates]))
        for table in node.replica.tables.values()
    ]


def start():
    rig = Rig("ab", replicas=2)
    session, *tables = rig.connect(*SPECS, workers=1)
    rig.call(session, *[push(table, KEYS) for table in tables])
    return rig, rig.nodes["a"], session


def test_decoding_accounts_for_every_byte_or_refuses():
    rng, (_, node, session), refused = random.Random(0), start(), 0
    for sequence in range(1000):
        request, payload = damage(rng, *valid_message(rng, node, session, sequence))
        try:
            operations = decode(request.batch, payload)
        except ProtocolError:
            refused += 1
        else:
            assert sum(-(-operation.nbytes // 8) * 8 for operation in operations) == len(payload)
    assert 100 < refused < 900


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(4))
def test_a_server_survives_damaged_messages(seed):
    rng, outcomes = random.Random(seed), Counter()
    for _ in range(10):  # Damaged numbers soon make all later messages duplicates.
        rig, node, session = start()
        for sequence in range(2, 60):
            outcomes[send_damaged(rng, rig, node, valid_message(rng, node, session, sequence))] += 1
        assert not any(inbox.broken for inbox in rig.nodes["b"].inboxes), "damage was passed down the chain"
    assert min(outcomes[outcome] for outcome in ("broken", "refused", "taken")) > 0


def send_damaged(rng, rig, node, message):
    request, payload = damage(rng, *message)
    responses, before = [], rows(node)
    inbox = node.open_inbox(lambda header, _: responses.append(pb.ExchangeResponse.FromString(header)))
    inbox.receive(request, payload, 0)
    rig.deliver()
    node.close_inbox(inbox)
    operations = request.batch.operations
    refusals = {r.operation for response in responses for r in response.ack.results if r.HasField("failure")}
    # A refused push ticks its clock, which may close a round of earlier ones.
    is_refused = refusals and all(
        at in refusals and not op.HasField("clock") for at, op in enumerate(operations)
    )
    if inbox.broken or is_refused:
        assert rows(node) == before
    return "broken" if inbox.broken else "refused" if is_refused else "taken"


def plain_message(rng, node, session, sequence):
    """One pull or push, as the shortcut takes them."""
    table, kind = rng.choice(list(session.tables.values())), rng.choice([kinds.PUSH, kinds.PULL])
    keys = KEYS[np.isin(mix64(KEYS) % node.view.shards, list(each_shard(node.duties.headed)))][:3]
    values = np.ones((3, table.spec.dim), table.spec.dtype) if kind == kinds.PUSH else None
    batch = pb.Batch(index=1, session=session.id, sequence=sequence, shards=to_bitmap(node.duties.headed))
    payload = joined(encode([Operation(pb.Operation(kind=kind, table=table.id), keys, values)], batch))
    return pb.ExchangeRequest(epoch=node.epoch, batch=batch), bytearray(payload)


def effects_of_damaged_plain_messages(seed):
    rng, rig, effects = random.Random(seed), Rig("ab"), []
    (session, *_), node = rig.connect(*SPECS, TableSpec("sums", dim=2), workers=1), rig.nodes["a"]
    for sequence in range(1, 40):
        request, payload = damage(rng, *plain_message(rng, node, session, rng.choice([sequence, 1])))
        inbox = node.open_inbox(lambda header, arrays: effects.append((header, joined(arrays))))
        inbox.receive(request, payload, 0)
        node.close_inbox(inbox)
        effects.append((str(inbox.broken), rows(node)))
    return effects


def test_the_shortcut_takes_only_what_the_node_would_answer_alike(monkeypatch):
    answer, answers = Shortcut.answer, []
    monkeypatch.setattr(Shortcut, "answer", lambda *given: answers.append(answer(*given)) or answers[-1])
    effects = list(map(effects_of_damaged_plain_messages, range(60)))
    assert sum(answer is not False for answer in answers) > 50
    monkeypatch.setattr(Shortcut, "answer", lambda *_: False)
    assert list(map(effects_of_damaged_plain_messages, range(60))) == effects
