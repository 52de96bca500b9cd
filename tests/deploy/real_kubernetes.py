"""`make test-kubernetes`: deploy/kubernetes on a real cluster."""

import secrets

import pytest

from tests.deploy.namespace import SCHEDULERS, SERVERS
from tests.deploy.real import (
    CANNOT_WRITE_CHECKPOINTS,
    COMPILED_SINCE_START,
    FRESH,
    LOAD,
    METRIC_OF,
    READ_METRICS,
    Load,
    Reader,
    follower_ages,
    follower_serves_an_increment,
    follower_settles,
    streams_take_tcp,
    until,
)

pytestmark = pytest.mark.timeout(3600)


def test_a_cluster_trains_and_keeps_exact_sums_through_every_change(kubectl):
    kubectl.apply(kubectl.render("kubernetes"))
    kubectl.settles(servers=3)
    kubectl.allows_one_disruption("psrpc-server")
    nodes = {name: pod["spec"]["nodeName"] for name, pod in kubectl.pods("server").items()}
    assert {server["name"]: server["host_name"] for server in kubectl.status()["servers"]} == nodes
    kubectl.trains_the_example()
    load = Load(kubectl.start_script("load", LOAD, "push"))
    load.goes_on()
    streams_take_tcp(kubectl.status)
    for change in (
        delete_a_server,
        force_delete_a_server,
        kill_a_server,
        restart_every_server,
        restart_the_scheduler,
        scale_up_and_down,
        change_the_token,
    ):
        print(change.__name__.replace("_", " "))
        change(kubectl)
        load.goes_on()
        streams_take_tcp(kubectl.status)
    kubectl("exec", "load", "--", "touch", "/tmp/stop")
    rounds = load.ends_exact()
    for name, pod in (kubectl.pods("server") | kubectl.pods("worker")).items():
        assert kubectl("exec", name, "--", *COMPILED_SINCE_START) == ""
        assert pod["status"]["containerStatuses"][0]["restartCount"] == 0
    for role, metric in METRIC_OF.items():
        assert f"\n{metric}" in kubectl("exec", min(kubectl.pods(role)), "--", *READ_METRICS)
    stopping_every_server_loses_nothing(kubectl, rounds)
    a_follower_serves_and_outlives_the_training_cluster(kubectl)


def delete_a_server(kubectl, *options):
    before = kubectl.incarnations()
    kubectl("delete", "pod", "psrpc-server-1", *options)
    until("its replacement", lambda: len(kubectl.incarnations() - before) == 1)
    kubectl("wait", "pod/psrpc-server-1", "--for=condition=Ready", "--timeout=600s")
    kubectl.settles(servers=3)


def force_delete_a_server(kubectl):
    delete_a_server(kubectl, "--force", "--grace-period=0")


def kill_a_server(kubectl):
    """As running out of memory would. Its successor has the same name and address, and no rows."""
    kubectl.signal("psrpc-server-0", kubectl.pid("psrpc-server-0", "server"), "KILL")

    def is_back():
        (status,) = kubectl.pods("server")["psrpc-server-0"]["status"]["containerStatuses"]
        return status["restartCount"] == 1 and status["ready"]

    until("the container's restart", is_back)
    kubectl.settles(servers=3)


def restart_every_server(kubectl):
    before = kubectl.incarnations()
    kubectl("rollout", "restart", SERVERS)
    kubectl.settles(servers=3)
    assert not before & kubectl.incarnations()


def restart_the_scheduler(kubectl):
    kubectl("rollout", "restart", SCHEDULERS)
    kubectl.settles(servers=3)


def scale_up_and_down(kubectl):
    for servers in (5, 2, 3):
        kubectl.scale(servers)


def change_the_token(kubectl):
    old, new = kubectl.token_file.read_text(), secrets.token_hex(32) + "\n"
    pods = ["load", *kubectl.pods("scheduler"), *kubectl.pods("server"), *kubectl.pods("worker")]

    def hand_out(tokens):
        kubectl.token_file.write_text(tokens)
        kubectl.apply([each for each in kubectl.render("kubernetes") if each["kind"] == "Secret"])
        # A change to a pod has the kubelet refresh its files now, and not a minute later.
        kubectl("annotate", "pods", *pods, "--overwrite", f"tokens={len(tokens.split())}")
        until(
            "every pod to have the file",
            lambda: all(kubectl("exec", pod, "--", "cat", "/run/psrpc/token") == tokens for pod in pods),
        )

    hand_out(old + new)
    hand_out(new)
    kubectl.settles(servers=3)
    with_old = ["env", "-u", "PSRPC_TOKEN_FILE", f"PSRPC_TOKEN={old.strip()}"]
    with pytest.raises(AssertionError, match="token"):
        kubectl("exec", "load", "--", *with_old, "psrpc", "status")


def stopping_every_server_loses_nothing(kubectl, rounds):
    print("0 servers")
    kubectl("scale", SERVERS, "--replicas=0")
    until("the servers to stop", lambda: not kubectl.pods("server"))
    kubectl("scale", SERVERS, "--replicas=3")
    kubectl.settles(servers=3)
    assert kubectl.run_script("check", LOAD, "check", str(rounds)) == "exact\n"


def a_follower_serves_and_outlives_the_training_cluster(kubectl):
    scheduler, servers = "statefulset/psrpc-follower", "statefulset/psrpc-follower-server"

    def write(version):
        kubectl.run_script(f"write-{version}", FRESH, "write", str(version))

    def status():
        return kubectl.status("psrpc-follower-0")

    def settles():
        for name in (scheduler, servers):
            kubectl("rollout", "status", name, "--timeout=600s")
        follower_settles(status)

    print("serving")
    write(1)
    saves = ["PSRPC_CHECKPOINT_EVERY=3", "PSRPC_CHECKPOINT_INCREMENTAL=true"]
    kubectl("set", "env", SCHEDULERS, *saves)
    kubectl.settles(servers=3)
    kubectl("exec", "deployment/psrpc-worker", "--", "psrpc", "checkpoint", "first")
    kubectl("scale", "deployment/psrpc-worker", "--replicas=0")  # Makes room on a small node.
    kubectl.apply(kubectl.render("kubernetes/serving"))
    settles()
    reader = Reader(kubectl.start_script("reader", FRESH, "read", is_reader=True))
    reader.sees(1)
    write(2)
    reader.sees(2)
    follower_serves_an_increment(status, lambda path: kubectl("exec", scheduler, "--", "cat", path))
    for version, name in enumerate((servers, scheduler), start=3):
        print(f"restart {name}")
        kubectl("rollout", "restart", name)
        write(version)
        settles()
        reader.sees(version)

    print("stop the training cluster")
    kubectl("scale", SERVERS, "--replicas=0")
    until("the servers to stop", lambda: not kubectl.pods("server"))
    kubectl("scale", SCHEDULERS, "--replicas=0")
    until("the scheduler to stop", lambda: not kubectl.pods("scheduler"))
    follower_ages(status)
    reader.goes_on()
    for name in (scheduler, servers):
        kubectl("exec", name, "--", *CANNOT_WRITE_CHECKPOINTS)
    assert "\npsrpc_follower_age_seconds" in kubectl("exec", scheduler, "--", *READ_METRICS)
    for name in (servers, "reader"):
        assert kubectl("exec", name, "--", *COMPILED_SINCE_START) == ""

    print("stop every server of the follower, and start them again")
    kubectl("scale", servers, "--replicas=0")
    until("the servers to stop", lambda: not kubectl.pods("server", "psrpc-follower"))
    kubectl("scale", servers, "--replicas=2")
    settles()
    reader.goes_on()
    reader.sees(4)
