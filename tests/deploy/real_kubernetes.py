"""`make test-kubernetes`: deploy/kubernetes on a real cluster, in a namespace of its own.

TEST_CONTEXT    The kubectl context. Needed unless the current one is a one-node cluster on this machine.
TEST_IMAGE      An image that the cluster can pull. Without it, one is built and handed to the node.
"""

import copy
import json
import os
import secrets
import shutil

import pytest
import yaml

from tests.deploy.context import choose_context, image_loader
from tests.deploy.real import (
    CANNOT_WRITE_CHECKPOINTS,
    COMPILED_SINCE_START,
    FRESH,
    LOAD,
    METRIC_OF,
    READ_METRICS,
    ROOT,
    Load,
    Reader,
    build_image,
    follower_ages,
    follower_serves_an_increment,
    follower_settles,
    run,
    streams_take_tcp,
    until,
)

pytestmark = pytest.mark.timeout(3600)
SERVERS = "statefulset/psrpc-server"
FIND_SERVER = (
    "import psutil; print(*(p.pid for p in psutil.process_iter() if p.cmdline()[-1:] == ['server']))"
)


class Namespace:
    def __init__(self, context, name, image, folder):
        self.name, self._context, self._image, self._folder = name, context, image, folder
        shutil.copytree(ROOT / "deploy/kubernetes", folder)
        for token in ("token", "serving/token", "serving/read-token"):
            (folder / token).write_text(secrets.token_hex(32) + "\n")

    def __call__(self, *arguments, **options):
        return run("kubectl", "--context", self._context, "--namespace", self.name, *arguments, **options)

    def render(self, part):
        """The shipped manifests, edited where the docs tell a user to."""
        path = self._folder / part / "kustomization.yaml"
        name, tag = self._image.rsplit(":", 1)
        changes = {"namespace": self.name, "images": [{"name": "psrpc", "newName": name, "newTag": tag}]}
        path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | changes))
        return list(yaml.safe_load_all(self("kustomize", path.parent)))

    def apply(self, resources):
        """Pod Security's warnings count as errors."""
        self(
            "apply",
            "--validate=strict",
            "--warnings-as-errors",
            "-f",
            "-",
            stdin=yaml.safe_dump_all(resources),
        )

    def pods(self, component, app="psrpc"):
        labels = f"app.kubernetes.io/name={app},app.kubernetes.io/component={component}"
        found = self("get", "pods", "-l", labels, "-o", "json")
        return {pod["metadata"]["name"]: pod for pod in json.loads(found)["items"]}

    def incarnations(self):
        return {pod["metadata"]["uid"] for pod in self.pods("server").values()}

    def status(self, pod="psrpc-scheduler-0"):
        command = ["psrpc", "status", "--scheduler", "127.0.0.1:7400", "--json"]
        return json.loads(self("exec", pod, "--", *command))

    def settles(self, servers):
        for name in ("statefulset/psrpc-scheduler", SERVERS, "deployment/psrpc-worker"):
            self("rollout", "status", name, "--timeout=600s")
        until(f"{servers} server pods", lambda: len(self.pods("server")) == servers)

        def settled():
            status = self.status()
            names = sorted(server["name"] for server in status["servers"])
            wanted = [f"psrpc-server-{number}" for number in range(servers)]
            return status["healthy"] and names == wanted and len(status["workers"]) == 2

        until(f"a healthy cluster of {servers} servers", settled)

    def scale(self, servers):
        print(f"{servers} servers")
        self("scale", SERVERS, f"--replicas={servers}")
        self.settles(servers)

    def start_script(self, name, script, *arguments, is_reader=False):
        """Run it in a pod like the example Job's, changed for a reader as the docs say."""
        (job,) = self.render("train")
        pod = copy.deepcopy(job["spec"]["template"]) | {"apiVersion": "v1", "kind": "Pod"}
        pod["metadata"]["name"] = name
        pod["spec"]["containers"][0].update(
            command=["python", "-c", script.read_text()], args=list(arguments)
        )
        if is_reader:
            text = yaml.safe_dump(pod).replace("psrpc-scheduler:7400", "psrpc-follower:7400")
            pod = yaml.safe_load(
                text.replace("psrpc-token", "psrpc-read-token").replace("psrpc/client", "psrpc/reader")
            )
        self.apply([pod])
        until(
            f"{name} to start",
            lambda: self("get", "pod", name, "-o", "jsonpath={.status.phase}") != "Pending",
        )
        return lambda: self("logs", name, "--tail=200")

    def run_script(self, name, script, *arguments):
        read_log = self.start_script(name, script, *arguments)
        until(name, lambda: self("get", "pod", name, "-o", "jsonpath={.status.phase}") != "Running")
        assert self("get", "pod", name, "-o", "jsonpath={.status.phase}") == "Succeeded", read_log()
        return read_log()


