import copy
import io

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import psrpc
from psrpc.torch import Embedding, Optimizer, Parameters, prefetch, step
from tests.torch.twins import SCHEDULES, Case, compare

pytestmark = pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")
ONE = torch.tensor([1])
EVERYTHING = Case(passes=2, clip="method", schedule="linear", amp=True)
CASES = [
    Case(),
    Case(kind="sgd", reduce="mean"),
    *(Case(kind="sgd", zero=zero, passes=2, skips=True) for zero in ("model", "in place", "late", "never")),
    *(Case(kind="sgd", clip=clip, norm_type=p) for clip in ("method", "utils") for p in (1, 2, torch.inf)),
    *(Case(schedule=schedule) for schedule in SCHEDULES),
    Case(kind="sgd", amp=True),
    EVERYTHING,
    EVERYTHING._replace(kind="sgd", clip="utils"),
    EVERYTHING._replace(parameters=True),
    EVERYTHING._replace(kind="sgd", parameters=True, clip="utils", zero="model"),
    Case(kind="sgd", parameters=True, zero="never"),
    Case(clip="method", backend="aot_eager"),
    pytest.param(EVERYTHING._replace(backend="inductor"), marks=pytest.mark.slow),
]


@pytest.fixture
def worker(cluster, name):
    with psrpc.connect(cluster.address, rank=0, workers=1, group=name) as ps:
        yield ps


@pytest.fixture
def rows(ps, name):
    return Embedding(ps, name, 1, optimizer=psrpc.optim.SGD(lr=1))


def value(module):
    return module.table.pull([1]).item()


@pytest.mark.parametrize("case", CASES, ids=str)
def test_training_equals_the_twin(worker, name, case):
    compare(worker, name, case)


def test_rows_step_only_in_step(ps, name, rows):
    optimizer, outside = Optimizer(rows), Embedding(ps, name, 1)
    rows(ONE).backward()
    with step(ps):
        outside(ONE).backward()
    torch.autograd.grad(rows(ONE), list(rows.parameters()))
    assert rows.table.size() == 0
    optimizer.step()
    assert value(rows) == -2


@pytest.mark.parametrize("owner", ["optimizer", "dense", "model", "module"])
@pytest.mark.parametrize("set_to_none", [False, True])
def test_any_zero_grad_discards_the_gradient(rows, owner, set_to_none):
    model = nn.Sequential(rows, nn.Linear(1, 1))
    dense = torch.optim.SGD(model.parameters(), foreach=True)
    optimizer = Optimizer(model, dense)
    model(ONE).backward()
    {"optimizer": optimizer, "dense": dense, "model": model, "module": rows}[owner].zero_grad(set_to_none)
    optimizer.step()
    assert rows.table.size() == 0


def test_a_loop_over_gradients_scales_the_rows_or_is_refused(rows):
    optimizer = Optimizer(rows)
    rows(ONE).backward()
    rows.anchor.grad *= 6
    rows.anchor.grad /= 2
    assert nn.utils.clip_grad_norm_(rows.parameters(), 2, foreach=True).item() == 3
    with pytest.raises(psrpc.InvalidArgumentError, match="no clamp"):
        nn.utils.clip_grad_value_(rows.parameters(), 1)
    optimizer.step()
    assert value(rows) == pytest.approx(-2)


@pytest.mark.parametrize("spoiled", ["rows", "dense"])
def test_an_overflow_without_a_scaler_skips_the_whole_step(rows, spoiled, caplog):
    weight = nn.Parameter(torch.zeros(1))
    optimizer = Optimizer(rows, torch.optim.SGD([weight], lr=1))
    parts = {"rows": rows(ONE).sum(), "dense": weight.sum()}
    sum(part * (torch.inf if key == spoiled else 1) for key, part in parts.items()).backward()
    with pytest.raises(RuntimeError, match="inf"):
        optimizer.clip_grad_norm_(1, error_if_nonfinite=True)
    optimizer.step()
    assert (rows.table.size(), weight.item()) == (0, 0)
    assert "skipped a step" in caplog.text


def test_a_sparse_dense_gradient_counts_in_the_norm(rows):
    plain = nn.Embedding(2, 1, sparse=True)
    optimizer = Optimizer(rows, torch.optim.SGD(plain.parameters()))
    (rows(ONE.repeat(3)).sum() + plain(ONE.repeat(4)).sum()).backward()
    assert optimizer.clip_grad_norm_(10).item() == 5


