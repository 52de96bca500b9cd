"""Offline checks of deploy/. The real runs are real_compose.py and real_kubernetes.py."""

import json
import re
from importlib.resources import files

import click
import jsonschema
import kubernetes_validate
import pytest
import yaml

from psrpc.cli.main import main
from psrpc.transport import registry
from psrpc.v1 import scheduler_pb2, server_pb2
from tests.deploy.real import ROOT

KUBERNETES = ROOT / "deploy/kubernetes"
OLDEST_KUBERNETES = "1.27"
READY = server_pb2.DESCRIPTOR.services_by_name["Server"].full_name
HAS_MOVED_ITS_STATE = scheduler_pb2.DESCRIPTOR.services_by_name["Scheduler"].full_name


def resources_of(folder):
    for name in yaml.safe_load((folder / "kustomization.yaml").read_text())["resources"]:
        path = folder / name
        yield from resources_of(path) if path.is_dir() else yaml.safe_load_all(path.read_text())


COMPOSE = yaml.safe_load((ROOT / "deploy/compose.yaml").read_text())
SERVICES = COMPOSE["services"]
FOLDERS = [KUBERNETES, KUBERNETES / "train", KUBERNETES / "serving"]
RESOURCES = [resource for folder in FOLDERS for resource in resources_of(folder)]
PODS = {r["metadata"]["name"]: r["spec"]["template"] for r in RESOURCES if "template" in r.get("spec", {})}

CLUSTERS = {
    "psrpc": ("psrpc-scheduler", "psrpc-server"),
    "psrpc-follower": ("psrpc-follower", "psrpc-follower-server"),
}
SERVERS = [server for _, server in CLUSTERS.values()]
LISTENING = sorted(PODS.keys() - {"psrpc-train"})


def of_kind(kind):
    return {resource["metadata"]["name"]: resource for resource in RESOURCES if resource["kind"] == kind}


def container_of(name):
    (container,) = PODS[name]["spec"]["containers"]
    return container


def settings_of(name):
    return {variable["name"]: variable.get("value", "any") for variable in container_of(name)["env"]}


def selected_by(labels):
    return {name for name, pod in PODS.items() if labels.items() <= pod["metadata"]["labels"].items()}


def cluster_of(name):
    return "psrpc-follower" if "follower" in name else "psrpc"


def in_compose(name):
    return SERVICES[name.removeprefix("psrpc-")]


def check_command(arguments, settings):
    """A misspelt variable would be ignored in silence, so ask the command what it reads."""
    command = main.get_command(click.Context(main), arguments[0])
    assert command, f"psrpc has no command {arguments[0]}"
    _, extra, _ = command.make_parser(click.Context(command)).parse_args(list(arguments[1:]))
    assert not extra
    assert settings.keys() <= {registry.VARIABLE, *(parameter.envvar for parameter in command.params)}


def test_compose_follows_its_schema():
    schema = files("check_jsonschema") / "builtin_schemas/vendor/compose-spec.json"
    jsonschema.Draft7Validator(json.loads(schema.read_text())).validate(COMPOSE)


@pytest.mark.parametrize("name", sorted(SERVICES.keys() - {"token", "etcd-1", "etcd-2", "etcd-3"}))
def test_compose_runs_commands_and_settings_that_exist(name):
    check_command(SERVICES[name]["command"], SERVICES[name]["environment"])
    if "healthcheck" in SERVICES[name]:
        check_command(SERVICES[name]["healthcheck"]["test"][2:], {})


def test_compose_is_confined_and_published_on_loopback_only():
    for service in SERVICES.values():
        assert service["read_only"] and service["cap_drop"] == ["ALL"]
        assert all(port.startswith("127.0.0.1:") for port in service.get("ports", []))


def test_compose_has_no_unnamed_volume_for_down_to_leave_behind():
    assert all(":" in volume for service in SERVICES.values() for volume in service["volumes"])


def test_compose_can_scale_and_stops_servers_before_the_scheduler():
    for name in ("server", "worker", "follower-server"):
        assert not SERVICES[name].keys() & {"container_name", "hostname", "ports"}
    for scheduler, server in CLUSTERS.values():
        assert scheduler.removeprefix("psrpc-") in in_compose(server)["depends_on"]
        assert in_compose(server)["healthcheck"]["test"][-1] == READY


def test_compose_starts_and_stops_in_order_with_etcd_and_needs_none_by_default():
    members = {name for name in SERVICES if name.startswith("etcd-")}
    assert {name for name, service in SERVICES.items() if service.get("profiles") == ["ha"]} == {
        *members,
        "scheduler-ha",
    }
    for name, optional in (("scheduler", members), ("server", {"scheduler-ha"})):
        needs = SERVICES[name]["depends_on"]
        assert {each for each in needs if not needs[each].get("required", True)} == optional
    assert SERVICES["scheduler-ha"]["depends_on"] == {"scheduler": {"condition": "service_healthy"}}
    assert SERVICES["scheduler"]["healthcheck"]["test"][-1] == HAS_MOVED_ITS_STATE
    (listed,) = re.findall(r"^PSRPC_ETCD=(.*)", (ROOT / "deploy/ha.env").read_text(), re.MULTILINE)
    assert set(listed.split(",")) == {f"{member}:2379" for member in members}


