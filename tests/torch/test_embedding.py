import copy
import io

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import psrpc
from psrpc.torch import Embedding, EmbeddingBag, lookup, prefetch, step

ROWS, DIM = 12, 3
ALL = torch.arange(ROWS)
# Adagrad is not linear, so two pushes in place of one would show.
OPTIONS = {"optimizer": psrpc.optim.Adagrad(lr=0.1), "init": psrpc.init.Normal(std=1)}
DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]


def stored(module):
    return torch.from_numpy(module.table.pull(ALL.numpy()))


def twin(module, kind=nn.Embedding, **options):
    plain = kind.from_pretrained(stored(module), freeze=False, **options)
    return plain, torch.optim.Adagrad(plain.parameters(), lr=0.1)


def descend(optimizer):
    optimizer.step()
    optimizer.zero_grad()


def some_ids(*shape):
    return torch.randint(ROWS, shape)


@pytest.fixture
def served(ps, name):
    return Embedding(ps, name, DIM, **OPTIONS)


@pytest.fixture
def other(ps, name):
    return Embedding(ps, name + "-other", DIM, **OPTIONS)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (psrpc.optim.SGD(0.1), torch.optim.SGD),
        (psrpc.optim.Adagrad(0.1), torch.optim.Adagrad),
        (psrpc.optim.RMSProp(0.1), torch.optim.RMSprop),
        (psrpc.optim.Adam(0.1), torch.optim.Adam),
    ],
)
def test_a_module_used_twice_trains_like_a_plain_one(ps, name, calls, ours, theirs, device):
    served = Embedding(ps, name, DIM, dtype=torch.float64, optimizer=ours, init=OPTIONS["init"]).to(device)
    plain = twin(served)[0].to(device)
    optimizer = theirs(plain.parameters(), lr=0.1)
    for _ in range(4):
        ids = some_ids(5, ROWS).to(device)
        for module in (served, plain):
            (module(ids) * module(ALL.to(device))).sin().sum().backward()
        descend(optimizer)
    assert_close(stored(served), plain.weight.cpu())
    assert calls.count(("push", 1)) == 4


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("padding_idx", [None, 0])
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_train_like_plain_ones(ps, name, mode, padding_idx, device):
    served = EmbeddingBag(ps, name, DIM, mode=mode, padding_idx=padding_idx, **OPTIONS).to(device)
    plain, optimizer = twin(served, nn.EmbeddingBag, mode=mode, padding_idx=padding_idx)
    for inputs in [(some_ids(6, 4),), (some_ids(20), torch.tensor([0, 3, 3, 9])), (ALL[:1], ALL[:1])]:
        outputs = served(*(each.to(device) for each in inputs)).cpu(), plain(*inputs)
        assert_close(*outputs)
        sum(outputs[i].sin().sum() for i in (0, 1)).backward()
        descend(optimizer)
    assert_close(stored(served), plain.weight)


def test_bags_take_weights_that_learn_and_a_last_offset(ps, name):
    served = EmbeddingBag(ps, name, DIM, include_last_offset=True, **OPTIONS)
    plain, optimizer = twin(served, nn.EmbeddingBag, mode="sum", include_last_offset=True)
    ids, offsets, weights = some_ids(9).int(), torch.tensor([0, 4, 9]).int(), torch.rand(9).repeat(2, 1)
    weights.requires_grad_()
    (served(ids, offsets, weights[0]).sin().sum() + plain(ids, offsets, weights[1]).sin().sum()).backward()
    descend(optimizer)
    assert_close(weights.grad[0], weights.grad[1])
    assert_close(stored(served), plain.weight)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_ids_past_the_last_offset_are_left_out(ps, name, mode):
    served = EmbeddingBag(ps, name, DIM, mode=mode, include_last_offset=True, **OPTIONS)
    bags = served(ALL[:4], ALL[:3])
    assert_close(bags, stored(served)[:2])
    bags.sum().backward()
    assert served.table.size() == 2


def test_padding_reads_as_zeros_and_is_never_stored(ps, name):
    served = Embedding(ps, name, DIM, padding_idx=-1, **OPTIONS)
    rows = served(torch.tensor([[4, -1], [-1, 4]]))
    assert_close(rows, torch.eye(2)[:, :, None] * stored(served)[4])
    rows.sum().backward()
    assert served.table.size() == 1


