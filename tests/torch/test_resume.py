import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
from torch import nn

import psrpc
from psrpc.torch import Embedding, Optimizer, Parameters, load, prefetch, save
from tests.torch.crashing import WITHOUT_DDP

ROOT = Path(__file__).parents[2]
(EXAMPLE,) = re.findall(
    r"^# ddp\.py\n.*?(?=^```)", (ROOT / "docs/pytorch.md").read_text(), re.DOTALL | re.MULTILINE
)
ENV = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
CRASHING = ["-m", "tests.torch.crashing", "program.py"]
ONE = torch.tensor([1])
SGD = psrpc.optim.SGD(lr=1)
# Each crash has a rank, a point, and which of that process's visits to the point it is.
EVERY_POINT = [
    [0, "in a save", 1],
    [1, "in a push", 4],
    [0, "before a push", 7],
    [1, "before a save", 1],
    [0, "in a load", 2],
    [0, "in a push", 13],
    [0, "in a save", 1],
    [1, "before a push", 2],
]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with psrpc.LocalCluster(servers=2, checkpoint_dir=tmp_path_factory.mktemp("checkpoints")) as own:
        yield own


def results(output):
    """For each rank that finished: its number, the step that it resumed from, and its digest."""
    return [tuple(json.loads(found)) for found in re.findall(r"result (\[.*?\])", output)]


def each_rank(cluster, group, work, ranks=(0, 1), **options):
    def run(rank):
        with psrpc.connect(cluster.address, rank=rank, workers=2, group=group, **options) as ps:
            return work(ps)

    with ThreadPoolExecutor() as pool:
        return list(pool.map(run, ranks))


def test_a_stored_checkpoint_still_loads(ps, name):
    folder = Path(save(ps, name, {})).parent
    shutil.copytree(ROOT / "tests/fixtures/checkpoint-2-torch", folder / "stored")
    rows = Embedding(ps, "stored-rows", 2, optimizer=SGD)
    state = load(ps, "stored")
    assert (state["step"], state["bias"].tolist(), rows(ONE).tolist()) == (7, [0.5], [[-1, -1]])


def test_a_rate_that_a_restore_refuses_is_sent_again_by_the_next_step(ps, name):
    optimizer = Optimizer(rows := Embedding(ps, name, 1, optimizer=SGD))
    optimizer.param_groups[0]["lr"] = 10
    (refused := Future()).set_exception(psrpc.UnavailableError("it is being restored"))
    rows(ONE).backward()
    with mock.patch.object(rows._updater, "_set_rates", return_value=[refused]):
        optimizer.step()
    optimizer.zero_grad()
    rows(ONE).backward()
    optimizer.step()
    assert rows(ONE).item() == -11


def test_a_load_undoes_training_in_this_client_s_tables_alone(ps, name):
    model = nn.Sequential(rows := Embedding(ps, name, 1, optimizer=SGD), nn.Linear(1, 1))
    Parameters(ps, name + "-dense", model, optimizer=SGD)
    optimizer, other = Optimizer(model), ps.table(name + "-other")

    def train(rate):
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        model(ONE).backward()
        optimizer.step()
        other.push([0], [1])
        return model(ONE).item()

    dropped = Embedding(ps, name + "-dropped", 1)
    ps.drop_table(dropped.table.name)
    assert load(ps, name) is None
    train(2)
    path = save(ps, name, {"step": 1, "tensor": torch.ones(2)})
    wanted = train(3)
    prefetch({rows: ONE}, stale=True)
    assert load(ps, name)["tensor"].tolist() == [1, 1]
    assert train(3) == wanted
    assert other.pull([0]).item() == 3
    assert set(psrpc.read_checkpoint(path)) == {name, name + "-dense"}


def test_a_load_reads_the_states_once(ps, name, monkeypatch):
    Embedding(ps, name, 1, optimizer=SGD)
    path, restore = Path(save(ps, name, {"step": 1})), ps._connection.restore

    async def restore_and_spoil(*arguments, **options):
        files = await restore(*arguments, **options)
        for file in path.glob("*/file-*"):  # Another read would fail their checksums.
            file.write_bytes(bytes(file.stat().st_size))
        return files

    monkeypatch.setattr(ps._connection, "restore", restore_and_spoil)
    assert load(ps, name) == {"step": 1}
    with pytest.raises(psrpc.DataLostError, match="checksum"):
        load(ps, name)


def test_a_save_finds_its_tables_under_the_client_s_lease(ps, name):
    _rows, lease = Embedding(ps, name, 1, optimizer=SGD), ps._connection._lease
    with mock.patch.object(lease, "ask_for_tables", wraps=lease.ask_for_tables) as ask:
        assert set(psrpc.read_checkpoint(save(ps, name, {}))) == {name}
    assert ("FindTables", [name]) in [
        (call.args[0], list(getattr(call.args[1], "names", ()))) for call in ask.call_args_list
    ]


