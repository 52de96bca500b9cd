"""A request, the part of it that one server gets, and the stream that carries such parts."""

from psrpc.kernels.columns import DETAILED, HEADER_BYTES
from psrpc.protocol.wire.batch import encode_list
from psrpc.protocol.wire.columns import PADDING, Columns, Selection
from psrpc.protocol.wire.operation import MAX_KEPT_KEYS, Array, Buffer, Reserve, Send
from psrpc.protocol.wire.resend import ProbeTimer, ResendPolicy
from psrpc.protocol.wire.shards import Shards, to_bitmap
from psrpc.v1 import server_pb2 as pb

LEAST_KEPT_KEYS = 256
"""A push usually has the keys of the pull before it. From this many, they cross the wire only once."""


class Routing:
    """Which server gets which of some keys. Requests that have the very same keys share one."""

    owners: Array | None = None
    selections: list[Selection]


class Request:
    """Operations on a set of shards. Subclasses hear how it goes."""

    session = sequence = settled = 0
    stamp: tuple[int, int, int] | None = None
    """A Stamp's epoch, count and target."""
    routing: Routing | None = None
    is_pull = False
    everywhere = True
    """Whether servers that hold none of its keys must get it too."""
    was_sent = False
    was_redirected = False
    """A server that may have got a part of it lost those shards before it answered."""

    def __init__(self, shards: Shards, columns: Columns) -> None:
        self.shards = self.remaining = shards
        self.columns = columns

    def on_ack(self, part: "Part", ack: pb.Ack, payload: memoryview) -> None:
        """One server has answered. `payload` is only lent."""

    def on_unrouted(self, shards: Shards) -> None:
        """These shards have no server to send to, and are given up."""

    def on_done(self, now_s: float) -> None:
        """No shard remains."""


class Route:
    """Some shards of one server, with a message to it in which only numbers are left to set."""

    def __init__(self, link: "Link", shards: Shards, epoch: int, version: int) -> None:
        self.link = link
        self.shards = shards
        self.message = pb.ExchangeRequest(
            epoch=epoch, batch=pb.Batch(version=version, shards=to_bitmap(shards))
        )
        self.batch = self.message.batch
        self.steady = 0, 0, False, 0
        """The batch's `session`, `columns`, `keep_keys` and `keys_of`, which are set only when they change."""


class Part:
    """What one server gets of a request."""

    __slots__ = ("probes_before", "request", "route", "selection", "sent_s")
    sent_s: float
    probes_before: int
    """These two are set when it is sent."""

    def __init__(self, request: Request, route: Route, selection: Selection) -> None:
        self.request = request
        self.route = route
        self.selection = selection


class Link:
    """The parts that one server has not answered, by rising index."""

    def __init__(self, policy: ResendPolicy) -> None:
        self.send: Send | None = None
        self.reserve: Reserve | None = None
        self.takes_columns = False
        self.timer = ProbeTimer(policy)
        self.parts: dict[int, Part] = {}
        self.last_index = 0
        self.last_number = 0
        self.probes = 0
        self.probed_s = 0.0
        self.awaited: tuple[int, list[int]] = 0, []
        """The last index at the last report, and the ranks that the server then waited for."""
        self._kept: tuple[int, object] = 0, None  # The last pull whose keys the server was asked to keep.

    @property
    def awaited_ranks(self) -> list[int]:
        last_index, ranks = self.awaited
        return ranks if self.parts and next(iter(self.parts)) <= last_index else []

    def restart(self) -> list[Part]:
        """Begin the counters again, and give back the unanswered parts."""
        parts, self.parts = list(self.parts.values()), {}
        self.last_index = self.last_number = 0
        self.forget_keys()
        self.timer.stop()
        return parts

    def forget_keys(self) -> None:
        self._kept = 0, None

    def transmit(self, index: int, part: Part, may_keep: bool, now_s: float) -> None:
        """Send a part, if the stream is open. `may_keep` is for a first try, since kept keys can go missing."""
        if self.send is None:
            return
        request, route, selection = part.request, part.route, part.selection
        columns, message, batch = request.columns, route.message, route.batch
        batch.index, batch.sequence, batch.settled = index, request.sequence, request.settled
        if request.stamp:
            stamp = batch.stamp
            stamp.epoch, stamp.count, stamp.target = request.stamp
            batch.rank, batch.workers = columns.rank, columns.workers
        headers, keys, keep_keys, keys_of = columns.headers, columns.keys, False, 0
        count = len(headers) // HEADER_BYTES if self.takes_columns else 0
        key_count = len(selection) // 4 - count if selection else len(keys) // 8
        if LEAST_KEPT_KEYS <= key_count <= MAX_KEPT_KEYS and count and may_keep and request.routing:
            keep_keys, keys_of = self._reuse_keys(index, request.is_pull, selection or request.routing)
            keys = b"" if keys_of else keys
        if (steady := (request.session, count, keep_keys, keys_of)) != route.steady:
            batch.session, batch.columns, batch.keep_keys, batch.keys_of = route.steady = steady
        if not count or columns.flags & DETAILED:  # A reused message never frees what is added to it.
            message = pb.ExchangeRequest.FromString(message.SerializeToString())
            if count:
                message.batch.operations.extend(detail for _, detail in sorted(columns.details.items()))
        payload: list[Buffer]
        if not count:
            payload, size = encode_list(columns.take(selection) if selection else columns, message.batch)
        elif selection:
            payload = [packed := columns.pack(selection, not keys_of, self.reserve)]
            size = len(packed)
        else:
            size = columns.values.nbytes
            payload = [headers, keys, columns.values, PADDING[size % 8]] if size else [headers, keys]
            size = (len(headers) + len(keys) + size + 7) & -8
        self.send(message.SerializeToString(), payload, size)
        request.was_sent, part.sent_s, part.probes_before = True, now_s, self.probes

    def _reuse_keys(self, index: int, is_pull: bool, keys: object) -> tuple[bool, int]:
        """`keep_keys` and `keys_of` for a new batch. Equal keys are known by being one object."""
        if is_pull:
            self._kept = index, keys
            return True, 0
        kept_index, kept_keys = self._kept
        return False, kept_index if kept_keys is keys and kept_index not in self.parts else 0