@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (2, 3, 4)])
def test_ids_may_have_any_shape(served, shape):
    ids, plain = some_ids(*shape), twin(served)[0]
    rows = served(ids)
    assert_close(rows, plain(ids))
    rows.relu_().sum().backward()
    assert served.table.size() == len(ids.unique())


def test_an_empty_batch_of_bags_gives_zeros(ps, name):
    bags = EmbeddingBag(ps, name, DIM, **OPTIONS)(ALL[:0], torch.tensor([0, 0]))
    assert bags.tolist() == [[0] * DIM] * 2
    bags.sum().backward()


def test_ids_are_read_as_64_bits_and_may_be_reused_at_once(ps, name):
    served = Embedding(ps, name, 1)
    ids, gradient = torch.tensor([-1, 2**62]), torch.ones(2, 1)
    with step(ps):
        rows = served(ids)
        ids.zero_()
        rows.backward(gradient)
        gradient.zero_()
    assert served.table.pull([2**64 - 1, 2**62, 0])[:, 0].tolist() == [1, 1, 0]
    assert served(torch.tensor([2**64 - 1], dtype=torch.uint64)).item() == 1


def test_two_modules_on_one_table_make_one_push(ps, name, served):
    bag = EmbeddingBag(ps, name, DIM)
    plain, optimizer = twin(served)
    ids = some_ids(4, 5)
    found = lookup({served: ALL, bag: ids})
    (found[served].square().sum() + found[bag].sin().sum()).backward()
    (plain(ALL).square().sum() + plain(ids).sum(1).sin().sum()).backward()
    descend(optimizer)
    assert_close(stored(served), plain.weight)


def test_a_step_accumulates_and_scales(ps, served, calls):
    plain, optimizer = twin(served)
    for scale in (0.25, 3):
        with step(ps, grad_scale=scale):
            for ids in some_ids(3, 8):
                served(ids).sin().sum().backward()
                (scale * plain(ids).sin().sum()).backward()
        descend(optimizer)
    assert_close(stored(served), plain.weight)
    assert calls.count(("push", 1)) == 2


def test_many_tables_take_one_round_trip_each_way(served, other, calls):
    expected = stored(served)[:2], stored(other)
    found = lookup({served: ALL[:2], other: ALL})
    assert_close((found[served], found[other]), expected)
    (found[served].sum() + found[other].sum()).backward()
    assert calls == [("pull", 2), ("push", 2)]


def test_an_unused_result_pushes_nothing(served, other):
    lookup({served: ALL, other: ALL})[served].sum().backward()
    assert (served.table.size(), other.table.size()) == (ROWS, 0)


def test_nothing_is_pushed_without_a_backward_pass_to_the_rows(ps, served):
    with step(ps):
        with torch.no_grad():
            assert not served(ALL).requires_grad
        with torch.inference_mode():
            served(ALL)
        rows = served(ALL)
        torch.autograd.grad(rows.square().sum(), rows)
    assert served.table.size() == 0


def test_only_a_pass_that_accumulates_trains_the_rows(ps, name, other):
    model = nn.Sequential(Embedding(ps, name, 1), nn.Linear(1, 1))
    torch.autograd.grad(model(ALL).square().sum(), list(model.parameters()), create_graph=True)
    model(ALL).sum().backward(inputs=[model[1].weight])
    assert model[0].table.size() == 0
    sum(lookup({model[0]: ALL, other: ALL}).values()).sum().backward(inputs=[other.anchor])
    assert (model[0].table.size(), other.table.size()) == (0, ROWS)


def test_freezing_a_parent_freezes_the_rows(served, other):
    nn.Sequential(other).requires_grad_(False)
    found = lookup({served: ALL, other: ALL})
    (found[served] * found[other]).sum().backward()
    assert (served.table.size(), other.table.size()) == (ROWS, 0)


def test_a_failed_step_or_pass_leaves_nothing_behind(ps, name):
    served = Embedding(ps, name, 1)
    with pytest.raises(KeyError), step(ps):
        served(ALL).sum().backward()
        raise KeyError
    early = torch.ones(1, requires_grad=True) * 2  # Made first, so its gradient comes after that of the rows.
    early.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        (served(ALL) * early).sum().backward()
    served(ALL[:1]).sum().backward()
    assert stored(served)[:, 0].tolist() == [1] + [0] * (ROWS - 1)


def test_nan_is_refused_from_backward_and_training_goes_on(served, other):
    with pytest.raises(psrpc.InvalidArgumentError, match="NaN"):
        (served(ALL).sum() + other(ALL).sum() * np.nan).backward()
    assert served.table.size() == 0
    served(ALL).sum().backward()
    assert served.table.size() == ROWS


