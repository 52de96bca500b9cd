"""One training loop, run on psrpc and on a twin in plain PyTorch. It works alone, and on every rank of a group."""

import contextlib
import copy
from typing import NamedTuple

import torch
from torch import distributed, nn
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel
from torch.optim import lr_scheduler
from torch.testing import assert_close

import psrpc
from psrpc.torch import Embedding, EmbeddingBag, Optimizer, Parameters

ROWS, DIM, STEPS, LR = 10, 4, 6, 0.1
ALL = torch.arange(ROWS)
KINDS = {"sgd": (psrpc.optim.SGD, torch.optim.SGD), "adagrad": (psrpc.optim.Adagrad, torch.optim.Adagrad)}
SCHEDULES = {
    "linear": lr_scheduler.LinearLR,
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 4),
    "lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: step / 3),
    "cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, LR, total_steps=20, cycle_momentum=False),
    "plateau": lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0),
    "sequence": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.ConstantLR(optimizer), lr_scheduler.ExponentialLR(optimizer, 0.5)], [2]
    ),
}


class Case(NamedTuple):
    kind: str = "adagrad"
    reduce: str = "sum"
    passes: int = 1
    no_sync: bool = False
    zero: str = "optimizer"  # Or "model", "in place", "late" or "never".
    clip: str = ""  # "method" or "utils".
    norm_type: float = 2
    schedule: str = ""
    amp: bool = False
    backend: str = ""
    parameters: bool = False
    ddp: bool = False
    bucket_view: bool = False
    skips: bool = False  # Some passes leave a table out.
    join: str = ""  # "both", "ddp", "active" or "optimizer".

    def __str__(self):
        return (
            ",".join(f"{k}={v}" for k, v in self._asdict().items() if v != self._field_defaults[k]) or "plain"
        )


class Model(nn.Module):
    """`users` and `friends` share their rows."""

    def __init__(self, users, friends, tags, head):
        super().__init__()
        self.users, self.friends, self.tags, self.head = users, friends, tags, head

    def forward(self, ids, uses_tags, spoil):
        rows = self.users(ids[:, 0]) * self.friends(ids[:, 1:3])
        if uses_tags:
            rows = rows + _Spoiled.apply(self.tags(ids[:, 3]), spoil[0])
        return _Spoiled.apply(self.head.bias, spoil[1]) + self.head(rows.tanh()).float()


class _Spoiled(torch.autograd.Function):
    """Multiplies a gradient, so that only one part of the model overflows."""

    @staticmethod
    def forward(ctx, given, factor):
        ctx.save_for_backward(factor)
        return given.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0], None


def stored(module):
    return torch.from_numpy(module.table.pull(ALL.numpy()))


def compare(ps, name, case):
    ours, theirs = KINDS[case.kind]
    options = {"optimizer": ours(lr=LR), "consistency": "sync", "reduce": case.reduce}
    torch.manual_seed(0)
    served = Model(
        Embedding(ps, f"{name}/users", DIM, **options),
        EmbeddingBag(ps, f"{name}/users", DIM),
        Embedding(ps, f"{name}/tags", DIM, **options),
        nn.Linear(DIM, 1),
    )
    for module in (served.users, served.tags):
        module.table.assign(ALL.numpy(), torch.randn(ROWS, DIM).numpy())
    users, tags = (nn.Embedding.from_pretrained(stored(m), freeze=False) for m in (served.users, served.tags))
    plain = Model(users, nn.EmbeddingBag(ROWS, DIM, mode="sum"), tags, copy.deepcopy(served.head))
    plain.friends.weight = users.weight
    start = stored(served.users)
    if case.parameters:
        Parameters(ps, f"{name}/dense", served, **options)

    def make_optimizer(model):
        return Optimizer(model, None if case.parameters else theirs(model.parameters(), lr=LR))

    # Without DistributedDataParallel, the optimizer alone does what it does for the twin.
    twin_case = case._replace(ddp=distributed.is_initialized(), join=case.join.replace("optimizer", "both"))
    wanted = train(plain, lambda model: theirs(model.parameters(), lr=LR), twin_case)
    got = train(served, make_optimizer, case)
    close = {"rtol": 1e-2, "atol": 1e-3} if case.amp else {"rtol": 1e-4, "atol": 1e-5}
    assert_close(got, wanted, **close)
    assert_close((stored(served.users), stored(served.tags)), (users.weight, tags.weight), **close)
    assert_close(served.head.state_dict(), plain.head.state_dict(), **close)
    assert (stored(served.users) - start).abs().max() > 5e-3


def train(module, make_optimizer, case):
    """Returns each step's norm and scale."""
    rank, size = (
        (distributed.get_rank(), distributed.get_world_size()) if distributed.is_initialized() else (0, 1)
    )
    model = wrapper = module
    if case.ddp:
        model = wrapper = DistributedDataParallel(
            module, gradient_as_bucket_view=case.bucket_view, find_unused_parameters=case.skips
        )
    if case.backend and isinstance(module.users, Embedding):
        model = torch.compile(model, backend=case.backend)
    optimizer = make_optimizer(model)
    schedule = SCHEDULES[case.schedule](optimizer) if case.schedule else None
    scaler = torch.amp.GradScaler("cpu", init_scale=2**8, growth_interval=2, enabled=case.amp)
    random, seen = torch.Generator().manual_seed(rank), []
    with joining(wrapper, optimizer, case):
        for step in range(STEPS - 3 * (rank == 0) if case.join else STEPS):
            for index in range(case.passes):
                ids = torch.randint(ROWS, (5, 4), generator=random)
                spoil = torch.ones(2)
                if case.amp and rank == size - 1 and step in (1, 4):
                    spoil[step // 4] = torch.inf
                is_local = case.ddp and case.no_sync and index < case.passes - 1
                with wrapper.no_sync() if is_local else contextlib.nullcontext():
                    with torch.autocast("cpu", torch.float16, enabled=case.amp):
                        uses_tags = not case.skips or (step + rank + index) % 2 == 0
                        loss = (model(ids, uses_tags, spoil) - 3).square().mean()
                    if case.zero == "late" and not index:
                        model.zero_grad()
                    scaler.scale(loss).backward()
            if case.clip:
                scaler.unscale_(optimizer)
                if case.clip == "method" and isinstance(optimizer, Optimizer):
                    size_found = optimizer.clip_grad_norm_(1.0, case.norm_type)
                else:
                    size_found = nn.utils.clip_grad_norm_(model.parameters(), 1.0, case.norm_type)
                seen.append(size_found.nan_to_num(-1, -1).item())
            scaler.step(optimizer)
            scaler.update()
            seen.append(scaler.get_scale())
            if schedule:
                schedule.step(*[1.0] * (case.schedule == "plateau"))
            if case.zero == "optimizer":
                optimizer.zero_grad()
            elif case.zero in ("model", "in place"):
                model.zero_grad(set_to_none=case.zero == "model")
    return seen


def joining(wrapper, optimizer, case):
    if not case.join:
        return contextlib.nullcontext()
    if case.join == "ddp":
        return wrapper.join()
    joinables = [wrapper] * case.ddp + [optimizer] * isinstance(optimizer, Optimizer)
    return Join(joinables, divide_by_initial_world_size=case.join != "active")