def test_the_follower_shares_only_the_checkpoints_and_cannot_write_them():
    tier = {"follower", "follower-server", "reader"}
    assert {name for name, service in SERVICES.items() if service.get("networks") == ["serving"]} == tier
    assert all(SERVICES[name]["profiles"] for name in tier)
    assert SERVICES["reader"]["volumes"] == ["read-token:/run/psrpc:ro"]
    theirs = {
        each.split(":")[0]
        for name in SERVICES.keys() - tier - {"token"}
        for each in SERVICES[name]["volumes"]
    }
    trainers = [
        volume for name in PODS if cluster_of(name) == "psrpc" for volume in PODS[name]["spec"]["volumes"]
    ]
    for name in CLUSTERS["psrpc-follower"]:
        shared = [volume for volume in in_compose(name)["volumes"] if volume.split(":")[0] in theirs]
        assert shared == ["checkpoints:/checkpoints:ro"]
        assert "PSRPC_READ_TOKEN_FILE" in settings_of(name).keys() & in_compose(name)["environment"].keys()
        for volume in PODS[name]["spec"]["volumes"]:
            assert "emptyDir" in volume or volume not in trainers
            assert volume.get("persistentVolumeClaim", {"readOnly": True})["readOnly"]


def test_the_image_has_the_user_and_folders_that_the_manifests_expect():
    dockerfile = (ROOT / "deploy/Dockerfile").read_text()
    (user,) = re.findall(r"^USER (\d+):", dockerfile, re.MULTILINE)
    assert {pod["spec"]["securityContext"]["runAsUser"] for pod in PODS.values()} == {int(user)} != {0}
    owned = re.search(r"install -d -o psrpc -g psrpc (.*)", dockerfile)[1].split()
    for service in SERVICES.values():
        for volume in service["volumes"]:
            assert volume.removesuffix(":ro").split(":")[-1] in [*owned, "/tmp", "/var/lib/etcd"]


def test_every_manifest_is_listed_in_a_kustomization():
    paths = [path for path in KUBERNETES.rglob("*.yaml") if path.name != "kustomization.yaml"]
    assert sum(len(list(yaml.safe_load_all(path.read_text()))) for path in paths) == len(RESOURCES)


@pytest.mark.parametrize("resource", RESOURCES, ids=lambda r: f"{r['kind']}/{r['metadata']['name']}")
def test_manifests_follow_the_strict_schema(resource):
    kubernetes_validate.validate(resource, OLDEST_KUBERNETES, strict=True)


@pytest.mark.parametrize("name", PODS)
def test_pods_run_commands_and_settings_that_exist(name):
    check_command(container_of(name)["args"], settings_of(name))


@pytest.mark.parametrize("name", PODS)
def test_pods_meet_pod_security_restricted(name):
    pod, container = PODS[name]["spec"], container_of(name)
    assert not pod.keys() & {"hostNetwork", "hostPID", "hostIPC", "initContainers"}
    assert pod["securityContext"]["runAsNonRoot"]
    assert pod["securityContext"]["seccompProfile"] == {"type": "RuntimeDefault"}
    assert container["securityContext"] == {
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": True,
        "capabilities": {"drop": ["ALL"]},
    }
    assert not any("hostPort" in port for port in container.get("ports", []))
    for volume in pod["volumes"]:
        assert volume.keys() <= {"name", "emptyDir", "secret", "persistentVolumeClaim"}
    assert container["resources"]["requests"].keys() == {"cpu", "memory"}
    assert "memory" in container["resources"]["limits"]


@pytest.mark.parametrize("name", PODS)
def test_pods_name_only_secrets_claims_and_services_that_exist(name):
    made = (yaml.safe_load((folder / "kustomization.yaml").read_text()) for folder in FOLDERS)
    secrets = {secret["name"]: secret["files"] for each in made for secret in each.get("secretGenerator", [])}
    volumes = {volume["name"]: volume for volume in PODS[name]["spec"]["volumes"]}
    mounts = {mount["mountPath"]: mount["name"] for mount in container_of(name)["volumeMounts"]}
    for variable in {"PSRPC_TOKEN_FILE"} | settings_of(name).keys() & {"PSRPC_READ_TOKEN_FILE"}:
        folder, file = settings_of(name)[variable].rsplit("/", 1)
        assert file in [
            each.split("=")[0] for each in secrets[volumes[mounts[folder]]["secret"]["secretName"]]
        ]
    assert "emptyDir" in volumes[mounts["/tmp"]]  # The root is read-only.
    for volume in volumes.values():
        if claim := volume.get("persistentVolumeClaim"):
            assert of_kind("PersistentVolumeClaim")[claim["claimName"]]["spec"]["accessModes"] == [
                "ReadWriteMany"
            ]
    if address := settings_of(name).get("PSRPC_SCHEDULER"):
        host, port = address.split(":")
        service = of_kind("Service")[host]["spec"]
        assert selected_by(service["selector"]) == {CLUSTERS[cluster_of(name)][0]}
        assert service["ports"][0]["port"] == int(port)


