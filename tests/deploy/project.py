"""deploy/compose.yaml as a Compose project of a test's own."""

import json
import secrets
import subprocess

from tests.deploy.real import ENVIRONMENT, LOAD, ROOT, Load, run, until


class Project:
    def __init__(self):
        self.name = f"psrpc-test-{secrets.token_hex(4)}"
        self.env = {"PSRPC_IMAGE": f"{self.name}:local", "PSRPC_PORT": "0", "PSRPC_FOLLOWER_PORT": "0"}
        # An empty env file, since deploy/.env may name the user's own data folder.
        self._options = ["-p", self.name, "-f", ROOT / "deploy/compose.yaml", "--env-file", "/dev/null"]

    def __call__(self, *arguments, **options):
        return run("docker", "compose", *self._options, *arguments, env=self.env, **options)

    def python(self, service, *arguments):
        return self("run", "--rm", "-T", "--no-deps", "--entrypoint", "python", service, *arguments)

    def start(self, name, *arguments):
        self("run", "--detach", "--name", container := f"{self.name}-{name}", *arguments)
        return container

    def containers(self, service):
        return self("ps", "--quiet", service).split()

    def status(self):
        return json.loads(self("exec", "-T", "worker", "psrpc", "status", "--json"))

    def settles(self, servers, workers=2):
        def settled():
            status = self.status()
            counts = len(status["servers"]), len(status["workers"])
            return status["healthy"] and counts == (servers, workers)

        until(f"a healthy cluster of {servers} servers and {workers} workers", settled)

    def metrics_of(self, model):
        return json.loads(self.python("client", "-c", f"print(open('/models/{model}/metrics.json').read())"))

    def trains_the_demo(self):
        """One command builds the image, starts the cluster and trains."""
        self("run", "--rm", "-T", "demo", timeout_s=2400)
        metrics = self.metrics_of("demo")
        assert metrics["test"]["auc"] > 0.7
        # So it was these containers that trained, and not a cluster of the demo's own.
        assert set() < metrics["workers"].keys() <= {worker["name"] for worker in self.status()["workers"]}

    def start_load(self):
        container = self.start("load", "--entrypoint", "python", "client", "-c", LOAD.read_text(), "push")
        return container, Load(lambda: logs(container))

    def end_load(self, container, load):
        """Returns its rounds. The container may still be closing its session, so it is waited for."""
        run("docker", "exec", container, "touch", "/tmp/stop")
        rounds = load.ends_exact()
        assert run("docker", "wait", container) == "0\n"
        run("docker", "rm", container)
        return rounds

    def check_sums(self, rounds):
        assert self.python("client", "-c", LOAD.read_text(), "check", str(rounds)) == "exact\n"

    def remove(self):
        label = f"label=com.docker.compose.project={self.name}"
        if containers := run("docker", "ps", "--all", "--quiet", "--filter", label).split():
            run("docker", "rm", "--force", "--volumes", *containers)
        self("--profile", "*", "down", "--volumes")
        if run("docker", "images", "--quiet", self.name):
            run("docker", "rmi", "--no-prune", f"{self.name}:local")  # The layers speed up the next run.


def inspect(container, template):
    return run("docker", "inspect", "--format", template, container).strip()


def logs(container):
    command = ["docker", "logs", "--tail", "200", container]
    return subprocess.run(
        command, env=ENVIRONMENT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True
    ).stdout
