import pytest

from tests.deploy.context import choose_context, image_loader


def kubectl_of(server, nodes):
    def kubectl(*arguments):
        if "nodes" in arguments:
            assert nodes, "a cluster elsewhere must not even be asked"
            return "node/one\n" * nodes
        return server if "view" in arguments else "current\n"

    return kubectl


def test_a_local_sandbox_needs_no_naming():
    assert choose_context(None, kubectl_of("https://127.0.0.1:6443", nodes=1)) == "current"


@pytest.mark.parametrize(("server", "nodes"), [("https://cluster.example", 0), ("https://localhost:6443", 3)])
def test_any_other_cluster_must_be_named(server, nodes):
    with pytest.raises(pytest.fail.Exception, match="TEST_CONTEXT=current"):
        choose_context("", kubectl_of(server, nodes))
    assert choose_context("staging", kubectl_of(server, nodes)) == "staging"


def test_an_image_goes_only_to_the_chosen_cluster(monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert image_loader("kind-second")[-2:] == ["--name", "second"]
    with pytest.raises(pytest.fail.Exception, match="TEST_IMAGE"):
        image_loader("staging")
