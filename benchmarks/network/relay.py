"""Carry packets between two TUN devices, each after a delay. This runs as a job.

Not every kernel has netem. With offloads on, a packet holds up to 64 KiB and needs no checksum, so Python can carry
many gigabits a second. TCP still runs from end to end.
"""

import errno
import fcntl
import os
import select
import struct
import subprocess
import threading
import time
from collections import deque

# From linux/if_tun.h.
TUNSETIFF, TUNSETOFFLOAD = 0x400454CA, 0x400454D0
IFF_TUN, IFF_NO_PI, IFF_VNET_HDR = 0x1, 0x1000, 0x4000
TUN_F_CSUM, TUN_F_TSO4 = 0x1, 0x2

MAX_PACKET_BYTES = 2**16 + 64  # With the header that describes its offloads.


def start(pids: list[int], delay_s: float) -> list[str]:
    """Put a device into the namespace of each of two processes, and return the devices' names."""
    names = ["link0", "link1"]
    first, second = map(_device, names, pids)
    threading.Thread(target=_carry, args=({first: second, second: first}, delay_s), daemon=True).start()
    return names


def _device(name: str, pid: int) -> int:
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH22x", name.encode(), IFF_TUN | IFF_NO_PI | IFF_VNET_HDR))
    fcntl.ioctl(device, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4)
    subprocess.run(["ip", "link", "set", name, "netns", str(pid)], check=True, timeout=30)
    return device


def _carry(other: dict[int, int], delay_s: float) -> None:
    held: deque[tuple[float, int, bytes]] = deque()  # TCP's windows bound it.
    while True:
        wait_s = max(held[0][0] - time.monotonic(), 0) if held else None
        for device in select.select(list(other), [], [], wait_s)[0]:
            held.append((time.monotonic() + delay_s, other[device], os.read(device, MAX_PACKET_BYTES)))
        while held and held[0][0] <= time.monotonic():
            _, device, packet = held.popleft()
            try:
                os.write(device, packet)
            except OSError as error:
                if error.errno != errno.EIO:  # The other end is not up yet.
                    raise
