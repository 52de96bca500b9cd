import io

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import psrpc
from psrpc.torch import Embedding, EmbeddingBag, Optimizer, Parameters, lookup, prefetch, to_local

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit.trace")
OPTIONS = {"optimizer": psrpc.optim.SGD(lr=0.1), "init": psrpc.init.Normal()}
IDS = torch.tensor([[-(2**63), -1, 0], [5, 2**63 - 1, 7], [7, 7, 9]])


class Model(nn.Module):
    def __init__(self, ps, name):
        super().__init__()
        self.ps = ps
        self.users = Embedding(ps, name, 4, padding_idx=2**64 - 1, **OPTIONS)
        self.friends = EmbeddingBag(ps, name, 4, mode="mean", padding_idx=5)
        self.tags = EmbeddingBag(ps, name + "-tags", 4, **OPTIONS)
        self.head = nn.Linear(4, 1)
        self.dense = Parameters(ps, name + "-dense", self.head, optimizer=psrpc.optim.SGD())

    def forward(self, ids):
        found = lookup({self.users: ids, self.friends: ids})
        return self.head(found[self.users].sum(1) * found[self.friends] + self.tags(ids))


def trained(module, *inputs):
    optimizer = Optimizer(module)
    module(*inputs).sum().backward()
    optimizer.step()
    return module


def test_the_copy_is_exported_traced_and_pickled(ps, name):
    model = trained(Model(ps, name), IDS)
    local = to_local(torch.compile(model, backend="eager"))
    wanted = model(IDS.flip(1)[1:])
    ps.close()
    assert type(local) is Model and local.users.weight is local.friends.weight
    assert local.head.weight is not model.head.weight
    prefetch({local.users: IDS})
    program = torch.export.export(local, (IDS,), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    torch.save(local, file := io.BytesIO())
    unpickled = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for copy in (local, program.module(), torch.jit.trace(local, IDS), unpickled):
        assert_close(copy(IDS.flip(1)[1:]), wanted)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("include_last_offset", [False, True])
def test_bags_with_offsets_give_the_same(ps, name, mode, include_last_offset):
    served = EmbeddingBag(ps, name, 3, mode=mode, include_last_offset=include_last_offset, **OPTIONS)
    ids, offsets = torch.arange(6, dtype=torch.int32), torch.tensor([0, 2, 2, 5], dtype=torch.int32)
    inputs = ids, offsets, torch.rand(6) if mode == "sum" else None
    assert_close(to_local(trained(served, *inputs))(*inputs), served(*inputs))


def test_ids_that_are_not_stored_read_as_zeros(ps, name):
    served = Embedding(ps, name, 1, init=psrpc.init.Constant(9)).double().eval().requires_grad_(False)
    assert to_local(served)(torch.tensor([3])).tolist() == [[0]]
    served.table.assign([3, 5], [1, 2])
    local = to_local(served)
    assert_close(local(torch.arange(2, 7))[:, 0], torch.tensor([0, 1, 0, 2, 0], dtype=torch.float64))
    assert not (local.training or local.weight.requires_grad)


def test_a_served_module_refuses_to_be_traced_or_exported(ps, name):
    served = Embedding(ps, name, 1)
    with pytest.raises(psrpc.InvalidArgumentError, match="to_local"):
        torch.jit.trace(served, IDS)
    with pytest.raises(psrpc.InvalidArgumentError, match="to_local"):
        torch.export.export(served, (IDS,), strict=False)


def test_a_forward_that_would_be_lost_is_refused(ps, name):
    class Doubled(Embedding):
        def forward(self, ids):
            return 2 * super().forward(ids)

    with pytest.raises(psrpc.InvalidArgumentError, match="Doubled overrides"):
        to_local(Doubled(ps, name, 1))
