"""`make test-kubernetes`: deploy/kubernetes-ha on a real cluster."""

import contextlib
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from tests.deploy.namespace import SCHEDULERS, ZONE
from tests.deploy.real import LOAD, Load, goes_on_without, leader_of, leads_etcd, run, until

pytestmark = pytest.mark.timeout(3600)
ETCD, MEMBERS = "statefulset/psrpc-etcd", [f"psrpc-etcd-{number}" for number in range(3)]
BOTH_SERVICES = "psrpc-scheduler:7400,psrpc-scheduler-headless:7400"


def test_a_running_cluster_moves_to_etcd_and_survives_the_loss_of_a_zone(kubectl):
    kubectl.apply(kubectl.render("kubernetes"))
    kubectl.settles(servers=3)
    load = Load(kubectl.start_script("load", LOAD, "push"))
    load.goes_on()
    for change in (
        move_to_etcd,
        freeze_the_leaders_and_a_server,
        kill_the_leaders_and_a_server,
        lose_the_leader_s_node,
        restart_etcd_and_the_schedulers,
        replace_a_member_s_volume,
    ):
        print(change.__name__.replace("_", " "))
        change(kubectl, load)
        is_whole(kubectl)
        load.goes_on()
    kubectl("exec", "load", "--", "touch", "/tmp/stop")
    stopping_every_pod_at_once_loses_nothing(kubectl, load.ends_exact())


def test_a_new_cluster_trains(kubectl):
    kubectl.apply(kubectl.render("kubernetes-ha"))
    is_whole(kubectl)
    for budget in ("psrpc-etcd", "psrpc-scheduler", "psrpc-server"):
        kubectl.allows_one_disruption(budget)
    kubectl.trains_the_example()
    is_refused(kubectl, "kubernetes")


def pod(kubectl, name):
    return json.loads(kubectl("get", "pod", name, "-o", "json"))


def status(kubectl):
    return kubectl.status("load", BOTH_SERVICES)


def leader(kubectl):
    host = until("a leader", lambda: leader_of(status(kubectl)))
    (found,) = (each for each in kubectl.pods("scheduler").values() if each["status"].get("podIP") == host)
    return found


def is_whole(kubectl):
    kubectl("rollout", "status", ETCD, "--timeout=600s")
    kubectl.settles(servers=3)
    until("three schedulers", lambda: len(kubectl.status()["schedulers"]) == 3)
    servers = kubectl.pods("server")
    # Only Kubernetes 1.35, or an earlier one with a feature gate, gives a pod its node's zone.
    labelled = {name: each["metadata"]["labels"].get(ZONE) for name, each in servers.items()}
    assert {server["name"]: server["zone"] for server in kubectl.status()["servers"]} == labelled
    if kubectl.has_zones:
        members = [pod(kubectl, name) for name in MEMBERS]
        for pods in (members, kubectl.pods("scheduler").values(), servers.values()):
            assert len({kubectl.zones[each["spec"]["nodeName"]] for each in pods}) == 3
        assert not kubectl.status()["warnings"]
    print(f"the servers' zones: {labelled}")


def is_refused(kubectl, part):
    """Its schedulers would start a second cluster."""
    with pytest.raises(AssertionError, match='StatefulSet "psrpc-scheduler" is invalid: spec: Forbidden'):
        kubectl.apply(kubectl.render(part), "--dry-run=server")


def move_to_etcd(kubectl, load):
    is_refused(kubectl, "kubernetes-ha")
    kubectl.apply(kubectl.render("kubernetes-ha"), "-l", "app.kubernetes.io/name=psrpc-etcd")
    kubectl("rollout", "status", ETCD, "--timeout=600s")
    kubectl("set", "env", SCHEDULERS, "PSRPC_ETCD=psrpc-etcd:2379")
    kubectl("rollout", "status", SCHEDULERS, "--timeout=600s")
    kubectl("delete", SCHEDULERS, "--cascade=orphan")
    kubectl.apply(kubectl.render("kubernetes-ha"))
    kubectl("rollout", "status", SCHEDULERS, "--timeout=600s")
    kubectl("delete", "pvc", "state-psrpc-scheduler-0", "--timeout=600s")
    kubectl.recycle_volumes()


def choose_victims(kubectl, scheduler):
    """Each is a pod, a process id and the options that reach it. etcd's image has no shell, so its pod gets one."""
    (member,) = (each for each in MEMBERS if leads_etcd(partial(kubectl, "exec", each, "-c", "etcd", "--")))

    def shells():
        return pod(kubectl, member)["status"].get("ephemeralContainerStatuses", [])

    if not shells():
        image = f"--image={kubectl.images['psrpc']}"
        kubectl("debug", member, image, "--profile=restricted", "-c", "shell", "--", "sleep", "infinity")
        until("the shell", lambda: any("running" in each["state"] for each in shells()))
    roles = [
        (scheduler, "scheduler", ()),
        (member, "etcd", ("-c", "shell")),
        ("psrpc-server-1", "server", ()),
    ]
    return [(name, kubectl.pid(name, role, *options), options) for name, role, options in roles]


