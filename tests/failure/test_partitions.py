"""Each process in a network namespace of its own, with packets dropped by the kernel."""

import contextlib
import os
import secrets
import time

import pytest

import psrpc
from psrpc.chaos.faults import wait_until_healed
from psrpc.chaos.load import Load
from psrpc.runtime.parent import PARENT_VARIABLE
from tests.failure import network

LONG_S = 15
"""Long enough for connections to be given up."""


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_sums_are_exact_through_partitions_and_packet_loss():
    rule = "iptables -A INPUT -m statistic --mode random --probability 0.5"
    network.run_isolated("tests.failure.test_partitions", rule)


def main(stack):
    network.make_switch()
    os.environ.update({"PSRPC_TOKEN": secrets.token_hex(16), PARENT_VARIABLE: str(os.getpid())})
    scheduler = network.Host(2, stack)
    servers = {f"server-{index}": network.Host(10 + index, stack) for index in range(3)}
    address = f"{scheduler.address}:7400"
    scheduler.psrpc("scheduler", f"--listen={address}", "--servers=3", "--replicas=2")
    for name, host in servers.items():
        host.psrpc("server", f"--scheduler={address}", f"--name={name}", "--listen=0.0.0.0:7401")
    psrpc.connect(address).close()
    load = stack.enter_context(Load(address, lanes=["grpc", "tcp", "auto"]))
    load.longest_pause_s()

    def heal(fault):
        wait_until_healed(address, set(servers), load.check)
        print(f"{fault}: longest pause {load.longest_pause_s():.2f} s")

    def keep_working(seconds):
        deadline_s = time.monotonic() + seconds
        while time.monotonic() < deadline_s:
            load.wait_for_steps()

    with contextlib.ExitStack() as lossy:
        hosts = [scheduler, *servers.values()]
        for host in hosts:
            lossy.enter_context(host.losing(0.03))
        keep_working(LONG_S)
        dropped = sum(host.packets_dropped() for host in hosts)
    assert dropped
    heal(f"3% loss, {dropped} packets")

    for name, seconds in (("server-0", 0), ("server-1", LONG_S)):
        with servers[name].cut_off():
            wait_until_healed(address, set(servers) - {name}, load.check)
            keep_working(seconds)
        heal(f"a server cut off until {seconds} s after its repair")

    with servers["server-2"].cut_off(scheduler.address):
        wait_until_healed(address, set(servers) - {"server-2"}, load.check)
        keep_working(2)
    heal("a server cut from the scheduler alone")

    for seconds in (5, LONG_S):
        with scheduler.cut_off():
            keep_working(seconds)
        keep_working(8)
        heal(f"the scheduler cut off for {seconds} s")

    for peer, whom in ((servers["server-1"].address, "another"), (network.OWN_ADDRESS, "the clients")):
        with servers["server-0"].cut_off(peer):
            time.sleep(LONG_S)
        heal(f"a server cut from {whom} for {LONG_S} s")

    print(f"{load.finish()} rows equal the sum of {load.pushes} pushes")


if __name__ == "__main__":
    with contextlib.ExitStack() as everything:
        main(everything)
