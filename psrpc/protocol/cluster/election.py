"""Electing one scheduler through etcd, and storing the view there so that only that one can change it.

| Key, under the prefix | Holds |
| --- | --- |
| `schedulers/LEASE` | JSON: a scheduler's `Card`, for as long as its lease lasts |
| `leader` | The same, for the leader. The revision that created the key is its *term* |
| `head` | JSON: the `format`, and the numbers of the log's pieces, from `first` to before `end` |
| `log/NUMBER` | A piece. Joined, the pieces are the store's records, each a zlib stream |
"""

import json
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from psrpc.errors import DataLostError, InvalidArgumentError, UnavailableError
from psrpc.protocol.cluster.state_store import StateStore
from psrpc.v1.scheduler_pb2 import Leadership

FORMAT = 1
PIECE_BYTES = 2**18
"""By default, etcd refuses a request of more than 1.5 MiB."""
FIXED_FLAGS = ("--follow", "--shards")
"""The others may be changed by restarting one scheduler at a time."""
LEADER, HEAD, SCHEDULERS = "leader", "head", "schedulers/"
Span = tuple[str, str]
"""The keys from the first to before the second. If the second is empty, only the first."""


class Entry(NamedTuple):
    value: bytes = b""
    created: int = 0
    modified: int = 0
    lease: int = 0


class Transaction(NamedTuple):
    """Its writes happen only if the keys in `created` and `modified` have those revisions, 0 being no key.

    Its reads follow in any case. It may be run twice, and late, so only they tell what has happened.
    """

    reads: Sequence[Span]
    created: Mapping[str, int] = {}
    modified: Mapping[str, int] = {}
    puts: Mapping[str, bytes] = {}
    lease: int = 0
    deletes: Sequence[Span] = ()


Transact = Callable[[Transaction], dict[str, Entry]]
"""Returns what was read. After an UnavailableError, the writes may or may not happen."""


class DeposedError(UnavailableError):
    """This scheduler's term has ended."""


class Card(NamedTuple):
    """What a scheduler says of itself."""

    address: str
    flags: Mapping[str, str] = {}
    """Those that decide how the cluster is run, whoever leads."""

    @classmethod
    def of(cls, entry: Entry) -> "Card":
        try:
            fields = json.loads(entry.value)
            return cls(str(fields["address"]), dict(fields["flags"]))
        except (ValueError, KeyError, TypeError):
            raise InvalidArgumentError(
                "another program has keys under that --etcd-prefix; choose another"
            ) from None

    def differences(self, leader: "Card") -> dict[str, str]:
        """In words, by flag."""
        return {
            flag: f"the scheduler at {self.address} has {flag} {own or 'unset'}, but the leader has {theirs or 'none'}"
            for flag, own in self.flags.items()
            if (theirs := leader.flags.get(flag, own)) != own
        }


class Poll(NamedTuple):
    leadership: Leadership
    leader_lease: int = 0
    warnings: Sequence[str] = ()


def stand(transact: Transact, me: Card, lease: int, *, may_lead: bool) -> Poll:
    """Be listed as a scheduler, and lead if none does."""
    reads = [(LEADER, ""), (SCHEDULERS, f"{SCHEDULERS}~")]
    found = transact(Transaction(reads))
    for flag, text in me.differences(Card.of(found[LEADER]) if LEADER in found else me).items():
        if flag in FIXED_FLAGS:
            raise InvalidArgumentError(f"{text}; give both the same, or each cluster its own --etcd-prefix")
    own_key = f"{SCHEDULERS}{lease:x}"
    for key in (own_key, LEADER) if may_lead else (own_key,):
        if key not in found:
            card = json.dumps(me._asdict()).encode()
            found = transact(Transaction(reads, created={key: 0}, puts={key: card}, lease=lease))
    cards = {key: Card.of(entry) for key, entry in found.items()}
    entry, leader = found.get(LEADER, Entry()), cards.pop(LEADER, Card(""))
    schedulers = sorted({card.address for card in cards.values()})
    warnings = [text for card in cards.values() for text in card.differences(leader).values()]
    return Poll(
        Leadership(term=entry.created, leader=leader.address, schedulers=schedulers), entry.lease, warnings
    )


class Term(StateStore):
    """The state in etcd, as one leader reads and writes it. Term 0 writes while nobody leads."""

    def __init__(self, transact: Transact, number: int) -> None:
        self._transact, self._number = transact, number
        self._first = self._end = self._head_revision = 0

    def confirm(self) -> None:
        self._fenced(Transaction([]))

    def _read(self) -> list[bytes]:
        # Nothing else writes during a term, so the two reads agree.
        if (head := self._fenced(Transaction([(HEAD, "")])).get(HEAD)) is None:
            return []
        try:
            fields = json.loads(head.value)
            if fields["format"] > FORMAT:
                raise InvalidArgumentError(
                    f"the state in etcd has format {fields['format']}, from a newer psrpc; upgrade this one"
                )
            self._first, self._end, self._head_revision = fields["first"], fields["end"], head.modified
            found = self._fenced(Transaction([(_piece(self._first), _piece(self._end))]))
            return _records([found[_piece(number)].value for number in range(self._first, self._end)])
        except InvalidArgumentError:
            raise
        except (ValueError, KeyError, TypeError, zlib.error) as error:
            raise DataLostError(
                f"the state in etcd is damaged ({error!r}); choose another --etcd-prefix, then restart the "
                "servers, and the schedulers with --restore"
            ) from None

    def _append(self, record: bytes) -> None:
        self._write(record, self._first)

    def _replace(self, record: bytes) -> None:
        self._write(record, self._end)

    def _write(self, record: bytes, first: int) -> None:
        """The last piece moves the head. That commits the record, and stops any late copy of these writes."""
        data = zlib.compress(record, 1)
        pieces = [data[start : start + PIECE_BYTES] for start in range(0, len(data), PIECE_BYTES)]
        end, unmoved = self._end + len(pieces), {HEAD: self._head_revision}
        for number, piece in enumerate(pieces[:-1], self._end):
            self._fenced(Transaction([], modified=unmoved, puts={_piece(number): piece}))
        head = json.dumps({"format": FORMAT, "first": first, "end": end}).encode()
        last = Transaction(
            [(HEAD, "")],
            modified=unmoved,
            puts={_piece(end - 1): pieces[-1], HEAD: head},
            deletes=[(_piece(self._first), _piece(first))] if first > self._first else [],
        )
        if (found := self._fenced(last).get(HEAD, Entry())).value != head:
            raise DeposedError("something else has changed its state in etcd")
        self._first, self._end, self._head_revision = first, end, found.modified

    def _fenced(self, wanted: Transaction) -> dict[str, Entry]:
        reads = [*wanted.reads, (LEADER, "")]
        found = self._transact(wanted._replace(reads=reads, created={LEADER: self._number}))
        if found.get(LEADER, Entry()).created != self._number:
            raise DeposedError("its lease in etcd has ended")
        return found


def _piece(number: int) -> str:
    return f"log/{number:020}"


def _records(pieces: list[bytes]) -> list[bytes]:
    records, parts, stream = [], [], zlib.decompressobj()
    for piece in pieces:
        parts.append(stream.decompress(piece))
        if stream.eof:
            records.append(b"".join(parts))
            parts, stream = [], zlib.decompressobj()
    if parts or not records:
        raise ValueError("a record is cut short")
    return records
