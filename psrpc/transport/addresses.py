"""HOST:PORT, as people type it."""

import contextlib
import ipaddress
import socket
import sys
from pathlib import Path
from typing import Any

from psrpc.errors import InvalidArgumentError

MAX_SCHEDULERS = 16
"""That one process watches."""
CONNECT_S = 0.5


def split(address: str, default_port: int | None = None) -> tuple[str, int]:
    text = address.strip() if isinstance(address, str) else ""
    if default_port is not None and (":" not in text or text.endswith("]")):
        text = f"{text}:{default_port}"
    host, _, port = text.rpartition(":")
    is_name = host and (":" not in host or host[0] + host[-1] == "[]") and not set(host) & set("/ ")
    if not (is_name and port.isascii() and port.isdigit() and len(port) < 6 and int(port) < 2**16):
        raise InvalidArgumentError(f"{address!r} is not an address; write HOST:PORT, such as 127.0.0.1:7400")
    return host.strip("[]"), int(port)


def split_list(text: str) -> list[str]:
    """The addresses in A:7400,B:7400, each spelled as by `join`."""
    given = [each for each in text.split(",") if each.strip()] if isinstance(text, str) else []
    if len(given) > MAX_SCHEDULERS:
        raise InvalidArgumentError(f"name at most {MAX_SCHEDULERS} schedulers, not {len(given)}")
    return list(dict.fromkeys(join(*split(each)) for each in given or [text]))


def join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_numeric(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def is_wildcard(host: str) -> bool:
    """Whether `host` stands for every address. To gRPC, any spelling of that covers both IPv4 and IPv6."""
    try:
        found = socket.getaddrinfo(host, None, flags=socket.AI_NUMERICHOST)
    except (OSError, UnicodeError):
        return False
    return ipaddress.ip_address(found[0][4][0]).is_unspecified


def is_loopback(host: str) -> bool:
    """Whether every address that `host` names is a loopback one."""
    found = socket.getaddrinfo(host, None)
    return all(ipaddress.ip_address(entry[4][0]).is_loopback for entry in found)


def is_spelled_loopback(host: str) -> bool:
    """Whether `host` means loopback on every machine. A host's own name may do so only there."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def own_host_towards(address: str) -> str:
    """This machine's address on the route to `address`. No packet is sent."""
    found = socket.getaddrinfo(*split(address), type=socket.SOCK_DGRAM)
    *preferred, last = sorted(found, key=lambda entry: entry[0] != socket.AF_INET)

    def source(family: int, target: Any) -> str:
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(target)
            return str(probe.getsockname()[0])

    for family, *_, target in preferred:
        with contextlib.suppress(OSError):  # A host may have no route in that family.
            return source(family, target)
    return source(last[0], last[4])


def first_route(addresses: str) -> tuple[str, str]:
    """The first of a list that has a route, and this machine's address on it. A lost machine's name may be gone."""
    *preferred, last = split_list(addresses)
    for address in preferred:
        with contextlib.suppress(OSError):
            return address, own_host_towards(address)
    return last, own_host_towards(last)


def connection_error(address: str) -> OSError | None:
    """Why no connection can be made there, or None. A frozen process's kernel still accepts one."""
    try:
        socket.create_connection(split(address), CONNECT_S).close()
    except OSError as error:
        return error
    return None


def outward_hosts() -> list[str]:
    """The addresses at which other machines are likeliest to reach this one, one for each interface."""
    import psutil  # Late, since every process loads this module and few call this.

    up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    for family in (socket.AF_INET, socket.AF_INET6):
        hosts = {
            name: entry.address
            for name, entries in psutil.net_if_addrs().items()
            for entry in reversed(entries)
            if name in up and entry.family == family
            if not ((ip := ipaddress.ip_address(entry.address)).is_loopback or ip.is_link_local)
        }
        if hosts:
            return [hosts[name] for name in _default_interfaces() if name in hosts][:1] or [*hosts.values()]
    return []


def _default_interfaces() -> list[str]:
    """Those that have a default IPv4 route, the preferred one first. Only Linux tells."""
    try:
        routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()[1:]]
    except OSError:
        return []
    return [route[0] for route in routes if route[1] == route[7] == "00000000"]


def reserve_port(host: str) -> tuple[socket.socket, int]:
    """A free port. Linux lets a service bind beside the socket, which keeps the port from everyone else."""
    holder = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((host, 0))
    port = holder.getsockname()[1]
    if sys.platform != "linux":
        holder.close()
    return holder, port
