"""`make test-compose`: the profile `ha` on a real engine."""

from functools import partial

import pytest

from tests.deploy.project import inspect, logs
from tests.deploy.real import READ_METRICS, ROOT, goes_on_without, leader_of, leads_etcd, run, until

pytestmark = pytest.mark.timeout(3600)
_LINES = (ROOT / "deploy/ha.env").read_text().splitlines()
HA = dict(line.split("=") for line in _LINES if not line.startswith("#"))


def test_a_running_cluster_moves_to_etcd_and_survives_the_loss_of_its_leaders(compose):
    compose("up", "--detach", "--wait", timeout_s=2400)
    container, load = compose.start_load()
    load.goes_on()
    the_profile_alone_starts_no_second_cluster(compose)

    print("move to etcd")
    servers = set(compose.containers("server"))
    compose.env |= HA
    compose("up", "--detach", "--wait")
    is_whole(compose)
    assert servers < set(compose.containers("server"))
    load.goes_on()

    for fault, cure in (("kill", "start"), ("pause", "unpause")):
        print(f"{fault} the leader, etcd's leader and a server")
        leader = leader_of(compose.status())
        (member,) = (each for each in members(compose) if leads_etcd(partial(run, "docker", "exec", each)))
        victims = [schedulers(compose)[leader], member, compose.containers("server")[0]]
        run("docker", fault, *victims)
        try:
            goes_on_without(leader, compose.status, load)
        finally:
            run("docker", cure, *victims)
        is_whole(compose)
        load.goes_on()
    pushes_go_on_without_a_quorum(compose, load)
    rounds = compose.end_load(container, load)

    print("down, then up")
    compose("down")
    compose("up", "--detach", "--wait")
    is_whole(compose)
    compose.check_sums(rounds)


def test_a_new_cluster_trains_and_only_its_leader_reports_it(compose):
    compose.env |= HA
    compose.trains_the_demo()
    is_whole(compose)
    leader = leader_of(compose.status())
    for host, container in schedulers(compose).items():
        page = run("docker", "exec", container, *READ_METRICS)
        assert f"\npsrpc_leading {int(host == leader)}" in page
        assert ("\npsrpc_healthy" in page) == (host == leader)


def schedulers(compose):
    """Their containers, by host."""
    host = "{{range .NetworkSettings.Networks}}{{.IPAddress}}{{end}}"
    containers = compose.containers("scheduler") + compose.containers("scheduler-ha")
    return {inspect(each, host): each for each in containers}


def members(compose):
    return [each for number in (1, 2, 3) for each in compose.containers(f"etcd-{number}")]


def is_whole(compose):
    until(
        "etcd",
        lambda: all(inspect(each, "{{.State.Health.Status}}") == "healthy" for each in members(compose)),
    )
    compose.settles(servers=3)
    until("three schedulers", lambda: len(compose.status()["schedulers"]) == 3)


def the_profile_alone_starts_no_second_cluster(compose):
    container = compose.start("stray", "--no-deps", "scheduler-ha")
    assert run("docker", "wait", container) == "1\n"
    assert "another scheduler is using" in logs(container)
    run("docker", "rm", container)


def pushes_go_on_without_a_quorum(compose, load):
    print("stop two members of etcd")
    run("docker", "kill", *(victims := members(compose)[:2]))
    until("status to say why", lambda: "quorum" in str(compose.status()["problems"]))
    load.goes_on()
    run("docker", "start", *victims)
    is_whole(compose)
