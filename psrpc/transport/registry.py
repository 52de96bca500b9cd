"""The lanes that exist, what each can do, and which of them a `transport` setting stands for.

A new lane is a module that fits `lane.Setup`, and an entry in `LANES`. CONTRIBUTING.md has the steps.
"""

import importlib
import os
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

from psrpc.errors import InvalidArgumentError

if TYPE_CHECKING:
    from psrpc.transport.lane import Port, Setup
    from psrpc.transport.security import Security

AUTO = "auto"
VARIABLE = "PSRPC_TRANSPORT"


@dataclass(frozen=True)
class LaneKind:
    name: str
    module: str | None = None
    """What sets up a direct lane. It is imported on first use, so a lane that is not used loads nothing."""
    has_tls: bool = False
    is_same_host: bool = False
    """It reaches only this host. So trying it is quick, and needs no offer from the server's operator."""
    is_polled: bool = False
    """Any thread may read it, so a caller that waits reads its own answer."""
    needs_linux: bool = False
    needs_device: bool = False
    """It needs a device and a library. Looking for them is slow, so that is put off until it matters."""
    trusts_peer: bool = False
    """A peer could harm this process through it. So the read token gets it only where the operator offers it."""
    port_of: "LaneKind | None" = None
    """The lane whose port it is set up through, if it has none of its own."""

    @property
    def is_direct(self) -> bool:
        return self.module is not None

    def setup(self) -> "Setup":
        assert self.module is not None
        return cast("Setup", importlib.import_module(self.module))

    def port(self) -> "Port":
        return cast("Port", self.setup())

    def missing(self) -> str | None:
        """What this machine lacks for the lane, if anything. It may take seconds."""
        return self.setup().missing() if self.needs_device else None

    def obstacle(self, security: "Security") -> str | None:
        """Why this process cannot use the lane, whatever is installed."""
        if security.uses_tls and not self.has_tls:
            return f"the {self.name} lane cannot use TLS"
        if self.needs_linux and sys.platform != "linux":
            return f"the {self.name} lane needs Linux"
        return None


GRPC = LaneKind("grpc", has_tls=True)
TCP = LaneKind("tcp", "psrpc.transport.socket.setup", has_tls=True, is_polled=True)
RDMA = LaneKind(
    "rdma",
    "psrpc.transport.rdma.setup",
    is_polled=True,
    needs_linux=True,
    needs_device=True,
    trusts_peer=True,
    port_of=TCP,
)
SHM = LaneKind("shm", "psrpc.transport.shm.setup", is_same_host=True, is_polled=True, needs_linux=True)

LANES = {kind.name: kind for kind in (GRPC, TCP, RDMA, SHM)}
"""From the slowest to the fastest."""
TRANSPORTS = (AUTO, *LANES)


@dataclass(frozen=True)
class Choice:
    """What a `transport` setting comes to in this process."""

    kinds: tuple[LaneKind, ...]
    """The lanes that may be used, the fastest first."""
    remedy: str
    """What to tell a user who cannot have them."""

    @property
    def may_be_refused(self) -> bool:
        """Whether there is no gRPC to fall back on."""
        return GRPC not in self.kinds

    @property
    def may_be_polled(self) -> bool:
        return any(kind.is_polled for kind in self.kinds)


def usable(security: "Security") -> list[LaneKind]:
    return [kind for kind in LANES.values() if not (kind.obstacle(security) or kind.missing())]


def choose(transport: str, security: "Security") -> Choice:
    """A lane that is named, here or in PSRPC_TRANSPORT, is used or fails."""
    if transport == AUTO:
        name, remedy = _from_environment(), f"unset {VARIABLE}"
    else:
        name, remedy = _checked("transport", transport), f'use transport="{AUTO}"'
    if name == AUTO:
        return Choice(tuple(kind for kind in reversed(LANES.values()) if not kind.obstacle(security)), remedy)
    if obstacle := LANES[name].obstacle(security):
        raise InvalidArgumentError(f"{obstacle}; {remedy}")
    if missing := LANES[name].missing():
        raise InvalidArgumentError(f"{missing}; or {remedy}")
    return Choice((LANES[name],), remedy)


def on_one_host(transport: str) -> str:
    """The setting for a cluster that is known to be all on this host. A lane that the user has named stays."""
    return SHM.name if transport == AUTO and _from_environment() == AUTO else transport


def _from_environment() -> str:
    return _checked(VARIABLE, os.environ.get(VARIABLE, "").strip() or AUTO)


def _checked(setting: str, name: str) -> str:
    if name not in TRANSPORTS:
        raise InvalidArgumentError(f"{setting} must be one of {', '.join(TRANSPORTS)}, not {name!r:.60}")
    return name
