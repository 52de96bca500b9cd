"""Offline checks of deploy/kubernetes-ha. Only real_kubernetes_ha.py has kustomize apply its patches."""

import kubernetes_validate
import pytest
import yaml

from tests.deploy.namespace import ZONE
from tests.deploy.real import ROOT
from tests.deploy.test_manifests import (
    COMPOSE,
    PODS,
    check_command,
    container_of,
    of_kind,
    selected_by,
)

OLDEST_KUBERNETES = "1.30"
OVERLAY = ROOT / "deploy/kubernetes-ha"
KUSTOMIZATION = yaml.safe_load((OVERLAY / "kustomization.yaml").read_text())


def read(paths):
    found = (each for path in paths for each in yaml.safe_load_all((OVERLAY / path).read_text()))
    return {(each["kind"], each["metadata"]["name"]): each for each in found}


ADDED = read(KUSTOMIZATION["resources"][1:])
PATCHES = read(patch["path"] for patch in KUSTOMIZATION["patches"])
SPECS = {name: each["spec"] for (_, name), each in (ADDED | PATCHES).items() if "template" in each["spec"]}
ETCD = SPECS["psrpc-etcd"]["template"]
LABELS = {name: pod["metadata"]["labels"] for name, pod in (PODS | {"psrpc-etcd": ETCD}).items()}


def selected(selector):
    return {name for name, labels in LABELS.items() if selector["matchLabels"].items() <= labels.items()}


def settings_of(name):
    (container,) = SPECS[name]["template"]["spec"]["containers"]
    return {variable["name"]: variable.get("value") for variable in container["env"]}


def test_every_file_is_used_and_every_patch_has_a_target():
    files = [path for path in OVERLAY.rglob("*.yaml") if path.name != "kustomization.yaml"]
    assert read(files) == ADDED | PATCHES
    assert all(name in of_kind(kind) for kind, name in PATCHES)


@pytest.mark.parametrize("resource", ADDED, ids="/".join)
def test_manifests_follow_the_strict_schema(resource):
    kubernetes_validate.validate(ADDED[resource], OLDEST_KUBERNETES, strict=True)


@pytest.mark.parametrize("name", sorted(SPECS.keys() - {"psrpc-etcd"}))
def test_patches_name_settings_and_services_that_exist(name):
    check_command(container_of(name)["args"], settings_of(name))
    for address in filter(None, settings_of(name).get("PSRPC_SCHEDULER", "").split(",")):
        service = of_kind("Service")[address.removesuffix(":7400")]
        assert selected_by(service["spec"]["selector"]) == {"psrpc-scheduler"}


@pytest.mark.parametrize("name", ["psrpc-scheduler", "psrpc-etcd"])
def test_no_node_zone_or_drain_takes_two_of_three(name):
    pod, budget = SPECS[name]["template"]["spec"], ADDED["PodDisruptionBudget", name]["spec"]
    (by_node,) = pod["affinity"]["podAntiAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    (by_zone,) = pod["topologySpreadConstraints"]
    assert (by_node["topologyKey"], by_zone["topologyKey"]) == ("kubernetes.io/hostname", ZONE)
    assert (SPECS[name]["replicas"], by_zone["maxSkew"], budget["maxUnavailable"]) == (3, 1, 1)
    assert by_zone["whenUnsatisfiable"] == "DoNotSchedule"
    for selector in (by_node["labelSelector"], by_zone["labelSelector"], budget["selector"]):
        assert selected(selector) == {name}


def test_schedulers_and_members_know_every_member():
    hosts = {f"psrpc-etcd-{number}": f"psrpc-etcd-{number}.psrpc-etcd" for number in range(3)}
    assert settings_of("psrpc-scheduler")["PSRPC_ETCD"].split(",") == [
        f"{host}:2379" for host in hosts.values()
    ]
    peers = [f"{name}=http://{host}:2380" for name, host in hosts.items()]
    assert settings_of("psrpc-etcd")["ETCD_INITIAL_CLUSTER"].split(",") == peers


def test_etcd_waits_before_it_stops_and_then_has_time_to():
    wait_s = ETCD["spec"]["containers"][0]["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert 0 < wait_s < ETCD["spec"]["terminationGracePeriodSeconds"]


def test_only_schedulers_reach_etcd():
    policy, admitted = ADDED["NetworkPolicy", "psrpc-etcd"]["spec"], {}
    assert selected(policy["podSelector"]) == {"psrpc-etcd"}
    for rule in policy["ingress"]:
        (port,), (peer,) = rule["ports"], rule["from"]
        admitted[port["port"]] = selected(peer["podSelector"]) if peer.keys() == {"podSelector"} else peer
    monitoring = {"namespaceSelector": {"matchLabels": {"psrpc/metrics": "true"}}}
    assert admitted == {2379: {"psrpc-scheduler"}, 2380: {"psrpc-etcd"}, 2381: monitoring}
    # Policies add up, so no other may cover it.
    assert all(
        "psrpc-etcd" not in selected(each["spec"]["podSelector"])
        for each in of_kind("NetworkPolicy").values()
    )


def test_etcd_is_confined_as_psrpc_is_and_has_the_same_image_as_in_compose():
    assert ETCD["spec"]["securityContext"] == PODS["psrpc-server"]["spec"]["securityContext"]
    assert ETCD["spec"]["containers"][0]["securityContext"] == container_of("psrpc-server")["securityContext"]
    (image,) = KUSTOMIZATION["images"]
    assert COMPOSE["x-etcd"]["image"].endswith(f":-{image['newName']}:{image['newTag']}}}")
