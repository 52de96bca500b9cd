"""Run by test_ranks.py. Each of its ranks writes a line of JSON for each case: its name, and what went wrong."""

import datetime
import itertools
import json
import sys
import traceback
import warnings

import pytest
import torch
from torch import distributed, nn
from torch.distributed.algorithms.join import Join

import psrpc
from psrpc.torch import Embedding, Optimizer, Parameters
from tests.torch.twins import Case, compare

DDP = Case(ddp=True)
EVERYTHING = DDP._replace(passes=2, no_sync=True, clip="method", schedule="linear", amp=True, join="both")
CASES = [
    DDP._replace(kind="sgd"),
    DDP._replace(kind="sgd", reduce="mean", clip="method"),
    DDP._replace(clip="utils", zero="in place", bucket_view=True),
    DDP._replace(clip="method", norm_type=torch.inf, passes=2, no_sync=True),
    DDP._replace(kind="sgd", passes=2, no_sync=True, skips=True, bucket_view=True, zero="late", clip="utils"),
    DDP._replace(kind="sgd", skips=True, zero="late"),
    DDP._replace(amp=True),
    DDP._replace(kind="sgd", passes=2, no_sync=True, join="ddp", schedule="cosine"),
    DDP._replace(kind="sgd", join="active"),
    EVERYTHING,
    EVERYTHING._replace(kind="sgd", parameters=True, reduce="mean"),
    EVERYTHING._replace(kind="sgd", parameters=True, ddp=False, join="optimizer"),
]


def matrix():
    choices = {
        "kind": ["sgd", "adagrad"],
        "passes": [1, 2],
        "clip": ["", "method", "utils"],
        "schedule": ["", "linear"],
        "amp": [False, True],
        "parameters": [False, True],
        "join": ["", "both"],
    }
    cases = [
        DDP._replace(no_sync=True, **dict(zip(choices, chosen, strict=True)))
        for chosen in itertools.product(*choices.values())
    ]
    return [*cases, DDP._replace(backend="inductor"), EVERYTHING._replace(backend="inductor")]


def async_rows_move_by_the_mean(ps, name):
    rows = Embedding(ps, name, 1, optimizer=psrpc.optim.SGD(lr=1))
    optimizer = Optimizer(rows)
    (rows(torch.tensor([1])).sum() * (1 + 2 * ps.rank)).backward()
    optimizer.step()
    ps.barrier()
    assert rows.table.pull([1]).item() == -2
    assert psrpc.torch.to_local(nn.parallel.DistributedDataParallel(rows)).weight[0].item() == -2


def an_overflow_without_a_scaler_skips_the_step_everywhere(ps, name):
    model = nn.Sequential(Embedding(ps, name, 1, optimizer=psrpc.optim.SGD(lr=1), consistency="sync"))
    optimizer = Optimizer(model)
    for factor in (torch.nan if ps.rank else 5, 1):
        (model(torch.tensor([1])).sum() * factor).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert model[0].table.pull([1]).item() == -1


def ranks_that_disagree_are_told(ps, name):
    model = nn.Sequential(Embedding(ps, name, 1, optimizer=psrpc.optim.SGD()), nn.Linear(1, 1))
    Parameters(ps, name + "/dense", model, optimizer=psrpc.optim.SGD())
    optimizer = Optimizer(model)
    model(torch.tensor([1])).backward()
    with pytest.raises(psrpc.InvalidArgumentError, match="clip, step"):
        optimizer.step() if ps.rank else optimizer.clip_grad_norm_(1)
    with pytest.raises(psrpc.InvalidArgumentError, match=r"optimizer\.clip_grad_norm_"):
        nn.utils.clip_grad_norm_(model.parameters(), 1)


def a_rank_that_uses_no_table_still_clears_and_clips(ps, name):
    class Model(nn.Sequential):
        def forward(self, uses_rows):
            return self[1].bias.sum() + (self[0](torch.tensor([1])).sum() if uses_rows else 0)

    rows = Embedding(ps, name, 1, optimizer=psrpc.optim.SGD(lr=1), consistency="sync")
    model = nn.parallel.DistributedDataParallel(Model(rows, nn.Linear(1, 1)), find_unused_parameters=True)
    optimizer = Optimizer(model)
    (100 * model(True)).backward()
    model.zero_grad()
    model(ps.rank == 0).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 10)
    optimizer.step()
    assert rows.table.pull([1]).item() == -0.5


def a_join_must_cover_the_optimizer(ps, name):
    rows = Embedding(ps, name, 1, optimizer=psrpc.optim.SGD(lr=1), consistency="sync")
    optimizer, model = (
        Optimizer(rows),
        nn.parallel.DistributedDataParallel(nn.Sequential(rows, nn.Linear(1, 1))),
    )
    with pytest.raises(psrpc.InvalidArgumentError, match="leaves out"), model.join():
        model(torch.tensor([1]))
    with Join([model, optimizer]):
        for _ in range(1 + ps.rank):
            model(torch.tensor([1])).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert rows.table.pull([1]).item() == pytest.approx(-1.5 * model.module[1].weight.item())


def a_join_that_throws_need_not_cover_it(ps, name):
    rows = Embedding(ps, name, 1, optimizer=psrpc.optim.SGD(lr=1), consistency="sync")
    optimizer = Optimizer(rows)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(rows, nn.Linear(1, 1)))
    with pytest.raises(RuntimeError, match="exhausted"), model.join(throw_on_early_termination=True):
        for _ in range(1 + ps.rank):
            model(torch.tensor([1])).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert rows.table.pull([1]).item() == pytest.approx(-model.module[1].weight.item())


CHECKS = [
    a_join_must_cover_the_optimizer,
    a_join_that_throws_need_not_cover_it,
    a_rank_that_uses_no_table_still_clears_and_clips,
    async_rows_move_by_the_mean,
    an_overflow_without_a_scaler_skips_the_step_everywhere,
    ranks_that_disagree_are_told,
]


def checks(is_full):
    found = {
        str(case): lambda ps, name, case=case: compare(ps, name, case)
        for case in (matrix() if is_full else CASES)
    }
    return found if is_full else found | {check.__name__: check for check in CHECKS}


def run_rank(rank, size, name, folder, extent):
    with (
        psrpc.connect(rank=rank, workers=size, group=name) as ps,
        open(f"{folder}/{rank}.out", "w", 1) as out,
    ):
        distributed.init_process_group(
            "gloo", f"file://{folder}/store", datetime.timedelta(seconds=120), size, rank
        )
        for index, (label, check) in enumerate(checks(extent == "full").items()):
            try:
                check(ps, f"{name}/{index}")
                print(json.dumps([label, ""]), file=out)
            except AssertionError:  # After any other error, the ranks are out of step.
                print(json.dumps([label, traceback.format_exc()]), file=out)
        distributed.destroy_process_group()


def main(size, *arguments):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.optim.SGD([torch.empty(0)])  # It imports much, which the ranks then inherit.
    torch.multiprocessing.start_processes(run_rank, (int(size), *arguments), int(size), start_method="fork")


if __name__ == "__main__":
    main(*sys.argv[1:])
