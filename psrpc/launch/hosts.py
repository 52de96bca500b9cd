"""The hosts file, and which process goes where."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice
from pathlib import Path

from psrpc.errors import InvalidArgumentError

MAX_FILE_BYTES = 2**20
# No part may start with a dash, which ssh would read as an option.
_TARGET = re.compile(r"(\w[\w.-]*@)?(?:(\w[\w.-]*)|\[([0-9a-fA-F:.]+)\])(?::([0-9]{1,5}))?")
_OPTION = re.compile(r"slots=[1-9][0-9]{0,3}|address=[\w:][\w.:-]*")


@dataclass(frozen=True)
class Host:
    target: str = ""
    """[USER@]HOST, for ssh. Empty for this machine."""
    port: int | None = None
    slots: int = field(default=1, compare=False)
    """Not compared, so that two lines for one machine are one host, with one count of local ranks."""
    address: str | None = None
    """Where its services listen, if not where ssh reached it."""

    def __str__(self) -> str:
        return f"{self.target}:{self.port}" if self.port else self.target or "this machine"


def read_hosts(path: Path) -> list[Host]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InvalidArgumentError(f"cannot read the hosts file {path}: {error.strerror}") from None
    hosts = []
    for number, line in enumerate(content.decode("utf-8-sig", "replace").splitlines(), 1):
        if not (words := line.partition("#")[0].split()):
            continue
        match = _TARGET.fullmatch(words[0])
        if not (match and 0 < int(match[4] or 22) < 2**16 and all(map(_OPTION.fullmatch, words[1:]))):
            raise InvalidArgumentError(
                f"line {number} of {path} is not a host; write [USER@]HOST[:PORT] [slots=N] [address=IP]"
            )
        user, name, literal, port = match.groups("")
        options = dict(word.split("=") for word in words[1:])
        slots, address = int(options.get("slots", 1)), options.get("address")
        hosts.append(Host(user + name + literal, int(port) if port else None, slots, address))
    if not hosts or len(content) > MAX_FILE_BYTES:
        raise InvalidArgumentError(f"{path} names no host or is over 1 MiB; write one host on each line")
    return hosts


def place_servers(hosts: Sequence[Host], count: int) -> list[Host]:
    return list(islice(cycle(dict.fromkeys(hosts)), count))


def place_workers(hosts: Sequence[Host], count: int) -> list[Host]:
    """Each host's slots are filled in turn, and then again."""
    return list(islice(cycle(host for host in hosts for _ in range(host.slots)), count))


def local_ranks(hosts: Sequence[Host]) -> list[tuple[int, int]]:
    """For each placed worker: its number on its host, and how many workers that host has."""
    totals, seen, found = Counter(hosts), Counter[Host](), []
    for host in hosts:
        found.append((seen[host], totals[host]))
        seen[host] += 1
    return found
