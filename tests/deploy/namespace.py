"""deploy/kubernetes and its overlay in a namespace of a test's own."""

import json
import secrets
import shutil

import yaml

from tests.deploy.real import ROOT, run, until

SERVERS, SCHEDULERS = "statefulset/psrpc-server", "statefulset/psrpc-scheduler"
ZONE = "topology.kubernetes.io/zone"
FIND = (
    "import psutil; "
    "print(*(p.pid for p in psutil.process_iter(['cmdline'], []) if p.info['cmdline'][-1:] == [{!r}]))"
)
EMPTY = "find /data -mindepth 1 -maxdepth 1 -user 10001 -exec rm -rf {} +"


class Namespace:
    def __init__(self, context, name, images, folder):
        """The shipped manifests, edited where the docs tell a user to."""
        self.name, self.images, self._context, self._folder = name, images, context, folder
        shutil.copytree(ROOT / "deploy", folder)
        for token in ("token", "serving/token", "serving/read-token"):
            (folder / "kubernetes" / token).write_text(secrets.token_hex(32) + "\n")
        self.token_file = folder / "kubernetes/token"
        for path in folder.rglob("kustomization.yaml"):
            kustomization = yaml.safe_load(path.read_text()) | {"namespace": name}
            for image in kustomization.get("images", []):
                if images.get(image["name"]):
                    image["newName"], image["newTag"] = images[image["name"]].rsplit(":", 1)
            path.write_text(yaml.safe_dump(kustomization))
        nodes = self._list("nodes")
        self.zones = {node["metadata"]["name"]: node["metadata"]["labels"].get(ZONE) for node in nodes}
        self.has_zones = len(set(self.zones.values()) - {None}) >= 3

    def __call__(self, *arguments, **options):
        return run("kubectl", "--context", self._context, "--namespace", self.name, *arguments, **options)

    def render(self, part):
        resources = list(yaml.safe_load_all(self("kustomize", self._folder / part)))
        for resource in resources:
            if resource["kind"] == "PersistentVolumeClaim" and len(self.zones) == 1:
                # One node's pods can share such a volume, and kind and k3d offer no other.
                resource["spec"]["accessModes"] = ["ReadWriteOnce"]
            if resource["kind"] == "StatefulSet" and part == "kubernetes-ha" and not self.has_zones:
                for rule in ("affinity", "topologySpreadConstraints"):
                    del resource["spec"]["template"]["spec"][rule]
        return resources

    def apply(self, resources, *options):
        """Pod Security's warnings count as errors."""
        strictly = ["--validate=strict", "--warnings-as-errors"]
        self("apply", *strictly, *options, "-f", "-", stdin=yaml.safe_dump_all(resources))

    def pods(self, component, app="psrpc"):
        labels = f"app.kubernetes.io/name={app},app.kubernetes.io/component={component}"
        return {pod["metadata"]["name"]: pod for pod in self._list("pods", "-l", labels)}

    def incarnations(self):
        return {pod["metadata"]["uid"] for pod in self.pods("server").values()}

    def pid(self, pod, role, *options):
        (pid,) = self("exec", pod, *options, "--", "python", "-c", FIND.format(role)).split()
        return pid

    def signal(self, pod, pid, name, *options):
        """A moment later, or the exec would die with the container."""
        self("exec", pod, *options, "--", "sh", "-c", f"(sleep 1; kill -{name} {pid}) >/dev/null 2>&1 &")

    def status(self, pod="psrpc-scheduler-0", scheduler="127.0.0.1:7400"):
        command = ["psrpc", "status", "--scheduler", scheduler, "--json"]
        return json.loads(self("exec", pod, "--", *command))

    def settles(self, servers):
        for name in (SCHEDULERS, SERVERS, "deployment/psrpc-worker"):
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

    def allows_one_disruption(self, budget):
        self("wait", f"pdb/{budget}", "--for=jsonpath={.status.disruptionsAllowed}=1", "--timeout=120s")

    def trains_the_example(self):
        self.apply(self.render("kubernetes/train"))

        def ended():
            status = json.loads(self("get", "job/psrpc-train", "-o", "json"))["status"]
            assert not status.get("failed"), self("logs", "-l", "job-name=psrpc-train", "--tail=60")
            return status.get("succeeded")

        until("the Job", ended, timeout_s=900)
        metrics = json.loads(
            self("exec", "deployment/psrpc-worker", "--", "cat", "/data/models/demo/metrics.json")
        )
        assert metrics["test"]["auc"] > 0.7
        assert metrics["workers"] and all("psrpc-worker-" in name for name in metrics["workers"])

    def start_script(self, name, script, *arguments, is_reader=False):
        """Returns a function that reads its log. A reader's pod is changed as the docs say."""
        pod = self._client_pod(name, "python", "-c", script.read_text(), *arguments)
        if is_reader:
            text = yaml.safe_dump(pod).replace("psrpc-scheduler:7400", "psrpc-follower:7400")
            pod = yaml.safe_load(
                text.replace("psrpc-token", "psrpc-read-token").replace("psrpc/client", "psrpc/reader")
            )
        self.apply([pod])
        until(f"{name} to start", lambda: self._phase(name) != "Pending")
        return lambda: self("logs", name, "--tail=200")

    def run_script(self, name, script, *arguments):
        self.start_script(name, script, *arguments)
        return self._succeeds(name)

    def recycle_volumes(self):
        """Kubernetes never gives out a hand-made volume twice, and a small cluster has only a few."""
        claims = {claim["metadata"]["uid"] for claim in self._list("pvc")}
        used = {
            volume["metadata"]["name"]: volume["spec"]
            for volume in self._list("pv")
            if (claim := volume["spec"].get("claimRef", {})).get("namespace") == self.name
            and claim.get("uid") not in claims
            and volume["spec"]["persistentVolumeReclaimPolicy"] == "Retain"
            and "pv.kubernetes.io/provisioned-by" not in volume["metadata"].get("annotations", {})
        }
        for name, spec in used.items():
            self._start_emptying(name, spec)
        for name in used:
            self._succeeds(f"empty-{name}")
        if used:
            self("delete", *(f"{kind}/empty-{name}" for kind in ("pod", "pvc") for name in used))
        for name in used:
            self._reserve(name, None)

    def remove(self):
        try:
            self("delete", "statefulsets,deployments,jobs", "--all")
            self("delete", "pods", "--all", "--now")  # No last checkpoint is needed.
            self("delete", "pvc", "--all")
            self.recycle_volumes()
        finally:
            self("delete", "namespace", self.name, "--timeout=600s")

    def _start_emptying(self, volume, spec):
        name = f"empty-{volume}"
        self._reserve(volume, {"name": name, "uid": None, "resourceVersion": None})
        claim = {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}}
        claim["spec"] = {
            "volumeName": volume,
            "storageClassName": spec.get("storageClassName", ""),
            "accessModes": spec["accessModes"],
            "resources": {"requests": spec["capacity"]},
        }
        pod = self._client_pod(name, "sh", "-c", EMPTY)
        pod["spec"]["volumes"] = [{"name": "data", "persistentVolumeClaim": {"claimName": name}}]
        pod["spec"]["containers"][0]["volumeMounts"] = [{"name": "data", "mountPath": "/data"}]
        self.apply([claim, pod])

    def _reserve(self, volume, claim):
        self("patch", "pv", volume, "--type=merge", "--patch", json.dumps({"spec": {"claimRef": claim}}))

    def _client_pod(self, name, *command):
        """A pod like the example Job's."""
        (job,) = self.render("kubernetes/train")
        pod = job["spec"]["template"] | {"apiVersion": "v1", "kind": "Pod"}
        pod["metadata"]["name"] = name
        pod["spec"]["containers"][0].update(command=list(command), args=[])
        return pod

    def _list(self, *selection):
        return json.loads(self("get", *selection, "-o", "json"))["items"]

    def _phase(self, pod):
        return self("get", "pod", pod, "-o", "jsonpath={.status.phase}")

    def _succeeds(self, pod):
        """Returns its log."""
        until(f"{pod} to end", lambda: self._phase(pod) in ("Succeeded", "Failed"))
        log = self("logs", pod, "--tail=200")
        assert self._phase(pod) == "Succeeded", log
        return log