def test_a_closure_and_checkpointed_segments_make_one_push(rows, calls):
    def closure():
        hidden = torch.ones(1, requires_grad=True)
        for _ in range(2):
            hidden = checkpoint(lambda x: x + rows(ONE)[0], hidden, use_reentrant=True)
        (loss := hidden + rows(ONE)[0]).backward()
        return loss

    assert Optimizer(rows).step(closure).item() == 1
    assert (value(rows), calls.count(("push", 1))) == (-3, 1)


def test_a_scheduler_that_cycles_momentum_sets_the_rate(rows):
    model = nn.Sequential(rows, nn.Linear(1, 1))
    optimizer = Optimizer(model, torch.optim.Adam(model.parameters()))
    torch.optim.lr_scheduler.OneCycleLR(optimizer, [1, 50], total_steps=10)
    rows(ONE).backward()
    optimizer.step()
    assert value(rows) == -2


def test_a_table_with_no_optimizer_adds_the_gradient_times_its_rate(ps, name):
    optimizer = Optimizer(rows := Embedding(ps, name, 1))
    optimizer.param_groups[0]["lr"] *= 3
    rows(ONE).backward()
    optimizer.step()
    assert value(rows) == 3


def test_the_state_brings_back_rates_and_the_dense_state(rows):
    def make():
        model = nn.Sequential(rows, nn.Linear(1, 1))
        dense = torch.optim.Adam(model.parameters())
        optimizer = Optimizer(model, dense)
        return model, dense, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    model, dense, optimizer, schedule = make()
    model(ONE).backward()
    optimizer.step()
    schedule.step()
    optimizer.zero_grad()
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    wanted, before = copy.deepcopy(dense.state_dict()["state"]), value(rows)
    _, dense, optimizer, schedule = make()
    optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert_close(dense.state_dict()["state"], wanted)
    rows(ONE).backward()
    optimizer.step()
    schedule.step()
    assert value(rows) == pytest.approx(before - 0.5)
    assert dense.param_groups[0]["lr"] == 0.00025


def test_a_group_that_is_added_later_steps(rows):
    first, second = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.zeros(1))
    optimizer = Optimizer(rows, torch.optim.SGD([first], lr=1))
    optimizer.add_param_group({"params": [second]})
    second.backward()
    optimizer.step()
    assert second.item() == -1 and optimizer.param_groups[2]["params"][0] is second


def test_a_group_that_dense_gains_is_unscaled(rows):
    weight, scaler = nn.Parameter(torch.zeros(1)), torch.amp.GradScaler("cpu")
    optimizer = Optimizer(rows, dense := torch.optim.SGD(rows.parameters(), lr=1))
    dense.add_param_group({"params": [weight]})
    scaler.scale(weight).backward()
    scaler.step(optimizer)
    assert weight.item() == -1


def test_an_assigned_state_leaves_zero_grad_working(rows):
    optimizer = Optimizer(rows)
    rows.load_state_dict(rows.state_dict(), assign=True)
    rows(ONE).backward()
    rows.zero_grad()
    optimizer.step()
    assert rows.table.size() == 0


def test_a_frozen_module_may_be_a_reader_s(cluster, ps, name, rows):
    ps.table(name + "-frozen", optimizer=psrpc.optim.SGD())
    with psrpc.connect(cluster.address, read_only=True) as reader:
        frozen = Embedding(reader, name + "-frozen", 1).requires_grad_(False)
        optimizer = Optimizer(nn.ModuleList([rows, frozen]))
        (rows(ONE) + frozen(ONE)).backward()
        optimizer.step()
    assert value(rows) == -1


def test_a_whole_step_may_be_compiled(rows):
    optimizer = Optimizer(rows)

    @torch.compile(backend="eager")
    def train():
        (8 * rows(ONE)).sum().backward()
        optimizer.clip_grad_norm_(2)
        optimizer.step()
        optimizer.zero_grad()

    train()
    assert value(rows) == pytest.approx(-2)


def test_a_prefetch_waits_for_the_push(rows, calls):
    optimizer = Optimizer(rows)
    for _ in range(3):
        loss = rows(ONE)
        prefetch({rows: ONE})
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert rows(ONE).item() == -3
    assert calls == [("pull", 1)] + [("push", 1), ("pull", 1)] * 3