@pytest.mark.parametrize("name", LISTENING)
def test_probes_ask_the_port_that_is_served(name):
    container, port = container_of(name), int(settings_of(name)["PSRPC_LISTEN"].split(":")[1])
    # A draining server is not ready, but killing it for that would lose its rows.
    assert container["startupProbe"]["grpc"] == container["livenessProbe"]["grpc"] == {"port": port}
    ready = {} if name == "psrpc-worker" else {"service": READY if name in SERVERS else HAS_MOVED_ITS_STATE}
    assert container["readinessProbe"]["grpc"] == {"port": port, **ready}


def test_psrpc_is_never_process_1_which_ignores_signals_by_default():
    assert all(pod["spec"]["shareProcessNamespace"] for pod in PODS.values())
    assert all(service["init"] for service in SERVICES.values())


def test_stateful_sets_have_headless_services():
    for name, stateful in of_kind("StatefulSet").items():
        service = of_kind("Service")[stateful["spec"]["serviceName"]]["spec"]
        assert service["clusterIP"] == "None"
        assert (
            selected_by(service["selector"])
            == selected_by(stateful["spec"]["selector"]["matchLabels"])
            == {name}
        )


@pytest.mark.parametrize(("scheduler", "server"), CLUSTERS.values())
def test_servers_can_start_and_no_disruption_takes_every_replica(scheduler, server):
    servers, budget = (
        of_kind("StatefulSet")[server]["spec"],
        of_kind("PodDisruptionBudget")[server],
    )
    settings = settings_of(scheduler)
    assert servers["podManagementPolicy"] == "Parallel"
    assert servers["replicas"] >= int(settings["PSRPC_SERVERS"]) >= int(settings["PSRPC_REPLICAS"])
    assert budget["spec"]["maxUnavailable"] < int(settings["PSRPC_REPLICAS"])
    assert selected_by(budget["spec"]["selector"]["matchLabels"]) == {server}
    apart = servers["template"]["spec"]["affinity"]["podAntiAffinity"]
    (term,) = apart["preferredDuringSchedulingIgnoredDuringExecution"]
    assert selected_by(term["podAffinityTerm"]["labelSelector"]["matchLabels"]) == {server}
    node = {"name": "PSRPC_HOST_NAME", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}
    assert node in container_of(server)["env"]


@pytest.mark.parametrize("server", SERVERS)
def test_servers_offer_the_tcp_lane(server):
    port = settings_of(server)["PSRPC_TCP_PORT"]
    assert in_compose(server)["environment"]["PSRPC_TCP_PORT"] == port
    assert {"name": "tcp-lane", "containerPort": int(port)} in container_of(server)["ports"]
    assert int(port) in [each["port"] for each in of_kind("Service")[server]["spec"]["ports"]]


@pytest.mark.parametrize("cluster", CLUSTERS)
def test_a_network_policy_admits_its_cluster_s_pods_and_no_stranger(cluster):
    policy, own = (
        of_kind("NetworkPolicy")[cluster]["spec"],
        {name for name in PODS if cluster_of(name) == cluster},
    )
    assert selected_by(policy["podSelector"]["matchLabels"]) == own - {"psrpc-train"}
    server = settings_of(CLUSTERS[cluster][1])
    served, admitted = {int(server["PSRPC_LISTEN"].split(":")[1]), int(server["PSRPC_TCP_PORT"])}, set()
    for rule in policy["ingress"]:
        assert rule["from"]  # An empty list, like an empty selector, admits everyone.
        for peer in rule["from"]:
            assert all(selector["matchLabels"] for selector in peer.values())
            if peer.keys() == {"podSelector"}:
                assert {port["port"] for port in rule["ports"]} == served
                admitted |= selected_by(peer["podSelector"]["matchLabels"])
    assert admitted == own


@pytest.mark.parametrize("name", LISTENING)
def test_metrics_are_served_where_only_monitoring_is_admitted(name):
    port = settings_of(name)["PSRPC_METRICS_PORT"]
    assert in_compose(name)["environment"]["PSRPC_METRICS_PORT"] == port
    assert {"name": "metrics", "containerPort": int(port)} in container_of(name)["ports"]
    rules = of_kind("NetworkPolicy")[cluster_of(name)]["spec"]["ingress"]
    (rule,) = (rule for rule in rules if int(port) in [each["port"] for each in rule["ports"]])
    assert len(rule["ports"]) == 1  # The page needs no token, and a scraper needs nothing else.
    assert rule["from"] == [{"namespaceSelector": {"matchLabels": {"psrpc/metrics": "true"}}}]


def test_builds_use_whichever_registry_the_user_has_set():
    lock = json.loads((ROOT / "examples/node/package-lock.json").read_text())
    assert not [name for name, package in lock["packages"].items() if "resolved" in package]
    assert "://" not in (ROOT / "deploy/Dockerfile").read_text()
