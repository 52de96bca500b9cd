"""A server's shell around a `Node`."""

from functools import partial

from psrpc.protocol.server.node import Node
from psrpc.v1 import common_pb2, server_pb2
from tests.simulator.exchange import REDIAL_S, Dialer, lend, sender
from tests.simulator.world import Process

HEARTBEAT_S = 0.5


class Server(Process):
    def __init__(self, world, name):
        super().__init__(world, name)
        self.me = common_pb2.Member(name=name, address=f"{name}:1", incarnation=f"i{len(world.servers)}")
        self.node = Node(self.me, world.plan.resend)
        self.is_draining = False
        world.servers[self.me.incarnation] = self
        self._dialer = Dialer(self, self.node.outbox, self._tick)
        self._reported = []
        self._register()
        self.after(HEARTBEAT_S * world.rng.random(), self._beat)

    def accept(self, end):
        inbox = self.node.open_inbox(sender(end))
        end.on_message = partial(lend, inbox.receive, server_pb2.ExchangeRequest, self.world)
        end.on_close = partial(self.node.close_inbox, inbox)

    def follow_up(self):
        node = self.node
        node.advance_moves(self.world.now_s)
        if (finished := node.finished_moves()) != self._reported:
            self._reported = finished
            self._control.send("heartbeat", finished)
        self._dialer.follow_up(node.view)
        for inbox in node.inboxes:
            assert inbox.broken is None, f"{self.host} broke a correct peer's stream: {inbox.broken}"

    def _tick(self, now_s):
        # Rows would otherwise expire until the replicas had none left to disagree on.
        return (self.node.outbox if self.world.is_work_done else self.node).tick(now_s)

    def _register(self):
        retry = partial(self.after, REDIAL_S, self._register)
        self._control = self.dial(self.world.scheduler, self._hear, retry)
        self._control.send("register", self.me)

    def _beat(self):
        self.after(HEARTBEAT_S, self._beat)
        self._control.send("heartbeat", self.node.finished_moves())

    def _hear(self, kind, view=None):
        if kind == "view":
            self.node.set_view(common_pb2.View.FromString(view), self.world.now_s)
        else:
            self.world.note(f"{self.host} is drained")
            self.exit()
