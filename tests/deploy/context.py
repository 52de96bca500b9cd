"""Which Kubernetes cluster a test may use, and how an image gets there."""

import shutil
from urllib.parse import urlsplit

import pytest

_THIS_MACHINE = {"127.0.0.1", "::1", "0.0.0.0", "localhost"}


def choose_context(named, kubectl):
    """The current context may well be production, so it is taken only if it looks like a local sandbox."""
    if named:
        return named
    current = kubectl("config", "current-context").strip()
    server = kubectl("config", "view", "--minify", "-o", "jsonpath={.clusters[0].cluster.server}")
    # A tunnel to a real cluster is on loopback too, which is why nodes are counted.
    if (
        urlsplit(server).hostname not in _THIS_MACHINE
        or len(kubectl("--context", current, "get", "nodes", "-o", "name").split()) != 1
    ):
        pytest.fail(
            f"the current context, {current}, is not a one-node cluster on this machine; "
            f"to use it all the same, run: make test-kubernetes TEST_CONTEXT={current}",
            pytrace=False,
        )
    return current


def image_loader(context):
    """A command that takes the name of an image in the local Docker engine."""
    if context.startswith("kind-"):
        return ["kind", "load", "docker-image", "--name", context.removeprefix("kind-")]
    if context.startswith("k3d-"):
        return ["k3d", "image", "import", "--cluster", context.removeprefix("k3d-")]
    if context == "minikube":
        return ["minikube", "image", "load"]
    if shutil.which("load-image"):
        return ["load-image"]
    pytest.fail(
        f"cannot hand an image to {context}; push one and name it with TEST_IMAGE=NAME:TAG, "
        "or put a program `load-image NAME` on PATH",
        pytrace=False,
    )
