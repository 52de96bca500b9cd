import threading

import pytest

from psrpc.v1.worker_pb2 import Assignment
from psrpc.worker import clients


class FakeClient:
    def __init__(self, *_, **__):
        self.closed = threading.Event()

    def close(self):
        self.closed.set()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


@pytest.fixture
def pool(monkeypatch):
    monkeypatch.setattr(clients, "connect", FakeClient)
    monkeypatch.setattr(clients, "_LINGER_S", 600)
    pool = clients.Clients("scheduler:1")
    yield pool
    pool.forget()


def used(pool, **place):
    with pool.borrow(Assignment(**place)) as ps:
        assert not ps.closed.is_set()
        return ps


def test_a_client_serves_one_shift_after_another(pool):
    first = used(pool)
    with pool.borrow(Assignment()) as second:
        assert second is first
        assert used(pool) is not first


def test_a_client_that_has_a_group_or_has_failed_is_closed(pool):
    assert used(pool, group="g", workers=1).closed.is_set()
    with pytest.raises(ValueError), pool.borrow(Assignment()) as failed:
        raise ValueError
    assert failed.closed.is_set()
    assert used(pool) is not failed


def test_an_idle_client_is_closed_in_time_or_when_the_scheduler_is_lost(pool, monkeypatch):
    idle = used(pool)
    pool.forget()
    assert idle.closed.wait(30)
    monkeypatch.setattr(clients, "_LINGER_S", 0.01)
    assert used(pool).closed.wait(30)
