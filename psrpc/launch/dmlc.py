"""Reading the DMLC_* variables that a ps-lite tracker sets."""

import contextlib
import os
import socket

import psutil

from psrpc.client.control import scheduler_address
from psrpc.errors import InvalidArgumentError
from psrpc.transport import addresses
from psrpc.transport.security import Security
from psrpc.transport.settings import flag, whole

ROLES = ("scheduler", "server", "worker")


def role() -> str:
    """With no tracker, a program is a worker."""
    given = os.environ.get("DMLC_ROLE", "")
    if (found := given.strip().lower() or "worker") not in ROLES:
        raise InvalidArgumentError(f"DMLC_ROLE must be scheduler, server or worker, not {given!r}")
    if given:  # Every role checks these, or the others would wait for one that has failed.
        whole("DMLC_NUM_WORKER", low=1)
        if found == "scheduler":
            whole("DMLC_NUM_SERVER", low=1)
        if os.environ.get("DMLC_PS_ROOT_URI"):
            whole("DMLC_PS_ROOT_PORT", low=1)
    return found


def scheduler_flags(address: str | None, security: Security) -> list[str]:
    host, port = addresses.split(scheduler_address(address))
    listen = addresses.join(_listening_host(host, security), port)
    return [f"--listen={listen}", f"--servers={whole('DMLC_NUM_SERVER', low=1)}"]


def server_flags(address: str | None, security: Security) -> list[str]:
    scheduler = scheduler_address(address)
    flags = [f"--scheduler={scheduler}"]
    if flag("DMLC_LOCAL"):
        host = "127.0.0.1"
    elif own := os.environ.get("DMLC_NODE_HOST"):
        flags.append(f"--advertise={addresses.join(own, 0).removesuffix(':0')}")
        host = _listening_host(own, security)
    elif interface := os.environ.get("DMLC_INTERFACE"):
        host = _address_of(interface)
    else:
        host = _listening_host(addresses.split(addresses.split_list(scheduler)[0])[0], security)
    return flags if os.environ.get("PSRPC_LISTEN") else [*flags, f"--listen={addresses.join(host, 0)}"]


def _listening_host(reached_at: str, security: Security) -> str:
    """As in ps-lite, every interface, since `reached_at` may be a router's address. Loopback stays loopback."""
    if addresses.is_spelled_loopback(reached_at):
        return reached_at
    with contextlib.suppress(OSError):
        if not security.may_listen_anywhere and addresses.is_loopback(reached_at):
            return reached_at
    return "::" if ":" in reached_at else "0.0.0.0"


def _address_of(interface: str) -> str:
    found = {
        name: entry.address
        for name, entries in psutil.net_if_addrs().items()
        for entry in reversed(entries)
        if entry.family == socket.AF_INET
    }
    if interface not in found:
        raise InvalidArgumentError(
            f"DMLC_INTERFACE is {interface!r}, which has no IPv4 address here; name one of {', '.join(found)}"
        )
    return found[interface]