def test_a_step_that_does_not_wait_leaves_its_failure_to_the_next(ps, name, served):
    rows = served(ALL)
    ps.drop_table(name)
    with step(ps, wait=False):
        rows.sum().backward()
    with pytest.raises(psrpc.Error, match="dropped"), step(ps):
        pass


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_in_a_step(ps, served, reentrant):
    plain, optimizer = twin(served)
    with step(ps):
        for module in (served, plain):
            hidden = torch.ones(DIM, requires_grad=True)
            for _ in range(2):
                hidden = checkpoint(lambda x, m=module: (x * m(ALL)).sin(), hidden, use_reentrant=reentrant)
            hidden.sum().backward()
    descend(optimizer)
    assert_close(stored(served), plain.weight)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_rows_follow_the_dtype_of_the_module(ps, name, dtype):
    served = Embedding(ps, name, 1).to(dtype)
    served(ALL).sum().backward()
    assert_close(served(ALL), torch.ones(ROWS, 1, dtype=dtype))


def test_rows_follow_the_device_of_the_module(served):
    assert nn.Sequential(served).to("meta")(ALL).is_meta


def test_a_forking_data_loader_works(served):
    plain, optimizer = twin(served)
    for ids in DataLoader(some_ids(40), batch_size=10, num_workers=2, multiprocessing_context="fork"):
        (served(ids).sin().sum() + plain(ids).sin().sum()).backward()
        descend(optimizer)
    assert_close(stored(served), plain.weight)


def test_a_lookup_in_a_forked_loader_says_why_it_cannot_work(served):
    loader = DataLoader(
        [ALL], num_workers=1, multiprocessing_context="fork", collate_fn=lambda b: served(b[0])
    )
    with pytest.raises(Exception, match="forked"):
        list(loader)


@pytest.mark.parametrize("in_step", [False, True])
def test_prefetching_changes_no_result(ps, served, calls, in_step):
    plain, optimizer = twin(served)
    batches = some_ids(5, 8)
    for index in range(4):
        if not in_step:
            prefetch({served: batches[index + 1]})
        with step(ps):
            if in_step:
                prefetch({served: batches[index + 1]})
            (served(batches[index]).sin().sum() + plain(batches[index]).sin().sum()).backward()
        descend(optimizer)
    assert_close(stored(served), plain.weight)
    if in_step:
        assert calls == [("pull", 1)] + [("push", 1), ("pull", 1)] * 4
    calls.clear()
    assert_close(served(batches[4]), plain(batches[4]))
    assert not calls


def test_a_prefetch_joins_the_lookups_of_its_own_step(ps, served, other, calls):
    with step(ps):
        prefetch({served: ALL, other: ALL})
        assert_close((served(ALL), other(ALL)), (stored(served), stored(other)))
    assert calls == [("pull", 2)]


@pytest.mark.parametrize(("pushes", "seen"), [(1, 0), (2, 2)])
def test_stale_rows_miss_at_most_one_push(ps, name, pushes, seen):
    served = Embedding(ps, name, 1)
    prefetch({served: ALL[:1]}, stale=True)
    for _ in range(pushes):
        served(ALL).sum().backward()
    assert [served(ALL[:1]).item() for _ in range(2)] == [seen, pushes]


def test_mistakes_are_explained(ps, name, served):
    def nested():
        with step(ps), step(ps):
            pass

    for mistake, words in [
        (lambda: served(torch.ones(2)), "int64, not torch.float32"),
        (lambda: served([1]), "not list"),
        (lambda: lookup({"users": ALL}), "keys are psrpc.torch embeddings"),
        (lambda: Embedding("localhost:1", name, DIM), "psrpc.connect"),
        (lambda: Embedding(ps, name, DIM + 1), "dim"),
        (lambda: Embedding(ps, name, DIM, padding_idx=0.5), "padding_idx"),
        (lambda: Embedding(ps, name + "-int", DIM, dtype=torch.int32), "float32 or float64"),
        (lambda: EmbeddingBag(ps, name, DIM, mode="median"), "mode"),
        (lambda: step(ps, grad_scale=np.inf).__enter__(), "grad_scale"),
        (nested, "in a step already"),
        (lambda: copy.deepcopy(served), "on the servers"),
        (lambda: torch.save(served, io.BytesIO()), "state_dict"),
    ]:
        with pytest.raises(psrpc.InvalidArgumentError, match=words):
            mistake()
