import copy
import gc
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import psrpc
from psrpc.torch import Embedding, Parameters, prefetch, step

ADAM = psrpc.optim.Adam(lr=0.01)
IDS = torch.arange(6)
DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]


def towers():
    return nn.ModuleList(nn.Linear(20, 30, dtype=torch.float64) for _ in range(2))


def assert_same(first, second):
    assert_close(first.state_dict(), second.state_dict())


def each_rank(cluster, group, work, workers=2):
    def run(rank):
        with psrpc.connect(cluster.address, rank=rank, workers=workers, group=group, timeout_s=30) as ps:
            return work(ps)

    with ThreadPoolExecutor(workers) as pool:
        return list(pool.map(run, range(workers)))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("passes", [1, 3])
def test_training_equals_plain_pytorch_when_a_tower_is_skipped(ps, name, passes, device):
    model = towers()
    plain = copy.deepcopy(model).to(device)
    optimizer = torch.optim.Adam(plain.parameters(), lr=0.01)
    Parameters(ps, name, model, optimizer=ADAM)
    gc.collect(0)  # The module alone keeps it alive.
    model.to(device)
    for tower in (0, 1, 1, 0, 1):
        batches = torch.randn(passes, 4, 20, dtype=torch.float64, device=device)
        plain[tower](batches).sin().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        if passes == 1:
            model[tower](batches).sin().sum().backward()
        else:
            with step(ps):
                for batch in batches:
                    model[tower](batch).sin().sum().backward()
        assert_same(model, plain)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_gradients_may_be_clipped_in_a_step_and_are_dropped_if_it_fails(ps, name):
    model = nn.Linear(1, 1, bias=False)
    start = model.weight.item()
    Parameters(ps, name, model, optimizer=psrpc.optim.SGD(lr=1))
    with pytest.raises(KeyError), step(ps):
        model(torch.tensor([-500.0])).backward()
        raise KeyError
    with step(ps):
        model(torch.tensor([100.0])).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 2)
    assert model.weight.item() == pytest.approx(start - 2)


def test_a_frozen_parameter_trains_once_it_thaws(ps, name):
    model = nn.Linear(1, 1).requires_grad_(False)
    start = model.weight.item(), model.bias.item()
    Parameters(ps, name, model, optimizer=psrpc.optim.SGD(lr=1))
    model.bias.requires_grad_()
    model(torch.ones(1)).backward()
    assert (model.weight.item(), model.bias.item()) == pytest.approx((start[0], start[1] - 1))


def test_a_later_module_takes_the_stored_values_and_may_replace_them(ps, name):
    first, second, wanted = towers(), towers(), towers()
    held = Parameters(ps, name, first, optimizer=ADAM), Parameters(ps, name, second)
    assert_same(second, first)
    second.load_state_dict(wanted.state_dict())
    held[1].assign()
    held[0].pull()
    assert_same(first, wanted)
    held[0].close()
    first[0].bias.sum().backward()
    assert first[0].bias.grad is not None
    assert_same(first, wanted)


def test_clients_that_start_together_lose_no_push(cluster, name):
    def work(_):
        with psrpc.connect(cluster.address) as ps:
            weight = nn.Parameter(torch.full((1,), 100.0))
            Parameters(ps, name, {"weight": weight})
            weight.sum().backward()
            return weight.item()

    with ThreadPoolExecutor(4) as pool:
        assert max(pool.map(work, range(4))) == 104


def test_sync_workers_that_skip_different_towers_equal_one_process(cluster, name):
    used = [(0, 1), (0, 0), (1, 0), (1, 1), (0, None)]  # Each round's tower, by rank.
    models = [towers(), towers()]
    plain = copy.deepcopy(models[0])
    options = {"optimizer": psrpc.optim.Adagrad(lr=0.1), "consistency": "sync", "reduce": "mean"}

    def work(ps):
        model = models[ps.rank]
        Parameters(ps, name, model, **options)
        init = psrpc.init.Constant(0.5)
        tables = [Embedding(ps, f"{name}-{i}", 20, dtype="float64", init=init, **options) for i in range(2)]
        for choices in used:
            with step(ps):
                if (tower := choices[ps.rank]) is not None:
                    model[tower](tables[tower](IDS[ps.rank :])).sin().sum().backward()
                prefetch(dict.fromkeys(tables, IDS[ps.rank :]))
        return [table(IDS) for table in tables]

    results = each_rank(cluster, name, work)
    weights = [torch.full((6, 20), 0.5, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    optimizer = torch.optim.Adagrad([*plain.parameters(), *weights], lr=0.1)
    for choices in used:
        for rank, tower in enumerate(choices):
            if tower is not None:
                (plain[tower](weights[tower][rank:]).sin().sum() / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
    for model, rows in zip(models, results, strict=True):
        assert_same(model, plain)
        assert_close(rows, weights)


@pytest.mark.parametrize("consistency", ["async", "bounded", "sync"])
def test_every_push_counts_once_in_each_mode(cluster, name, consistency):
    def work(ps):
        weight = nn.Parameter(torch.full((300,), 100.0 * (ps.rank + 1)))
        held = Parameters(ps, name, {"weight": weight}, consistency=consistency)
        for _ in range(5 + ps.rank):
            with step(ps):
                weight.sum().backward()
        ps.barrier()
        held.pull()
        return weight.unique().tolist()

    assert each_rank(cluster, name, work) == [[111], [111]]


def test_a_sync_worker_whose_gradient_is_refused_keeps_in_step(cluster, name):
    def work(ps):
        weight = nn.Parameter(torch.zeros(1))
        Parameters(ps, name, {"weight": weight}, optimizer=psrpc.optim.SGD(lr=1), consistency="sync")
        with pytest.raises(psrpc.InvalidArgumentError) if ps.rank else nullcontext(), step(ps):
            (weight * (torch.nan if ps.rank else 1)).backward()
        return weight.item()

    assert each_rank(cluster, name, work) == [-1, -1]


def test_a_missing_rank_0_is_named(cluster, name):
    with psrpc.connect(cluster.address, rank=1, workers=2, group=name) as ps:
        ps.table(name, psrpc.torch.parameters.ROW)
        ps._driver.timeout_s = 0.1
        with pytest.raises(psrpc.DeadlineError, match="rank 0"):
            Parameters(ps, name, nn.Linear(1, 1))


def test_mistakes_are_explained(ps, name):
    model = nn.Linear(2, 3)
    Parameters(ps, name, model)
    for module, words in [
        (nn.Linear(3, 2), "other names or shapes"),
        (model, "close that Parameters"),
        (model.parameters(), "dict of its parameters"),
        (nn.LazyLinear(2), "one batch first"),
        (Embedding(ps, name + "-rows", 2), "no dense parameters"),
    ]:
        with pytest.raises(psrpc.InvalidArgumentError, match=words):
            Parameters(ps, name, module)
