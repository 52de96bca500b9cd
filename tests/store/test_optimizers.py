import numpy as np
import pytest

from psrpc import init, optim
from psrpc.errors import InvalidArgumentError
from psrpc.spec import TableSpec
from psrpc.store.table import TableStore

OPTIMIZERS = [
    optim.SGD(0.1),
    optim.SGD(0.1, weight_decay=0.03),
    optim.SGD(0.1, 0.9),
    optim.SGD(0.1, 0.8, weight_decay=0.03, nesterov=True),
    optim.Adagrad(0.1),
    optim.Adagrad(0.1, weight_decay=0.03, initial_accumulator_value=0.5, eps=0.1),
    optim.RowwiseAdagrad(0.1),
    optim.RowwiseAdagrad(0.1, weight_decay=0.03, initial_accumulator_value=0.5, eps=0.1),
    optim.RMSProp(0.01),
    optim.RMSProp(0.01, alpha=0.8, eps=0.1, weight_decay=0.03, momentum=0.7),
    optim.Adam(0.01),
    optim.Adam(0.01, betas=(0.5, 0.8), eps=0.1, weight_decay=0.03),
    optim.FTRL(0.1),
    optim.FTRL(0.5, 1.5, 0.3, beta=0.2),
]
TORCH_NAMES = {optim.SGD: "SGD", optim.Adagrad: "Adagrad", optim.RMSProp: "RMSprop", optim.Adam: "Adam"}
KEYS = np.arange(6, dtype=np.uint64)
each_optimizer = pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=lambda each: each.name)


def reference(o, w, grads):
    """One row after its gradients, by the published formulas, in float64."""
    m = z = np.zeros_like(w)
    v = m + getattr(o, "initial_accumulator_value", 0)
    for t, g in enumerate(grads, 1):
        g = g + getattr(o, "weight_decay", 0) * w
        match o:
            case optim.SGD():
                m = o.momentum * m + g
                w = w - o.lr * (g + o.momentum * m if o.nesterov else m)
            case optim.Adagrad() | optim.RowwiseAdagrad():
                v = v + (g**2 if o.name == "adagrad" else np.mean(g**2))
                w = w - o.lr * g / (np.sqrt(v) + o.eps)
            case optim.RMSProp():
                v = o.alpha * v + (1 - o.alpha) * g**2
                m = o.momentum * m + g / (np.sqrt(v) + o.eps)
                w = w - o.lr * m
            case optim.Adam(betas=(b1, b2)):
                m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g**2
                w = w - o.lr * m / (1 - b1**t) / (np.sqrt(v / (1 - b2**t)) + o.eps)
            case optim.FTRL():
                z = z + g - (np.sqrt(v + g**2) - np.sqrt(v)) / o.lr * w
                v = v + g**2
                w = np.where(
                    abs(z) > o.l1, (np.sign(z) * o.l1 - z) / ((o.beta + np.sqrt(v)) / o.lr + o.l2), 0
                )
    return w


def train(optimizer, dtype, dim):
    """Push random subsets of KEYS. Gives each row's start, its gradients and its end."""
    start = init.Zeros() if optimizer.name == "ftrl" else init.Constant(0.5)
    store, rng = TableStore(TableSpec("t", dim, dtype, optimizer, start), 4), np.random.default_rng(0)
    first, grads = store.pull(KEYS), rng.normal(size=(30, len(KEYS), dim)).astype(dtype)
    pushed = rng.random(grads.shape[:2]) < 0.7
    for grad, chosen in zip(grads, pushed, strict=True):
        store.push(KEYS[chosen], grad[chosen])
    return [(first[i], grads[pushed[:, i], i], last) for i, last in enumerate(store.pull(KEYS))]


