"""HOST:PORT, as people type it."""

import ipaddress
import socket
import sys

from psrpc.errors import InvalidArgumentError

WILDCARDS = ("0.0.0.0", "::")


def split(address: str, default_port: int | None = None) -> tuple[str, int]:
    text = address.strip() if isinstance(address, str) else ""
    if default_port is not None and (":" not in text or text.endswith("]")):
        text = f"{text}:{default_port}"
    host, _, port = text.rpartition(":")
    is_name = host and (":" not in host or host[0] + host[-1] == "[]") and not set(host) & set("/ ")
    if not (is_name and port.isascii() and port.isdigit() and len(port) < 6 and int(port) < 2**16):
        raise InvalidArgumentError(f"{address!r} is not an address; write HOST:PORT, such as 127.0.0.1:7400")
    return host.strip("[]"), int(port)


def join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_numeric(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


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
    family, kind, _, _, target = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    with socket.socket(family, kind) as probe:
        probe.connect(target)
        return str(probe.getsockname()[0])


def reserve_port(host: str) -> tuple[socket.socket, int]:
    """A free port. Linux lets a service bind beside the socket, which keeps the port from everyone else."""
    holder = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((host, 0))
    port = holder.getsockname()[1]
    if sys.platform != "linux":
        holder.close()
    return holder, port
