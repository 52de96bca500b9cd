"""The memory limit of the container, or other cgroup, that a server runs in."""

import ctypes
import mmap
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from psrpc.errors import ResourceExhaustedError
from psrpc.kernels.memory import check_headroom

PROCESS_BYTES = 2**28
"""Set aside for the interpreter, its libraries and the messages in hand."""
_UNLIMITED = 2**60  # cgroup v1 has no word for it, and gives a number near 2^63.
_SELF = Path("/proc/self")
_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)


def memory_limit(process: Path = _SELF) -> int:
    """The lowest limit on this process's cgroup and on those above it, or 0."""
    limits = []
    with suppress(OSError):  # Only Linux has these files.
        for file in _limit_files(process):
            with suppress(OSError, ValueError):  # cgroup v2 says "max", and its root has no such file.
                limits.append(int(file.read_text()))
    return min((limit for limit in limits if limit < _UNLIMITED), default=0)


def default_max_memory(limit: int) -> int:
    """A fifth is left for what is not counted, such as the rows of a server that has failed."""
    return max((limit - PROCESS_BYTES) * 4 // 5, limit // 4)


def check_room(limit: int, size: int) -> None:
    """Raise unless `size` more bytes can be had. The kernel grants a mapping past a cgroup's limit, and kills later."""
    check_headroom(size)
    if (needed := _resident_bytes() + size) > limit * 9 // 10 and _trim:
        _trim(0)  # glibc keeps what closed rounds and answered batches have freed.
        needed = _resident_bytes() + size
    if needed > limit * 9 // 10:
        raise ResourceExhaustedError(f"it needs {needed} bytes, and its container allows {limit}")


def _resident_bytes() -> int:
    return int((_SELF / "statm").read_text().split()[1]) * mmap.PAGESIZE


def _limit_files(process: Path) -> Iterator[Path]:
    groups = {}  # By the type of file system.
    for line in (process / "cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        is_visible = not group.startswith("/..")  # Or it lies outside this process's cgroup namespace.
        if is_visible and (not controllers or "memory" in controllers.split(",")):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(group)
    for line in (process / "mountinfo").read_text(errors="replace").splitlines():
        mount, _, system = line.partition(" - ")
        (root, point), kind = mount.split()[3:5], system.split(" ")[0]
        if kind in groups and groups[kind].is_relative_to(root):  # A container may see only its own part.
            own = groups[kind].relative_to(root)
            for folder in (own, *own.parents):
                yield Path(point, folder, "memory.max" if kind == "cgroup2" else "memory.limit_in_bytes")