@each_optimizer
@pytest.mark.parametrize(("dtype", "dim"), [("float32", 1), ("float32", 19), ("float64", 19)])
def test_matches_numpy(optimizer, dtype, dim):
    for first, grads, last in train(optimizer, dtype, dim):
        expected = reference(optimizer, first.astype(float), grads.astype(float))
        np.testing.assert_allclose(last, expected, rtol=0, atol=1e-5 if dtype == "float32" else 1e-12)


def test_every_built_in_optimizer_is_listed_here():
    assert {each.name for each in OPTIMIZERS} == optim.BUILT_IN.keys()


def test_matches_torch():
    torch = pytest.importorskip("torch")
    for kind, name in TORCH_NAMES.items():
        theirs = getattr(torch.optim, name)
        defaults = theirs([torch.zeros(1)]).defaults
        assert vars(kind()) == {option: defaults[option] for option in vars(kind())}
        for optimizer in (each for each in OPTIMIZERS if type(each) is kind):
            for first, grads, last in train(optimizer, "float64", 19)[:2]:
                row = torch.tensor(first)
                stepper = theirs([row], **vars(optimizer))
                for grad in grads:
                    row.grad = torch.tensor(grad)
                    stepper.step()
                np.testing.assert_allclose(last, row.numpy(), rtol=0, atol=1e-12, err_msg=repr(optimizer))


@each_optimizer
@pytest.mark.parametrize("dim", [1, 19])
def test_results_do_not_depend_on_how_a_batch_is_cut(optimizer, dim):
    spec, rng = TableSpec("t", dim, optimizer=optimizer, init=init.Normal()), np.random.default_rng(0)
    keys, grads = rng.integers(0, 500, 3000, np.uint64), rng.normal(size=(3000, dim)).astype(np.float32)
    whole, cut = TableStore(spec, 256), TableStore(spec, 3)
    whole.push(keys, grads)
    for part in np.split(np.argsort(keys, kind="stable"), [1, 2, 9, 70, 1500]):
        cut.push(keys[part], grads[part])
    assert whole.export(keys)[1].tobytes() == cut.export(keys)[1].tobytes()


@each_optimizer
def test_a_zero_gradient_or_rate_gives_no_nan(optimizer):
    store = TableStore(TableSpec("t", optimizer=optimizer), 1)
    store.push(KEYS, np.zeros((6, 1), np.float32))
    store.rates[:] = 0
    store.push(KEYS, np.ones((6, 1), np.float32))
    assert not store.pull(KEYS).any() and np.isfinite(store.export(KEYS)[1].view(np.float32)).all()


def test_ftrl_makes_weights_exactly_zero():
    weights = np.array([last for _, _, last in train(optim.FTRL(0.5, l1=4), "float32", 19)])
    assert 0.2 < (weights == 0).mean() < 0.9


def test_ftrl_keeps_an_assigned_weight():
    store = TableStore(TableSpec("t", optimizer=optim.FTRL(0.1, 1, 1)), 1)
    store.assign(KEYS, np.full((6, 1), 2, np.float32))
    store.push(KEYS, np.zeros((6, 1), np.float32))
    assert (store.pull(KEYS) == 2).all()


@each_optimizer
def test_survives_the_wire(optimizer):
    spec = TableSpec("t", optimizer=optimizer)
    assert TableSpec.from_proto(spec.to_proto()) == spec


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: optim.SGD(-1), "lr must be a number from 0"),
        (lambda: optim.SGD(float("nan")), "lr must be"),
        (lambda: optim.SGD("0.1"), "lr must be"),
        (lambda: optim.SGD(nesterov=True), "needs a momentum"),
        (lambda: optim.Adagrad(eps=0), "eps must be"),
        (lambda: optim.Adam(betas=(0.9, 1)), "beta2 must be"),
        (lambda: optim.Adam(betas=0.9), "a pair"),
        (lambda: optim.build("sdg", {}), "use one of sgd"),
        (lambda: optim.build("sgd", {"rate": 1}), "it takes lr"),
    ],
)
def test_bad_parameters_are_named(make, message):
    with pytest.raises(InvalidArgumentError, match=message):
        make()