def signal_together(kubectl, victims, signal):
    with ThreadPoolExecutor() as pool:
        for sent in [
            pool.submit(kubectl.signal, name, pid, signal, *options) for name, pid, options in victims
        ]:
            sent.result()


def freeze_the_leaders_and_a_server(kubectl, load):
    old = leader(kubectl)
    victims = choose_victims(kubectl, old["metadata"]["name"])
    signal_together(kubectl, victims, "STOP")
    try:
        goes_on_without(old["status"]["podIP"], partial(status, kubectl), load)
    finally:
        signal_together(kubectl, victims, "CONT")


def kill_the_leaders_and_a_server(kubectl, load):
    def states():
        return [pod(kubectl, name)["status"]["containerStatuses"][0] for name, *_ in victims]

    def are_back():
        pairs = zip(before, states(), strict=True)
        return all(new["ready"] and new["restartCount"] > old["restartCount"] for old, new in pairs)

    victims = choose_victims(kubectl, leader(kubectl)["metadata"]["name"])
    before = states()
    signal_together(kubectl, victims, "KILL")
    until("the containers' restarts", are_back)


@contextlib.contextmanager
def paused(node):
    run("pause-node", node)
    try:
        yield
    finally:
        run("pause-node", "--undo", node)


def lose_the_leader_s_node(kubectl, load):
    if not (kubectl.has_zones and shutil.which("pause-node")):
        print("left out: it needs three zones, and a program `pause-node [--undo] NAME` on PATH")
        return
    while (old := leader(kubectl))["spec"]["nodeName"] == pod(kubectl, "load")["spec"]["nodeName"]:
        kubectl("delete", "pod", old["metadata"]["name"])
        is_whole(kubectl)
    host = old["status"]["podIP"]

    def is_routed_to():
        slices = kubectl(
            "get", "endpointslices", "-l", "kubernetes.io/service-name=psrpc-scheduler", "-o", "json"
        )
        endpoints = [each for found in json.loads(slices)["items"] for each in found["endpoints"]]
        return any(each["conditions"]["ready"] for each in endpoints if host in each["addresses"])

    assert is_routed_to()
    with paused(old["spec"]["nodeName"]):
        goes_on_without(host, partial(status, kubectl), load)
        print(f"healed {'before' if is_routed_to() else 'after'} Kubernetes noticed")
        until("the Service to drop the lost pod", lambda: not is_routed_to())
        kubectl("exec", "load", "--", "psrpc", "checkpoint", "without-a-zone")
    kubectl("wait", "pods", "--all", "--for=condition=Ready", "--timeout=600s")


def restart_etcd_and_the_schedulers(kubectl, load):
    kubectl("rollout", "restart", ETCD, SCHEDULERS)


def replace_a_member_s_volume(kubectl, load):
    etcdctl, lost = partial(kubectl, "exec", MEMBERS[1], "--", "etcdctl"), MEMBERS[0]

    def ids():
        members = json.loads(etcdctl("member", "list", "--write-out=json"))["members"]
        return {member.get("name"): f"{member['ID']:x}" for member in members}

    def is_added():
        # etcd refuses for some seconds after a change. A call that timed out may still have added it.
        with contextlib.suppress(AssertionError):
            etcdctl("member", "add", lost, f"--peer-urls=http://{lost}.psrpc-etcd:2380")
        return len(ids()) == len(MEMBERS)

    old = ids()[lost]
    kubectl("create", "configmap", "psrpc-etcd", "--from-literal=state=existing")
    etcdctl("member", "remove", old)
    until("etcd to take a member", is_added)
    kubectl("delete", f"pvc/data-{lost}", f"pod/{lost}", "--timeout=600s")
    until("the member to join", lambda: ids().get(lost, old) != old)


def stopping_every_pod_at_once_loses_nothing(kubectl, rounds):
    print("stop etcd, the schedulers and the servers at once")
    kubectl("scale", "statefulsets", "--all", "--replicas=0")
    until(
        "their pods to stop", lambda: not kubectl("get", "pods", "-l", "statefulset.kubernetes.io/pod-name")
    )
    kubectl("scale", "statefulsets", "--all", "--replicas=3")
    is_whole(kubectl)
    assert kubectl.run_script("check", LOAD, "check", str(rounds)) == "exact\n"