def test_ranks_with_no_process_group_get_their_own_states(cluster, name):
    def work(ps):
        rows = Embedding(ps, name, 1, optimizer=SGD, consistency="sync")
        missing = load(ps, name)
        for _ in range(1 + ps.rank):
            rows(ONE).backward()
        save(ps, name, {"own": torch.full((5000,), ps.rank)})
        rows(ONE).backward()
        return missing, load(ps, name)["own"].sum().item(), rows(ONE).item()

    assert each_rank(cluster, name, work) == [(None, 0, -3), (None, 5000, -3)]
    with psrpc.connect(cluster.address) as ps:
        assert not [table for table in ps._driver.session.view.tables if "psrpc.torch" in table.spec.name]
        ps.table(name).assign([1], [7])
        with pytest.raises(psrpc.InvalidArgumentError, match="2 ranks, and there are 1"):
            load(ps, name)
        assert ps.table(name).pull([1]).item() == 7


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda ps, name: save(ps, name, {"bad": np.ones(1) if ps.rank else 1}), "weights_only"),
        (lambda ps, name: save(ps, name, {}) if ps.rank else load(ps, name), "same call"),
        (lambda ps, name: save(ps, "latest", {}), "another name"),
        (lambda ps, name: save(ps, "no name", {}), "name"),
    ],
)
def test_one_rank_s_mistake_is_raised_on_all(cluster, name, call, words):
    def work(ps):
        with pytest.raises(psrpc.InvalidArgumentError, match=words):
            call(ps, name)

    each_rank(cluster, name, work)


def test_nothing_is_saved_without_a_rank_that_has_left(cluster, name):
    with psrpc.connect(cluster.address, rank=0, workers=2, group=name) as ps:
        each_rank(cluster, name, lambda _: None, [1])
        ps._driver.timeout_s = 0.1
        with pytest.raises(psrpc.DeadlineError, match="rank 1"):
            save(ps, name, {})
    with psrpc.connect(cluster.address) as ps:
        assert load(ps, name) is None


def test_a_plain_checkpoint_is_refused(ps, name):
    ps.table(name)
    ps.checkpoint(name)
    with pytest.raises(psrpc.InvalidArgumentError, match=r"use ps\.restore"):
        load(ps, name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "plan"),
    [
        pytest.param(EXAMPLE, [[1, "in a push", 4], [0, "in a push", 13]], id="docs"),
        pytest.param(EXAMPLE, EVERY_POINT, id="docs, every point"),
        pytest.param(WITHOUT_DDP, EVERY_POINT, id="no process group"),
    ],
)
def test_killed_workers_end_with_the_same_bits(tmp_path, program, plan):
    (tmp_path / "program.py").write_text(program)
    with psrpc.LocalCluster(servers=2, checkpoint_dir=tmp_path / "checkpoints") as own:
        command = [sys.executable, *CRASHING, json.dumps(plan), "--supervise"]
        env = ENV | {"PSRPC_SCHEDULER": own.address}
        ran = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    found = results(ran.stdout)
    assert len(list(tmp_path.glob("crashed-*"))) == len(plan)
    assert [bool(resumed) for _, resumed, _ in found] == [False, False, True, True]
    assert len({digest for *_, digest in found}) == 1


def launched(folder, plan, *flags, through=()):
    """The output of one launch, all of whose processes are killed if a rank asks for that."""
    folder.mkdir(exist_ok=True)
    (folder / "program.py").write_text(EXAMPLE)
    launch = [sys.executable, "-m", "psrpc", "launch", "--checkpoint-dir=checkpoints", *flags, "--"]
    command, output = [*launch, sys.executable, *through, *CRASHING, json.dumps(plan)], ""
    with psutil.Popen(
        command, cwd=folder, env=ENV, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as job:
        try:
            while (line := job.stdout.readline()) and "kill everything" not in line:
                output += line
        finally:
            for process in (job, *job.children(recursive=True)):
                with contextlib.suppress(psutil.Error):
                    process.kill()
    return output


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    found = results(output := launched(tmp_path_factory.mktemp("unbroken"), [], "--workers=2"))
    assert len(found) == 2, output
    return found[0][2]


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_torchrun_restarts_end_with_the_same_bits(tmp_path, unbroken):
    plan = [[1, "in a push", 4], [0, "in a save", 1], [0, "in a push", 12]]
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    output = launched(tmp_path, plan, through=[*torchrun, "--max-restarts=3"])
    assert [digest for *_, digest in results(output)] == [unbroken] * 2, output[-4000:]
    assert len(list(tmp_path.glob("crashed-*"))) == len(plan)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_job_that_is_killed_whole_ends_with_the_same_bits(tmp_path, unbroken):
    plan = [["all", "in a push", 4], ["all", "in a save", 2], ["all", "before a push", 3]]
    *killed, last = (launched(tmp_path, plan, "--workers=2", f"--servers={n}") for n in (2, 1, 2, 3))
    assert not results("".join(killed))
    assert [(resumed > 0, digest) for _, resumed, digest in results(last)] == [(True, unbroken)] * 2, last