@pytest.mark.parametrize("prefetches", [False, True])
def test_a_failed_push_is_raised_by_its_step_or_with_a_prefetch_by_the_next(ps, name, rows, prefetches):
    optimizer = Optimizer(rows)
    rows(ONE).backward()
    optimizer.step()
    ps.drop_table(name)
    if prefetches:
        prefetch({rows: ONE})
        optimizer.step()
        optimizer.zero_grad()
    with pytest.raises(psrpc.Error, match="dropped"):
        optimizer.step()


@pytest.mark.parametrize(
    "code",
    [
        "p.grad.data.div_(4)",
        "p.grad.data /= 4",
        "p.grad.data = p.grad.data / 4",
        "p.grad.detach().mul_(0.25)",
        "p.grad = p.grad / 2 / 2",
        "p.grad = torch.tensor(0.25) * p.grad",
        "torch._foreach_div_([p.grad], 4)",
        "(p.grad * 3).div_(7); p.grad.mul_(2 / p.grad.norm())",
        "p.grad /= torch.norm(p.grad.detach()) / 2",
        "p.grad /= torch.linalg.norm(p.grad / 2)",
    ],
)
def test_gradient_code_written_by_hand_reaches_the_rows(rows, code):
    optimizer = Optimizer(rows)
    (8 * rows(ONE)).backward()
    exec(code, {"p": rows.anchor, "torch": torch})
    optimizer.step()
    assert value(rows) == -2


def test_two_models_on_one_table_each_step_their_own_gradient(ps, name, rows):
    other = Embedding(ps, name, 1)
    first, second = Optimizer(rows), Optimizer(other)
    (rows(ONE) + 10 * other(ONE)).backward()
    first.step()
    assert value(rows) == -1
    second.step()
    assert value(rows) == -11


def test_rows_are_unscaled_once_beside_an_optimizer_that_is_stepped_apart(rows):
    model, scaler = nn.Sequential(rows, nn.Linear(1, 1)), torch.amp.GradScaler("cpu")
    optimizers = torch.optim.Adam(model.parameters()), Optimizer(model)
    scaler.scale(rows(ONE)).backward()
    for optimizer in optimizers:
        scaler.step(optimizer)
    assert value(rows) == -1


def test_a_frozen_module_does_not_hide_a_shared_table_s_gradient(ps, name, rows):
    model = nn.ModuleList([Embedding(ps, name, 1).requires_grad_(False), rows])
    Optimizer(model)
    (3 * rows(ONE)).backward()
    assert nn.utils.clip_grad_norm_([p for p in model.parameters() if p.requires_grad], 1).item() == 3


def test_two_optimizers_step_the_same_gradient_at_their_own_rates(rows):
    first, second = Optimizer(rows), Optimizer(rows)
    second.param_groups[0]["lr"] = 10
    rows(ONE).backward()
    for optimizer in (first, second, first):
        optimizer.step()
    assert value(rows) == -12


def test_a_later_module_pushes_on_backward_once_the_model_has_gone(ps, name):
    first = Embedding(ps, name, 1)
    later = Embedding(ps, name, 1)
    Optimizer(first)
    del first
    later(ONE).backward()
    assert value(later) == 1


def test_mistakes_are_explained(ps, name, rows):
    held = nn.Linear(1, 1)
    Parameters(ps, name + "-dense", held)
    for mistake, words in [
        (lambda: Optimizer(rows.parameters()), "model itself"),
        (lambda: Optimizer(rows, psrpc.optim.SGD()), "PyTorch's optimizers"),
        (lambda: Optimizer(rows, torch.optim.LBFGS([held.bias])), "LBFGS"),
        (lambda: Optimizer(nn.Linear(1, 1)), "no psrpc.torch module"),
        (lambda: Optimizer(held, torch.optim.SGD(held.parameters())), "step twice"),
        (lambda: Optimizer(rows).add_param_group({"params": [held.bias]}), "dense optimizer"),
        (lambda: Optimizer(rows).clip_grad_norm_(1, 0), "norm_type"),
        (lambda: Optimizer(rows).load_state_dict(torch.optim.SGD([held.bias]).state_dict()), "0 tables"),
    ]:
        with pytest.raises(psrpc.InvalidArgumentError, match=words):
            mistake()
