import math

import numba
import numpy as np
import pytest

from psrpc import init, optim
from psrpc.errors import InvalidArgumentError
from psrpc.spec import TableSpec
from psrpc.store.layout import record_dtype
from psrpc.store.table import TableStore, prepare

KEYS = np.arange(100, dtype=np.uint64)


@optim.custom(state={"steps": 1, "total": "dim", "last": 2})
def counted_adagrad(row, grad, steps, total, last, lr=0.1, eps=1e-10, mark=-1):
    steps += 1
    last[0], last[1] = lr, mark
    total += grad * grad
    for i in range(len(row)):
        row[i] -= lr * grad[i] / (math.sqrt(total[i]) + eps)


@numba.njit
def unchecked(array, i):
    array[i] = 0


@optim.custom(state={"steps": 1})
def fragile(row, grad, steps, lr):
    row[0] += lr
    steps[0] += 1
    if grad[0] == 1:
        raise ValueError("no ones")
    if grad[0] == 2:
        unchecked(row, 2)
    if grad[0] == 3:
        row[np.arange(3)] = 0
    row[int(grad[1])] += 0


def spec_of(optimizer, dim=2):
    return TableSpec("t", dim, optimizer=optimizer, init=init.Constant(1))


def test_matches_the_built_in_and_keeps_its_state_in_the_record():
    spec = spec_of(counted_adagrad(0.5, mark=7), 19)
    mine, built_in = TableStore(spec, 4), TableStore(spec_of(optim.Adagrad(0.5), 19), 4)
    grads = np.random.default_rng(0).normal(size=(3, 100, 19)).astype(np.float32)
    for grad, lr in zip(grads, (0.5, 0.5, 0.25), strict=True):
        moved, mine = mine, TableStore(TableSpec.from_proto(spec.to_proto()), 4)
        mine.load(*moved.export(KEYS))
        for store in (mine, built_in):
            store.rates[:] = lr
            assert store.push(KEYS, grad) is None
    columns = mine.export(KEYS)[1].view(record_dtype(spec))[:, 0]
    assert np.array_equal(columns["values"], built_in.pull(KEYS))
    assert np.array_equal(columns["total"], (grads * grads).sum(0))
    assert (columns["steps"] == 3).all() and (columns["last"] == [0.25, 7]).all()


@pytest.mark.parametrize(
    ("grad", "cause"),
    [
        ((1, 0), "ValueError: no ones"),
        ((2, 0), "IndexError"),
        ((3, 0), "IndexError"),
        ((0, 2), "IndexError"),
        ((0, -3), "IndexError"),
        ((0, 1e12), "IndexError"),
    ],
)
def test_a_step_that_raises_leaves_its_row_and_spares_the_others(grad, cause, caplog):
    store, grads, bad = TableStore(spec_of(fragile(1)), 4), np.zeros((100, 2), np.float32), [0, 50, 51, 99]
    grads[bad] = grad
    for _ in range(10):
        fault = store.push(KEYS, grads)
    assert f"fragile of table 't' raised {cause}" in fault and "4 of 100" in fault
    assert len(caplog.records) == 4 and cause in caplog.text
    assert store.push(KEYS, np.zeros_like(grads)) is None
    expected = np.tile(np.float32([12, 1, 11]), (100, 1))
    expected[bad] = 2, 1, 1
    assert np.array_equal(store.export(KEYS)[1].view(np.float32), expected)


def test_a_process_without_the_plugin_handles_the_spec_but_cannot_run_it(monkeypatch):
    spec = spec_of(counted_adagrad())
    monkeypatch.setattr(optim, "_DEFINITIONS", {})
    received = TableSpec.from_proto(spec.to_proto())
    assert received == spec and record_dtype(received).names == ("values", "steps", "total", "last")
    with pytest.raises(InvalidArgumentError, match=r"eps=1e-10.*eps=1\.0"):
        received.check_matches(spec_of(counted_adagrad(eps=1)).to_proto())
    with pytest.raises(InvalidArgumentError, match=r"'counted_adagrad' is not loaded.*--plugin"):
        prepare(received)


@pytest.mark.parametrize(
    ("state", "parameters", "message"),
    [((("steps", "dim"),), {}, "its state is {'steps': 1}"), ((("steps", 1),), {"beta": 1}, "beta")],
)
def test_another_version_of_the_plugin_is_refused(state, parameters, message):
    with pytest.raises(InvalidArgumentError, match=f"--plugin.*differs.*{message}"):
        prepare(spec_of(optim.Custom.of("fragile", state, {"lr": 1, **parameters})))


def test_a_compile_error_shows_the_users_line():
    @optim.custom
    def writes_gradient(row, grad, lr):
        grad[0] = 0

    with pytest.raises(InvalidArgumentError, match=r"(?s)writes_gradient does not compile.*grad\[0\] = 0"):
        prepare(spec_of(writes_gradient(1)))


def test_returning_the_new_row_is_refused():
    returns = optim.custom(name="returns")(lambda row, grad, lr: row)
    with pytest.raises(InvalidArgumentError, match="change the row in place"):
        prepare(spec_of(returns(1)))


def rebinds(row, grad, velocity, lr):
    velocity = 0.9 * velocity + grad
    row -= lr * velocity


def plain(row, grad, lr):
    pass


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: optim.custom(state={"m": "dim"})(plain), r"must take \(row, grad, m, lr\)"),
        (lambda: optim.custom(name="f")(lambda row, grad: None), r"must take \(row, grad, lr\)"),
        (lambda: optim.custom(name="f")(lambda row, grad, lr, **more: None), r"no \* or \*\*"),
        (lambda: optim.custom(state={"velocity": "dim"})(rebinds), r"write velocity\[:\] ="),
        (lambda: optim.custom(name="adam")(plain), "built-in"),
        (lambda: optim.custom(name="a/b")(plain), "cannot name"),
        (lambda: optim.custom(state={"values": 1})(plain), "other than keys and values"),
        (lambda: optim.custom(state={"m": 0})(plain), 'must be "dim" or 1 to 4096'),
        (lambda: optim.custom(state=dict.fromkeys("abcdefghi", 1))(plain), "8 state arrays"),
        (lambda: optim.custom(state=["m"]), "must be a dict"),
        (lambda: optim.custom("lion"), "by keyword"),
        (lambda: fragile(), "missing.*lr"),
        (lambda: fragile(1, beta=2), "fragile takes lr"),
        (lambda: fragile(-1), "lr must be a number"),
        (lambda: counted_adagrad(eps=math.nan), "eps must be a number"),
        (lambda: optim.Custom.of("f", (), {}), "needs the parameter 'lr'"),
        (lambda: spec_of(fragile).to_proto(), r"<optimizer fragile.*call it"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(InvalidArgumentError, match=message):
        make()


def test_two_modules_cannot_claim_one_name(monkeypatch):
    monkeypatch.setattr(plain, "__module__", "other_plugin")
    with pytest.raises(InvalidArgumentError, match="both define optimizer fragile"):
        optim.custom(name="fragile")(plain)