@pytest.fixture
def kubectl(tmp_path):
    context = choose_context(os.environ.get("TEST_CONTEXT"), lambda *arguments: run("kubectl", *arguments))
    name = f"psrpc-test-{secrets.token_hex(4)}"
    if not (image := os.environ.get("TEST_IMAGE")):
        loader, image = image_loader(context), f"localhost/{name}:local"
        build_image(image)
        try:
            run(*loader, image)
        finally:
            run("docker", "rmi", "--no-prune", image)  # The layers speed up the next run.
    namespace = Namespace(context, name, image, tmp_path / "kubernetes")
    namespace("create", "namespace", name, "--save-config")  # Fails if it exists, so only ours is deleted.
    yield namespace
    try:
        print(namespace("get", "pods,pvc", "-o", "wide"), namespace("events", "--types=Warning"))
        print(namespace("logs", "-l", "app.kubernetes.io/name", "--prefix", "--ignore-errors", "--tail=60"))
    finally:
        namespace("delete", "namespace", name, "--timeout=600s")


def test_a_cluster_trains_and_keeps_exact_sums_through_every_change(kubectl):
    deploy(kubectl)
    the_example_job_trains(kubectl)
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
    the_serving_tier_follows_and_outlives_the_trainers(kubectl)


def deploy(kubectl):
    resources = kubectl.render(".")
    if len(kubectl("get", "nodes", "-o", "name").split()) == 1:
        # One node's pods can share such a volume, and kind and k3d offer no other.
        for resource in resources:
            if resource["kind"] == "PersistentVolumeClaim":
                resource["spec"]["accessModes"] = ["ReadWriteOnce"]
    kubectl.apply(resources)
    kubectl.settles(servers=3)
    kubectl("wait", "pdb/psrpc-server", "--for=jsonpath={.status.disruptionsAllowed}=1", "--timeout=60s")


def the_example_job_trains(kubectl):
    kubectl.apply(kubectl.render("train"))

    def ended():
        status = json.loads(kubectl("get", "job/psrpc-train", "-o", "json"))["status"]
        assert not status.get("failed"), kubectl("logs", "-l", "job-name=psrpc-train", "--tail=60")
        return status.get("succeeded")

    until("the Job", ended, timeout_s=900)
    metrics = json.loads(
        kubectl("exec", "deployment/psrpc-worker", "--", "cat", "/data/models/demo/metrics.json")
    )
    assert metrics["test"]["auc"] > 0.7
    assert metrics["workers"] and all("psrpc-worker-" in name for name in metrics["workers"])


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
    (pid,) = kubectl("exec", "psrpc-server-0", "--", "python", "-c", FIND_SERVER).split()
    # A moment later, or the exec would die with the container.
    kubectl("exec", "psrpc-server-0", "--", "sh", "-c", f"(sleep 1; kill -KILL {pid}) >/dev/null 2>&1 &")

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
    kubectl("rollout", "restart", "statefulset/psrpc-scheduler")
    kubectl.settles(servers=3)


def scale_up_and_down(kubectl):
    for servers in (5, 2, 3):
        kubectl.scale(servers)


def stopping_every_server_loses_nothing(kubectl, rounds):
    print("0 servers")
    kubectl("scale", SERVERS, "--replicas=0")
    until("the servers to stop", lambda: not kubectl.pods("server"))
    kubectl("scale", SERVERS, "--replicas=3")
    kubectl("rollout", "restart", "statefulset/psrpc-scheduler")  # It restores as it starts.
    kubectl.settles(servers=3)
    assert kubectl.run_script("check", LOAD, "check", str(rounds)) == "exact\n"


def the_serving_tier_follows_and_outlives_the_trainers(kubectl):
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
    kubectl("set", "env", "statefulset/psrpc-scheduler", *saves)
    kubectl.settles(servers=3)
    kubectl("exec", "deployment/psrpc-worker", "--", "psrpc", "checkpoint", "first")
    kubectl(
        "scale", "deployment/psrpc-worker", "--replicas=0"
    )  # On a small node, the tier needs their share of it.
    kubectl.apply(kubectl.render("serving"))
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

    print("stop the trainers")
    kubectl("scale", SERVERS, "--replicas=0")
    until("the servers to stop", lambda: not kubectl.pods("server"))
    kubectl("scale", "statefulset/psrpc-scheduler", "--replicas=0")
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
