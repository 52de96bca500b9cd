"""Make a link. Its namespaces have no names, so they and their devices end with their processes."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from benchmarks.jobs import Job

# These exist only inside the namespaces, which have no other route.
CLIENT_HOST, SERVER_HOST = "10.77.0.1", "10.77.0.2"
TIMEOUT_S = 60
ISOLATED = ("unshare", "--net")


class Link(NamedTuple):
    client: Job
    server: Job

    def probe(self, seconds: float) -> dict[str, float]:
        """Return the round trip and the bandwidth of a bare TCP connection."""
        port = self.server.call("listen", host=SERVER_HOST)
        return self.client.call("probe", host=SERVER_HOST, port=port, seconds=seconds)


def beside(host: Job) -> list[str]:
    """Return the wrapper that runs a job in `host`'s namespace."""
    return ["nsenter", f"--target={host.pid}", "--net"]


def obstacle() -> str:
    """Say why no link can be made here, or return nothing."""
    if os.geteuid() != 0:
        return "making network namespaces needs root"
    if missing := [tool for tool in ("ip", "unshare", "nsenter") if not shutil.which(tool)]:
        return f"{', '.join(missing)} must be installed (iproute2, util-linux)"
    if not os.path.exists("/dev/net/tun"):
        return "there is no /dev/net/tun"
    trial = subprocess.run([*ISOLATED, "true"], capture_output=True, text=True, timeout=TIMEOUT_S)
    return f"no network namespace can be made ({trial.stderr.strip()})" if trial.returncode else ""


@contextmanager
def linked(delay_s: float) -> Iterator[Link]:
    """Yield two hosts, between which a packet takes `delay_s` each way."""
    with ExitStack() as stack:
        client, server, relay = (
            stack.enter_context(Job(f"benchmarks.network.{module}", timeout_s=TIMEOUT_S, wrapper=ISOLATED))
            for module in ("host", "host", "relay")
        )
        # A host's answer shows that it has left this machine's namespace. Only then may it be given a device.
        for host in (client, server):
            host.call("prepare")
        devices = relay.call("start", pids=[client.pid, server.pid], delay_s=delay_s)
        client.call("attach", device=devices[0], host=CLIENT_HOST, peer=SERVER_HOST)
        server.call("attach", device=devices[1], host=SERVER_HOST, peer=CLIENT_HOST)
        yield Link(client, server)
