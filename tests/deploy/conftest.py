"""The real runs' fixtures. README.md describes the TEST_* variables."""

import os
import secrets

import pytest

from tests.deploy.context import choose_context, image_loader
from tests.deploy.namespace import Namespace
from tests.deploy.project import Project
from tests.deploy.real import build_etcd_image, build_image, run


@pytest.fixture(scope="session")
def etcd_image():
    """None for the one that the manifests name."""
    if not (programs := os.environ.get("TEST_ETCD_DIR")):
        yield os.environ.get("TEST_ETCD_IMAGE")
        return
    build_etcd_image(image := f"localhost/psrpc-test-etcd-{secrets.token_hex(4)}:local", programs)
    yield image
    run("docker", "rmi", image)


@pytest.fixture
def compose(etcd_image):
    project = Project()
    project.env["PSRPC_ETCD_IMAGE"] = etcd_image or ""
    yield project
    try:
        print(project("logs", "--no-color", "--timestamps", "--tail", "60"))
    finally:
        project.remove()


@pytest.fixture(scope="session")
def context():
    return choose_context(os.environ.get("TEST_CONTEXT"), lambda *arguments: run("kubectl", *arguments))


@pytest.fixture(scope="session")
def images(context, etcd_image):
    """As the cluster knows them."""
    if os.environ.get("TEST_ETCD_DIR"):
        run(*image_loader(context), etcd_image)
    if not (image := os.environ.get("TEST_IMAGE")):
        loader, image = image_loader(context), f"localhost/psrpc-test-{secrets.token_hex(4)}:local"
        build_image(image)
        try:
            run(*loader, image)
        finally:
            run("docker", "rmi", "--no-prune", image)  # The layers speed up the next run.
    return {"psrpc": image, "etcd": etcd_image}


@pytest.fixture
def kubectl(context, images, tmp_path):
    name = f"psrpc-test-{secrets.token_hex(4)}"
    namespace = Namespace(context, name, images, tmp_path / "deploy")
    namespace("create", "namespace", name, "--save-config")  # Fails if it exists, so only ours is deleted.
    yield namespace
    try:
        print(namespace("get", "pods,pvc", "-o", "wide"), namespace("events", "--types=Warning"))
        print(namespace("logs", "-l", "app.kubernetes.io/name", "--prefix", "--ignore-errors", "--tail=60"))
    finally:
        namespace.remove()
